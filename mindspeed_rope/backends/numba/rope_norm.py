"""The functions that move a piece with a norm, and that convert and sum the norms' parameters.

Each share of the work has a row of the workspace. It holds the parameters as fp32 in the order of
the vectors' lanes and, in a backward pass, then the share's sums for their gradients. The number of
shares depends on the shape alone, so the gradients are the same on any number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import float32, int64

from .addresses import as_record, load_scalar, scratch
from .formats import SPLIT, load, put, store
from .launcher import Kernel, compile_kernel, helper
from .rope_job import CLEAR, FINISH, JOB, MOVE_SIGNATURE, PIECE, ROW_BYTES, dense, parameter_of
from .rope_kernels import fetch, item_size
from .rope_tables import RotarySlice, plain_nan
from .simd import LANES, constant, dot, fma, lane_sum, take

PARAMETER_FORMS = FLOAT32, FLOAT16, BFLOAT16 = "float32", "float16", "bfloat16"

_MEAN, _MOMENTS, _APPLY = range(3)
_BLOCK_ROWS = 16
"""Norms whose statistics are taken together, which hides the latency of their square roots."""
_ZEROS = (0,) * LANES
_VECTOR = 4 * LANES
_STATISTICS = np.dtype([(name, "f4") for name in ("mean", "scale", "slope", "shift")])
_SQUARES, _PRODUCTS, _SUMS, _STATISTICS_BYTES = (n * _VECTOR for n in (1, 2, 3, 4))
"""A norm's statistics are followed by lane-wise sums: of x², of grad·x, and of x or of grad."""
_BLOCK_BYTES = _BLOCK_ROWS * _STATISTICS_BYTES


@functools.cache
def norm_kernel(rotary: RotarySlice, block: int, affine: bool, backward: bool) -> Kernel:
    """For heads of a rotary slice, which may be empty, and any number of `block`s of channels.

    Without `affine` there is no mean and no bias. Each phase reads its rows again, from the cache,
    so that a norm may have any size.
    """
    form, width, size = rotary.form, rotary.width, item_size(rotary.form)
    block_form = BFLOAT16 if form == SPLIT and block % 2 else form
    (own, partner), sin_offset = rotary.operands(rotary.gathered), 4 * width

    def normalize_rows(
        at: int, x: int, y: int, x_saved: int, slots: int, tokens: int, parameters: int, sums: int
    ) -> None:
        piece, block_statistics = as_record(at, PIECE), scratch(_BLOCK_BYTES)
        read, write, saved, buffer = piece.source, piece.target, piece.saved, scratch(ROW_BYTES)
        rows, groups, channels = piece.rows or tokens, piece.groups, width + piece.rest
        # A norm across heads spans all groups, and all rows too unless they are tokens.
        block_groups, spans_rows = groups if piece.across else 1, piece.across and piece.rows > 0
        block_rows, statistics_stride = (
            (rows, 0) if spans_rows else (_BLOCK_ROWS, _STATISTICS_BYTES)
        )
        layer, streaming = affine and piece.layer != 0, piece.streaming != 0

        def add(address: int, value: Any, count: int) -> None:
            store(address, FLOAT32, load(address, FLOAT32, count) + value)

        def rotate(values: Any, slot: int) -> Any:
            turned = take(values, partner) * load(slot + sin_offset, FLOAT32, width)
            return fma(take(values, own), load(slot, FLOAT32, width), turned)

        def run(state: Any, channel: int, count: int, run_form: str, rotated: bool) -> None:
            """One phase's work on `count` channels of one row."""
            phase, source, target, saved_row, entry, statistics, slot = state
            first = source + channel * read.channel
            grad = values = load(dense(first, read.channel, count, size, buffer), run_form, count)
            weight, found = entry + 4 * channel, as_record(statistics, _STATISTICS)
            if backward:
                grad = rotate(values, slot) if rotated else values
                first = saved_row + channel * saved.channel
                values = load(dense(first, saved.channel, count, size, buffer), run_form, count)
            if affine:
                values = values - found.mean
            if phase == _APPLY:
                gain = load(parameters + weight, FLOAT32, count)
                if backward:
                    scaled = grad * found.scale
                    total = load(sums + weight, FLOAT32, count)
                    store(sums + weight, FLOAT32, fma(scaled, values, total))
                    result = fma(scaled, gain, values * found.slope)
                    if affine:
                        add(sums + weight + piece.bias, grad, count)
                        result = result - found.shift
                else:
                    result = values * found.scale * gain
                    if affine:
                        result = result + load(parameters + weight + piece.bias, FLOAT32, count)
                    if rotated:
                        result = rotate(result, slot)
                put(target + channel * size, run_form, result, streaming)
            elif affine and phase == _MEAN:
                add(statistics + _SUMS, dot(values, 1.0), LANES)
            else:
                add(statistics + _SQUARES, dot(values, values), LANES)
                if backward:
                    weighted = grad * load(parameters + weight, FLOAT32, count)
                    add(statistics + _PRODUCTS, dot(weighted, values), LANES)
                    if affine:
                        add(statistics + _SUMS, dot(weighted, 1.0), LANES)

        first_group = first_row = int64(0)
        while first_group < groups:
            end_row = min(first_row + block_rows, rows)
            end = block_statistics + (end_row - first_row - 1) * statistics_stride + 1
            _clear(block_statistics, end)
            for phase in range(_MEAN if layer else _MOMENTS, _APPLY + 1):
                for group in range(first_group, first_group + block_groups):
                    for row in range(first_row, end_row):
                        source = x + group * read.group + row * read.row
                        target = y + group * write.group + row * write.row
                        saved_row = x_saved + group * saved.group + row * saved.row
                        entry = piece.weight + group * piece.weight_group + row * piece.weight_row
                        statistics = block_statistics + (row - first_row) * statistics_stride
                        slot = slots + row * piece.slot_stride
                        if phase == _APPLY:
                            fetch(source + read.ahead, channels * size)
                        elif backward:
                            fetch(saved_row + saved.ahead, channels * size)
                        if not streaming and phase == _MOMENTS:
                            fetch(target + write.ahead, channels * size)
                        state = phase, source, target, saved_row, entry, statistics, slot
                        if width:
                            run(state, 0, width, form, True)
                        if block:
                            for channel in range(width, channels, block):
                                run(state, channel, block, block_form, False)
                if phase != _APPLY:
                    _reduce(
                        piece, block_statistics, end, affine and phase == _MEAN, backward, layer
                    )
            first_row = end_row if end_row < rows else 0
            first_group += 0 if first_row else block_groups

    return compile_kernel(normalize_rows, (rotary, block, affine, backward), MOVE_SIGNATURE)


@helper
def _clear(start: int, end: int) -> None:
    """Zero whole blocks of statistics, or whole rows of sums."""
    while start < end:
        for offset in range(0, _STATISTICS_BYTES, _VECTOR):
            store(start + offset, FLOAT32, constant(_ZEROS))
        start += _STATISTICS_BYTES


@helper
def _reduce(piece: Any, at: int, end: int, mean: bool, backward: bool, layer: bool) -> None:
    """Turn a phase's lane-wise sums into statistics."""
    while at < end:
        found, share = as_record(at, _STATISTICS), piece.inverse_size
        average = lane_sum(load(at + _SUMS, FLOAT32, LANES)) * share if layer else float32(0)
        if mean:
            found.mean = average
            store(at + _SUMS, FLOAT32, constant(_ZEROS))
        else:
            squares = lane_sum(load(at + _SQUARES, FLOAT32, LANES))
            found.scale = scale = float32(1) / math.sqrt(squares * share + piece.eps)
            if backward:
                products = lane_sum(load(at + _PRODUCTS, FLOAT32, LANES))
                found.slope = -(products * share * scale * scale * scale)
                found.shift = average * scale
        at += _STATISTICS_BYTES


@helper
def _exchange(parameter: Any, wide: int, stored: int, finishing: bool) -> None:
    """Widen a parameter's entry into the workspace, or round its gradient's entry out of it."""
    if finishing:
        value = load(wide, FLOAT32, 1)
        if parameter.form == 0:
            store(stored, FLOAT32, value)
        elif parameter.form == 1:
            store(stored, FLOAT16, value)
        else:
            store(stored, BFLOAT16, value)
        return
    if parameter.form == 0:
        value = load(stored, FLOAT32, 1)
    elif parameter.form == 1:
        value = load(stored, FLOAT16, 1)
    elif parameter.form == 2:
        value = load(stored, BFLOAT16, 1)
    else:
        value = constant((0,))
    store(wide, FLOAT32, plain_nan(value + parameter.addend))


@functools.cache
def workspace_kernel() -> Kernel:
    def use_workspace(address: int, row: int, step: int) -> None:
        job = as_record(address, JOB)
        sums, finishing = row + job.parameter_bytes, step == FINISH
        if step == CLEAR:
            _clear(sums, sums + job.parameter_bytes)
            return
        for share in range(1, job.shares if finishing else 0):
            for at in range(sums, sums + job.parameter_bytes, _VECTOR):
                other = load(at + share * job.share_bytes, FLOAT32, LANES)
                store(at, FLOAT32, load(at, FLOAT32, LANES) + other)
        for index in range(job.parameter_count):
            parameter = parameter_of(address, index)
            if finishing and not parameter.grad:
                continue
            stored = load_scalar(
                address + (parameter.grad if finishing else parameter.tensor), int64
            )
            wide, size = (sums if finishing else row) + parameter.offset, parameter.item_size
            done = 0
            while done < parameter.size:
                in_slice = done % parameter.channels < job.width
                count = job.width if in_slice else parameter.block
                odd_lanes = count >> 1 if parameter.split and count > 1 else 0
                for channel in range(count):
                    lane = (channel >> 1) + (channel & 1) * odd_lanes if odd_lanes else channel
                    entry = stored + size * (done + channel)
                    _exchange(parameter, wide + 4 * (done + lane), entry, finishing)
                done += count

    return compile_kernel(use_workspace, (), "void(int64, int64, int64)")
