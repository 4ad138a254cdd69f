"""The functions that move a piece with a norm, and that convert and sum the norms' parameters.

Each share of the work has a row of the workspace. It holds the parameters as fp32 in the order of
the vectors' lanes and, in a backward pass, then the share's sums for their gradients. The number of
shares depends on the shape alone, so the gradients are the same on any number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import float32, int64, uint32

from .addresses import as_record, load_scalar, scratch
from .formats import SPLIT, SPLIT_TIES_AWAY, item_size, load, put, store
from .launcher import Kernel, compile_kernel
from .rope_job import CLEAR, FINISH, JOB, MOVE_SIGNATURE, PIECE, dense, fetch, parameter_of, strides
from .rope_tables import RotarySlice, inverse, lane_order, plain_nan
from .simd import LANES, constant, dot, fma, join, lane_sum, take

PARAMETER_FORMS = FLOAT32, FLOAT16, BFLOAT16 = "float32", "float16", "bfloat16"
_ZEROS = (0,) * LANES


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
    sin_offset, head_bytes, weight_bytes = 4 * width, channels * size, 4 * channels

    def normalize_rows(
        at: int, x: int, y: int, x_saved: int, slots: int, tokens: int, weights: int, sums: int
    ) -> None:
        piece, buffer = as_record(at, PIECE), scratch(head_bytes)
        read, write, saved = strides(piece.source), strides(piece.target), strides(piece.saved)
        groups, rows, slot_stride = piece.groups, piece.rows or tokens, piece.slot_stride
        weights, sums, bias = weights + piece.weight, sums + piece.weight, piece.bias
        heads, eps, share = groups * rows if across else 1, piece.eps, piece.inverse_size
        layer, streaming = affine and piece.layer != 0, piece.streaming != 0

        def locate(start: int, view: Any, group: int, row: int, head: int) -> int:
            if across:
                group, row = divmod(uint32(head), uint32(rows))
            return start + int64(group) * view.group + int64(row) * view.row

        def load_head(address: int, view: Any) -> Any:
            return load(dense(address, view.channel, channels, size, buffer), form, channels)

        def rotate(values: Any, row: int) -> Any:
            if width:
                slot = slots + row * slot_stride
                turned = take(values, partner) * load(slot + sin_offset, FLOAT32, width)
                turned = fma(take(values, own), load(slot, FLOAT32, width), turned)
                return take(join(values, turned), merged)
            return values

        def operands(group: int, row: int, head: int, mean: float) -> Any:
            """x less its mean, the gradient of the norm's output, and the weight."""
            values = grad = load_head(locate(x, read, group, row, head), read)
            if backward:
                grad = rotate(values, row)
                values = load_head(locate(x_saved, saved, group, row, head), saved)
            gain = load(weights + head * weight_bytes, FLOAT32, channels)
            return values - mean if affine else values, grad, gain

        for group in range(1 if across else groups):
            for row in range(1 if across else rows):
                total = squares = products = weighted = constant(_ZEROS)
                mean = shift = float32(0)
                if affine:
                    start, view = (x_saved, saved) if backward else (x, read)
                    for head in range(heads if layer else 0):
                        total += dot(load_head(locate(start, view, group, row, head), view), 1.0)
                    mean = lane_sum(total) * share
                for head in range(heads):
                    values, grad, gain = operands(group, row, head, mean)
                    squares += dot(values, values)
                    if backward:
                        products += dot(grad * gain, values)
                        weighted += dot(grad, gain)
                scale = float32(1) / math.sqrt(lane_sum(squares) * share + eps)
                slope = -(lane_sum(products) * share * scale * scale * scale)
                if layer:
                    shift = lane_sum(weighted) * share * scale
                for head in range(heads):
                    target, entry = locate(y, write, group, row, head), head * weight_bytes
                    fetch(locate(x, read, group, row, head) + read.ahead, head_bytes)
                    if not streaming:
                        fetch(target + write.ahead, head_bytes)
                    if across:
                        values, grad, gain = operands(group, row, head, mean)
                    if backward:
                        fetch(locate(x_saved, saved, group, row, head) + saved.ahead, head_bytes)
                        scaled, entry = grad * scale, sums + entry
                        store(entry, FLOAT32, fma(scaled, values, load(entry, FLOAT32, channels)))
                        result = fma(scaled, gain, values * slope)
                        if affine:
                            entry += bias
                            store(entry, FLOAT32, grad + load(entry, FLOAT32, channels))
                            result -= shift
                    elif affine:
                        added = load(weights + entry + bias, FLOAT32, channels)
                        result = rotate(fma(values * gain, scale, added), row)
                    else:  # The scale comes last, so that little waits for the square root.
                        result = rotate(values * gain, row) * scale
                    put(target, form, result, streaming)

    variant = rotary, channels, across, affine, backward
    return compile_kernel(normalize_rows, variant, MOVE_SIGNATURE)


@functools.cache
def workspace_kernel() -> Kernel:
    """Widens the parameters into a row, clears a row's sums, or sums all rows into gradients."""

    def use_workspace(address: int, row: int, step: int) -> None:
        job = as_record(address, JOB)
        sums, finishing = row + job.parameter_bytes, step == FINISH
        for at in range(sums, sums + job.parameter_bytes if step == CLEAR else 0, 4 * LANES):
            store(at, FLOAT32, constant(_ZEROS))
        for share in range(1, job.shares if finishing else 0):
            for at in range(sums, sums + job.parameter_bytes, 4 * LANES):
                other = load(at + share * job.share_bytes, FLOAT32, LANES)
                store(at, FLOAT32, load(at, FLOAT32, LANES) + other)
        for index in range(0 if step == CLEAR else job.parameter_count):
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
