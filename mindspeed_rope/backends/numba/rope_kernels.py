"""The functions that move a piece without a norm, and that sum the tables' gradients."""

from __future__ import annotations

import functools
from typing import Any

from numba import float32, int64

from .addresses import as_record, load_scalar, scratch, store_scalar
from .formats import SPLIT, item_size, load, put, rounded, store
from .launcher import Kernel, compile_kernel, helper
from .rope_job import JOB, MOVE_SIGNATURE, PIECE, PREPARE_SIGNATURE, ROW_BYTES, dense, fetch, gather
from .rope_tables import RotarySlice
from .simd import constant, fma, take


@helper
def _copy_channels(piece: Any, target: int, source: int, count: int) -> None:
    size, stride, done = piece.target.item_size, piece.source.channel, int64(0)
    streaming = piece.streaming != 0
    while stride == size and done + 32 <= count * size:
        put(target + done, "float32", load(source + done, "float32", 8), streaming)
        done += 32
    gather(target + done, source + done, stride, count - (done >> (size >> 1)), size)


@functools.cache
def copy_kernel() -> Kernel:
    def copy_rows(
        at: int, x: int, y: int, saved: int, slots: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece = as_record(at, PIECE)
        read, write = piece.source, piece.target
        length = piece.lead * write.item_size
        for group in range(piece.groups):
            for row in range(piece.rows or tokens):
                source = x + group * read.group + row * read.row
                target = y + group * write.group + row * write.row
                fetch(source + read.ahead, length)
                fetch(target + write.ahead, 0 if piece.streaming else length)
                _copy_channels(piece, target, source, piece.lead)

    return compile_kernel(copy_rows, (), MOVE_SIGNATURE)


@functools.cache
def rotation_kernel(rotary: RotarySlice, eager: bool) -> Kernel:
    """Serves both passes, whose difference lies in the slots."""
    form, width, size = rotary.form, rotary.width, item_size(rotary.form)
    own, partner = rotary.operands(rotary.gathered)
    scalar_form, rotary_bytes, sin_offset = (
        "bfloat16" if form == SPLIT else form,
        width * size,
        4 * width,
    )

    def rotate_rows(
        at: int, x: int, y: int, saved: int, slots: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece, buffer = as_record(at, PIECE), scratch(ROW_BYTES)
        read, write, rows = piece.source, piece.target, piece.rows or tokens
        read_stride, write_stride, slot_stride = read.row, write.row, piece.slot_stride
        read_ahead, write_ahead, streaming = read.ahead, write.ahead, piece.streaming != 0
        stride, lead, rest = read.channel, piece.lead, piece.rest
        whole = (stride == size) & (lead + rest == 0) & (piece.summed == 1)
        zero = 0.0 if piece.backward else -0.0  # Adding +0 clears the sign of a zero.

        def rotate(target: int, values: Any, slot: int) -> None:
            cos = load(slot, "float32", width)
            turned = take(values, partner) * load(slot + sin_offset, "float32", width)
            if eager:
                result = rounded(take(values, own) * cos, form) + rounded(turned, form) + zero
            else:
                result = fma(take(values, own), cos, turned)
            put(target, form, result, streaming)

        for group in range(piece.groups):
            source, target, slot = x + group * read.group, y + group * write.group, slots
            for _ in range(rows if whole else 0):
                fetch(source + read_ahead, rotary_bytes)
                if not streaming:
                    fetch(target + write_ahead, rotary_bytes)
                rotate(target, load(source, form, width), slot)
                source, target, slot = (
                    source + read_stride,
                    target + write_stride,
                    slot + slot_stride,
                )
            for _ in range(0 if whole else rows):
                length = (lead + width + rest) * size
                fetch(source + read_ahead, length)
                fetch(target + write_ahead, 0 if streaming else length)
                _copy_channels(piece, target, source, lead)
                start, end = source + lead * stride, target + lead * size + rotary_bytes
                values = load(dense(start, stride, width, size, buffer), form, width)
                for head in range(1, piece.summed):
                    other = start + head * piece.summed_stride
                    values = values + load(dense(other, stride, width, size, buffer), form, width)
                rotate(end - rotary_bytes, values, slot)
                _copy_channels(piece, end, start + width * stride, rest)
                if eager:
                    for channel in range(end, end + rest * size * piece.backward, size):
                        store(channel, scalar_form, load(channel, scalar_form, 1) + zero)
                source, target, slot = (
                    source + read_stride,
                    target + write_stride,
                    slot + slot_stride,
                )

    return compile_kernel(rotate_rows, (rotary, eager), MOVE_SIGNATURE)


@functools.cache
def clear_kernel() -> Kernel:
    """Takes the place of `table_kernel` where the tables are sums to be written."""

    def clear(address: int, slot: int, cos_at: int, sin_at: int) -> None:
        store_scalar(slot, sin_at - cos_at)
        for offset in range(0, 4 * as_record(address, JOB).width, 4):
            store_scalar(cos_at + offset, float32(0))
            store_scalar(sin_at + offset, float32(0))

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
