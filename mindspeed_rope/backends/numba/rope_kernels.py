"""The functions that move a piece without a norm, and that sum the tables' gradients."""

from __future__ import annotations

import functools
from typing import Any

from numba import int64

from .addresses import as_record, fill_zeros, load_scalar, prefetch, scratch, store_scalar
from .formats import SPLIT, item_size, load, put, rounded, store
from .launcher import Kernel, compile_kernel, helper
from .rope_job import (
    JOB,
    MOVE_SIGNATURE,
    PIECE,
    PREPARE_SIGNATURE,
    ROW_BYTES,
    dense,
    fetch,
    gather,
    strides,
)
from .rope_tables import RotarySlice
from .simd import constant, fma, take


@helper
def _copy_channels(target: int, source: int, count: int, size: int, how: Any) -> None:
    read, write, streaming = how
    length, done = count * size if read.channel == size else 0, int64(0)
    while done + 64 <= length:
        prefetch(source + read.ahead + done)
        if not streaming:
            prefetch(target + write.ahead + done)
        put(target + done, "float32", load(source + done, "float32", 16), streaming)
        done += 64
    if done + 32 <= length:
        put(target + done, "float32", load(source + done, "float32", 8), streaming)
        done += 32
    if done < count * size:
        gather(target + done, source + done, read.channel, count - done // size, int64(size))


@functools.cache
def copy_kernel() -> Kernel:
    def copy_rows(
        at: int, x: int, y: int, saved: int, slots: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece = as_record(at, PIECE)
        read, write, _streaming = how = (
            strides(piece.source),
            strides(piece.target),
            piece.streaming != 0,
        )
        count, size = piece.lead, piece.target.item_size
        for group in range(piece.groups):
            source, target = x + group * read.group, y + group * write.group
            for row in range(piece.rows or tokens):
                _copy_channels(target + row * write.row, source + row * read.row, count, size, how)

    return compile_kernel(copy_rows, (), MOVE_SIGNATURE)


@functools.cache
def rotation_kernel(rotary: RotarySlice, eager: bool) -> Kernel:
    """Serves both passes, whose difference lies in the slots."""
    form, width, size = rotary.form, rotary.width, item_size(rotary.form)
    (own, partner), rotary_bytes, sin_offset = (
        rotary.operands(rotary.gathered),
        width * size,
        4 * width,
    )
    # No other width crosses a branch, where LLVM would scalarize it.
    padded = tuple(lane % width for lane in range(1 << (width - 1).bit_length()))
    scalar_form = "bfloat16" if form == SPLIT else form

    def rotate_rows(
        at: int, x: int, y: int, saved: int, slots: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece, buffer = as_record(at, PIECE), scratch(rotary_bytes)
        read, write, streaming = how = (
            strides(piece.source),
            strides(piece.target),
            piece.streaming != 0,
        )
        rows, slot_stride, lead, rest = (
            piece.rows or tokens,
            piece.slot_stride,
            piece.lead,
            piece.rest,
        )
        whole = (read.channel == size) & (lead + rest == 0) & (piece.summed == 1)
        zero = 0.0 if piece.backward else -0.0  # Adding +0 clears the sign of a zero.

        def fetch_ahead(target: int, source: int) -> None:
            fetch(source + read.ahead, rotary_bytes)
            if not streaming:
                fetch(target + write.ahead, rotary_bytes)

        def rotate(target: int, values: Any, slot: int) -> None:
            cos = load(slot, "float32", width)
            turned = take(values, partner) * load(slot + sin_offset, "float32", width)
            if eager:
                result = rounded(take(values, own) * cos, form) + rounded(turned, form) + zero
            else:
                result = fma(take(values, own), cos, turned)
            put(target, form, result, streaming)

        if whole:  # A loop of its own, which the general one would leave too few registers.
            for group in range(piece.groups):
                source, target, slot = x + group * read.group, y + group * write.group, slots
                for _ in range(rows):
                    fetch_ahead(target, source)
                    rotate(target, load(source, form, width), slot)
                    source, target, slot = source + read.row, target + write.row, slot + slot_stride
            return
        for group in range(piece.groups):
            sources, targets = x + group * read.group, y + group * write.group
            for row in range(rows):
                source, target = sources + row * read.row, targets + row * write.row
                if lead:
                    _copy_channels(target, source, lead, size, how)
                source, target = source + lead * read.channel, target + lead * size
                fetch_ahead(target, source)
                first = dense(source, read.channel, width, size, buffer)
                values = take(load(first, form, width), padded)
                for head in range(1, piece.summed):
                    other = dense(
                        source + head * piece.summed_stride, read.channel, width, size, buffer
                    )
                    values = values + take(load(other, form, width), padded)
                rotate(target, values, slots + row * slot_stride)
                source, target = source + width * read.channel, target + rotary_bytes
                _copy_channels(target, source, rest, size, how)
                if eager:
                    for channel in range(target, target + rest * size * piece.backward, size):
                        store(channel, scalar_form, load(channel, scalar_form, 1) + zero)

    return compile_kernel(rotate_rows, (rotary, eager), MOVE_SIGNATURE)


@functools.cache
def clear_kernel() -> Kernel:
    """Takes the place of `table_kernel` where the tables are sums to be written."""

    def clear(address: int, slot: int, cos_at: int, sin_at: int) -> None:
        store_scalar(slot, sin_at - cos_at)
        length = 4 * as_record(address, JOB).width
        fill_zeros(cos_at, length)
        fill_zeros(sin_at, length)

    return compile_kernel(clear, (), PREPARE_SIGNATURE)


@functools.cache
def table_grads_kernel(rotary: RotarySlice) -> Kernel:
    """Adds grad·x to the target's row, and grad·R(x) to the row at the distance in the slot.

    One thread sums each table row, in a fixed order, so the result is deterministic.
    """
    form, width, size = rotary.form, rotary.width, item_size(rotary.form)
    plain = rotary._replace(scattered=False)
    (own, partner), signs = plain.operands(rotary.gathered), plain.signs()
    grad_lanes, rotary_bytes = plain.operands(rotary.scattered)[0], width * size

    def sum_rows(
        at: int, grads: int, y: int, x: int, slot: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece, buffer = as_record(at, PIECE), scratch(ROW_BYTES)
        read, saved = piece.source, piece.saved
        for row in range(tokens):
            grad_at, x_at = grads + row * read.row, x + row * saved.row
            cos_at = y + row * piece.target.row
            sin_at = cos_at + load_scalar(slot, int64)
            fetch(grad_at + read.ahead, rotary_bytes)
            fetch(x_at + saved.ahead, rotary_bytes)
            grad = load(dense(grad_at, read.channel, width, size, buffer), form, width)
            grad = take(grad, grad_lanes)
            values = load(dense(x_at, saved.channel, width, size, buffer), form, width)
            turned = take(values, partner) * constant(signs)
            store(cos_at, "float32", fma(grad, take(values, own), load(cos_at, "float32", width)))
            store(sin_at, "float32", fma(grad, turned, load(sin_at, "float32", width)))

    return compile_kernel(sum_rows, rotary, MOVE_SIGNATURE)
