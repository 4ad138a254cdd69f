"""The functions that move a piece with a norm, and that convert and sum the norms' parameters.

Each unit of work has a row of the workspace, with room for the parameters as fp32 in the order of
the vectors' lanes and, in a backward pass, for the unit's sums of their gradients. The number of
units depends on the shape alone, so the gradients are the same on any number of threads.
"""

from __future__ import annotations

import functools
from typing import Any

from numba import float32, int64

from .addresses import as_record, fill_zeros, load_scalar, quotient, scratch
from .formats import SPLIT, SPLIT_TIES_AWAY, item_size, load, put, store
from .launcher import Kernel, compile_kernel
from .rope_job import CLEAR, FINISH, JOB, MOVE_SIGNATURE, PIECE, dense, fetch, parameter_of, strides
from .rope_tables import RotarySlice, inverse, lane_order, plain_nan
from .simd import LANES, constant, dot, fma, inverse_root, join, row_sums, take, where

PARAMETER_FORMS = FLOAT32, FLOAT16, BFLOAT16 = "float32", "float16", "bfloat16"
_BLOCK = 16
"""Norms whose statistics are finished as one vector. One at a time, latency would dominate."""
_SUM_LANES, _SUM_BYTES = _BLOCK * LANES, 4 * _BLOCK * LANES
_NORMS = tuple(range(_BLOCK))


@functools.cache
def norm_kernel(
    rotary: RotarySlice, channels: int, across: bool, affine: bool, backward: bool
) -> Kernel:
    """A head is one vector, whose rotary slice may be empty. Only `affine` has a mean or a bias."""
    form, width, size = rotary.form, rotary.width, item_size(rotary.form)
    form = form if form != SPLIT else BFLOAT16 if channels % 2 else SPLIT_TIES_AWAY
    order, slice_order = lane_order(form, channels), lane_order(rotary.form, width)
    lane, slice_lane = inverse(order), inverse(slice_order)
    own, partner = (
        tuple(lane[slice_order[j]] for j in lanes) for lanes in rotary.operands(rotary.gathered)
    )
    merged = tuple(channels + slice_lane[c] if c < width else lane[c] for c in order)
    sin_offset, head_bytes, wide_bytes = 4 * width, channels * size, 4 * channels
    # With one norm for each head, the backward pass keeps its rotated gradients for its second
    # loop, and the forward pass folds the weight into the tables once for all heads.
    stashing, folding = backward and not across, not (backward or across or affine)
    stash_bytes, weight_stride = _BLOCK * wide_bytes if stashing else 1, wide_bytes * across

    def normalize_heads(
        at: int, x: int, y: int, x_saved: int, slot: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece, buffer, stash = as_record(at, PIECE), scratch(head_bytes), scratch(stash_bytes)
        read, write, saved = strides(piece.source), strides(piece.target), strides(piece.saved)
        start, view = (x_saved, saved) if backward else (x, read)
        weights, sums, bias = weights + piece.weight, sums + piece.weight, piece.bias
        heads, rows, streaming = piece.groups * piece.rows, piece.rows, piece.streaming != 0
        squares, products, totals = scratch(_SUM_BYTES), scratch(_SUM_BYTES), scratch(_SUM_BYTES)
        means, scales, slopes, shifts = scratch(64), scratch(64), scratch(64), scratch(64)

        def locate(address: int, operand: Any, head: int) -> int:
            group = quotient(head, rows)
            return address + group * operand.group + (head - group * rows) * operand.row

        def load_head(address: int, operand: Any, head: int) -> Any:
            address = dense(locate(address, operand, head), operand.channel, channels, size, buffer)
            return load(address, form, channels)

        def centered(head: int, norm: int) -> Any:
            values = load_head(start, view, head)
            return values - load_scalar(means + 4 * norm, float32) if affine else values

        def load_tables(gain: Any) -> Any:
            if not width:
                return gain, gain
            cos, sin = load(slot, FLOAT32, width), load(slot + sin_offset, FLOAT32, width)
            return (cos * take(gain, own), sin * take(gain, partner)) if folding else (cos, sin)

        def rotate(values: Any, tables: Any, others: Any) -> Any:
            if not width:
                return others
            turned = fma(take(values, own), tables[0], take(values, partner) * tables[1])
            return take(join(others, turned), merged)

        def add(address: int, norm: int, head: int, terms: Any) -> None:
            """Start or continue a norm's lane-wise sums."""
            if across and head:
                store(address, FLOAT32, terms + load(address, FLOAT32, LANES))
            else:
                store(address + 4 * LANES * norm, FLOAT32, terms)

        def average(address: int, norms: int) -> Any:
            """Unused lanes are cleared: stale bits may be subnormal, and so slow to multiply."""
            found = row_sums(load(address, FLOAT32, _SUM_LANES))
            return where(constant(_NORMS) < norms, found, 0.0) * piece.inverse_size

        for first in range(0, heads, heads if across else _BLOCK):
            last = heads if across else min(first + _BLOCK, heads)
            norms = 1 if across else last - first
            if affine:
                for head in range(first, last if piece.layer else 0):
                    add(totals, head - first, head, dot(load_head(start, view, head), 1.0))
                store(means, FLOAT32, average(totals, norms * piece.layer))
            gain = load(weights, FLOAT32, channels)
            tables = load_tables(gain)
            for head in range(first, last):
                norm = 0 if across else head - first
                values = centered(head, norm)
                add(squares, norm, head, dot(values, values))
                if backward:
                    fetch(locate(x, read, head) + read.ahead, head_bytes)
                    grad = load_head(x, read, head)
                    grad = rotate(grad, tables, grad)
                    if stashing:
                        store(stash + norm * wide_bytes, FLOAT32, grad)
                    grad = grad * load(weights + head * weight_stride, FLOAT32, channels)
                    add(products, norm, head, dot(grad, values))
                    if affine:
                        add(totals, norm, head, dot(grad, 1.0))
            inverses = inverse_root(average(squares, norms) + piece.eps)
            store(scales, FLOAT32, inverses)
            if backward:
                gradient = average(products, norms) * inverses * inverses * inverses
                store(slopes, FLOAT32, gradient * -1.0)
                if affine:
                    store(shifts, FLOAT32, average(totals, norms * piece.layer) * inverses)
                gain, total = load(weights, FLOAT32, channels), load(sums, FLOAT32, channels)
            for head in range(first, last):
                norm, entry = 0 if across else head - first, head * weight_stride
                target, scale = locate(y, write, head), load_scalar(scales + 4 * norm, float32)
                fetch(locate(start, view, head) + view.ahead, head_bytes)
                if not streaming:
                    fetch(target + write.ahead, head_bytes)
                values = centered(head, norm)
                if across:
                    gain = load(weights + entry, FLOAT32, channels)
                if folding:
                    result = rotate(values, tables, values * gain) * scale
                elif not backward:
                    result = values * scale * gain
                    if affine:
                        result = result + load(weights + entry + bias, FLOAT32, channels)
                    result = rotate(result, tables, result)
                else:
                    if across:
                        grad, total = (
                            load_head(x, read, head),
                            load(sums + entry, FLOAT32, channels),
                        )
                        grad = rotate(grad, tables, grad)
                    else:
                        grad = load(stash + norm * wide_bytes, FLOAT32, channels)
                    total = fma(grad * scale, values, total)
                    if across:
                        store(sums + entry, FLOAT32, total)
                    result = fma(
                        grad * scale, gain, values * load_scalar(slopes + 4 * norm, float32)
                    )
                    if affine:
                        entry += sums + bias
                        store(entry, FLOAT32, grad + load(entry, FLOAT32, channels))
                        result = result - load_scalar(shifts + 4 * norm, float32)
                put(target, form, result, streaming)
            if stashing:
                store(sums, FLOAT32, total)

    variant = rotary, channels, across, affine, backward
    return compile_kernel(normalize_heads, variant, MOVE_SIGNATURE)


@functools.cache
def workspace_kernel() -> Kernel:
    """Widens the parameters into a row, clears a row's sums, or sums all rows into gradients."""

    def use_workspace(address: int, row: int, step: int) -> None:
        job = as_record(address, JOB)
        sums, finishing = row + job.parameter_bytes, step == FINISH
        if step == CLEAR:
            fill_zeros(sums, job.parameter_bytes)
            return
        for unit in range(1, job.units if finishing else 0):
            for at in range(sums, sums + job.parameter_bytes, 4 * LANES):
                other = load(at + unit * job.unit_bytes, FLOAT32, LANES)
                store(at, FLOAT32, load(at, FLOAT32, LANES) + other)
        for index in range(job.parameter_count):
            parameter = parameter_of(address, index)
            form, channels, addend = parameter.form, parameter.channels, parameter.addend
            split, size = parameter.split, parameter.item_size
            at = load_scalar(address + (parameter.grad if finishing else parameter.tensor), int64)
            start = (sums if finishing else row) + parameter.offset
            for head in range(start, start + 4 * parameter.size, 4 * channels):
                for channel in range(channels):
                    wide = head + 4 * (channel >> split) + 2 * channels * (channel & split)
                    if not finishing:
                        value = constant((0,))
                        if form == 0:
                            value = load(at, FLOAT32, 1)
                        elif form == 1:
                            value = load(at, FLOAT16, 1)
                        elif form == 2:
                            value = load(at, BFLOAT16, 1)
                        store(wide, FLOAT32, plain_nan(value + addend))
                    elif form == 0:
                        store(at, FLOAT32, load(wide, FLOAT32, 1))
                    elif form == 1:
                        store(at, FLOAT16, load(wide, FLOAT32, 1))
                    elif form == 2:
                        store(at, BFLOAT16, load(wide, FLOAT32, 1))
                    at += size

    return compile_kernel(use_workspace, (), "void(int64, int64, int64)")
