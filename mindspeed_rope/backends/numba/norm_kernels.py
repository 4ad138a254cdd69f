"""The norm family's CPU kernels. Each reads a row from memory once, and then from the cache.

They are compiled for x's format alone; what else a call has is decided row by row.
"""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numba
import numpy as np

from ...ops.norm.spec import BACKWARD_INPUTS, INPUTS
from .addresses import copy
from .formats import load, put
from .launcher import JOB_HEADER, Kernel, claim, compile_kernel, helper
from .norm_rows import (
    BFLOAT16,
    WIDENED,
    WIDTH,
    Operand,
    Row,
    fetch,
    finish,
    modulation,
    next_row,
    read,
    read_wide,
    size_of,
    source,
    stack_space,
    target,
    widen,
    write,
    write_wide,
    zeros,
)
from .simd import fma, lane_sum, take

OPERANDS = (*BACKWARD_INPUTS, "residual", "y", *(f"d{name}" for name in INPUTS))


class Job(ctypes.Structure):
    """In a backward pass, a unit is a `block` of one sample's tokens. A sample has `blocks`.

    Each leaves `partial_rows` rows of `row_bytes` at `partials`.
    """

    _names = "batch tokens hidden normalizes centers row_bytes block blocks partials partial_rows"
    _fields_ = [
        *JOB_HEADER,
        *((name, ctypes.c_int64) for name in _names.split()),
        ("eps", ctypes.c_double),
        *((name, Operand) for name in OPERANDS),
    ]


_JOB, _BUFFERS, _AHEAD = np.dtype(Job), len(OPERANDS), 2048


@helper
def _residual(job: Any, row: Row, fmt: int) -> int:
    """The address of the row to normalize: x's, or that of `x + gate * branch` in x's format."""
    x, split = source(job.x, row), fmt == BFLOAT16
    if not job.branch.address:
        return x
    branch, branch_fmt = source(job.branch, row), job.branch.format
    (gate, gate_fmt), residual = modulation(job.gate, row), target(job.residual, row)
    # What was streamed cannot be read back quickly, so it passes through the buffer.
    streaming = job.residual.streaming
    kept = row.stack + job.residual.buffer if streaming else residual
    size, interrupted = size_of(fmt), job.normalizes != 0
    for c in range(0, row.hidden, WIDTH):
        if interrupted:  # The hardware's prefetcher is slow to start again after the other loops.
            fetch(x + _AHEAD, c, size)
            fetch(branch + _AHEAD, c, size)
        v = read(branch, c, branch_fmt, split)
        v = fma(v, read(gate, c, gate_fmt, split), read(x, c, fmt, split))
        write(kept, c, fmt, split, v, False)
        for at in range(c * size, (c + WIDTH) * size if streaming else 0, 64):
            put(residual + at, "float32", load(kept + at, "float32", 16), True)
    finish(job.residual, row)
    return kept


@helper
def _statistics(job: Any, x: int, row: Row, fmt: int) -> Any:
    """pivot, rstd and offset, such that the normalized row is `(x - pivot) * rstd + offset`.

    They come from sums around the pivot, at first 0. If the mean then proves large beside the
    deviation, the sums are taken again around it, so that the variance does not cancel.
    """
    hidden, split, pivot, mean, variance = row.hidden, fmt == BFLOAT16, np.float32(0), 0.0, 0.0
    next_x = next_row(job.x, row)
    for attempt in range(3):
        if attempt:  # The pivot is a value of x's format, so as padding it adds nothing to a sum.
            spare = row.stack + job.dx.buffer
            write(spare, 0, fmt, split, zeros() + (pivot + mean), False)
            pivot = lane_sum(take(read(spare, 0, fmt, split), (0,)))
            if hidden % WIDTH:
                copy(x + hidden * size_of(fmt), spare, WIDTH * size_of(fmt))
        sums = squares = zeros()
        for c in range(0, hidden, WIDTH):
            fetch(next_x, c, size_of(fmt))
            centered = read(x, c, fmt, split) - pivot
            sums, squares = sums + centered, fma(centered, centered, squares)
        mean = np.float64(lane_sum(sums)) / hidden if job.centers else 0.0
        variance = np.float64(lane_sum(squares)) / hidden - mean * mean
        if not job.centers or mean * mean <= 4 * variance < np.inf:
            break
    rstd = 1 / math.sqrt(max(variance, 0.0) + job.eps)
    return pivot, np.float32(rstd), np.float32(-mean * rstd)


@helper
def _ahead(job: Any, result: Any, row: Row) -> int:
    """The row to prefetch while `result` is written: the branch's next, or else its own."""
    return next_row(job.branch if job.branch.address or result.streaming else result, row)


@functools.cache
def forward_kernel(fmt: int) -> Kernel:
    """A unit is a token."""
    split, size = fmt == BFLOAT16, size_of.py_func(fmt)

    def norm_forward(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        hidden, stack = job.hidden, stack_space(_BUFFERS * job.row_bytes)
        row = Row(0, 0, hidden, stack, split)
        weight, bias = widen(job.weight, row, 1.0), widen(job.bias, row, 0.0)
        affine = job.weight.address != 0 or job.bias.address != 0
        per_token = job.scale.per_token != 0 or job.shift.per_token != 0
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                row = Row(unit // job.tokens, unit % job.tokens, hidden, stack, split)
                if unit == start or row.token == 0:
                    if job.branch.address:
                        widen(job.gate, row, 1.0)
                    scale, shift = widen(job.scale, row, 0.0), widen(job.shift, row, 0.0)
                    for c in range(0, 0 if per_token else hidden, WIDTH):
                        gain = read_wide(scale, c) + 1.0  # Fold all four into two.
                        write_wide(scale, c, read_wide(weight, c) * gain)
                        write_wide(shift, c, fma(read_wide(bias, c), gain, read_wide(shift, c)))
                x = _residual(job, row, fmt)
                if not job.normalizes:
                    continue
                pivot, rstd, offset = _statistics(job, x, row, fmt)
                scale, scale_fmt = modulation(job.scale, row)
                shift, shift_fmt = modulation(job.shift, row)
                y, streaming = target(job.y, row), job.y.streaming
                ahead = _ahead(job, job.y, row)
                if per_token:
                    for c in range(0, hidden, WIDTH):
                        v = fma(read(x, c, fmt, split) - pivot, rstd, offset)
                        if affine:
                            v = fma(v, read_wide(weight, c), read_wide(bias, c))
                        gain = read(scale, c, scale_fmt, split) + 1.0
                        v = fma(v, gain, read(shift, c, shift_fmt, split))
                        write(y, c, fmt, split, v, streaming)
                else:
                    for c in range(0, hidden, WIDTH):
                        fetch(ahead, c, size)
                        v = fma(read(x, c, fmt, split) - pivot, rstd, offset)
                        v = fma(v, read_wide(scale, c), read_wide(shift, c))
                        write(y, c, fmt, split, v, streaming)
                finish(job.y, row)

    return compile_kernel(norm_forward, fmt)


@helper
def _accumulate(at: int, channel: int, values: Any) -> None:
    write_wide(at, channel, read_wide(at, channel) + values)


@helper
def _norm_backward(job: Any, row: Row, fmt: int, gains: int, wide_dx: int) -> None:
    """Writes dx, also to `wide_dx`, and adds to the running sums in the gradients' buffers.

    With a scale per sample, `gains` is weight * (1 + scale), and only two sums are kept: that of
    grad_y in dshift's buffer and that of grad_y * x_hat in dscale's.
    """
    hidden, stack, split, size = row.hidden, row.stack, fmt == BFLOAT16, size_of(fmt)
    x = _residual(job, row, fmt)
    pivot, rstd, offset = _statistics(job, x, row, fmt)
    grad, summing = source(job.grad_y, row), job.partial_rows != 0
    dshift, dscale = stack + job.dshift.buffer, stack + job.dscale.buffer
    next_grad = next_row(job.grad_y, row)
    sums = moments = zeros()
    if job.scale.per_token:
        (scale, scale_fmt), dscale_fmt = modulation(job.scale, row), job.dscale.format
        weight, bias = stack + job.weight.buffer, stack + job.bias.buffer
        dweight, dbias = stack + job.dweight.buffer, stack + job.dbias.buffer
        dscale = target(job.dscale, row)
        for c in range(0, hidden, WIDTH):
            fetch(next_grad, c, size)
            x_hat = fma(read(x, c, fmt, split) - pivot, rstd, offset)
            g, gain = read(grad, c, fmt, split), read(scale, c, scale_fmt, split) + 1.0
            affine = fma(x_hat, read_wide(weight, c), read_wide(bias, c))
            write(dscale, c, dscale_fmt, split, g * affine, job.dscale.streaming)
            if summing:
                _accumulate(dshift, c, g)
                _accumulate(dbias, c, g * gain)
                _accumulate(dweight, c, g * gain * x_hat)
            gain = gain * read_wide(weight, c)
            write_wide(gains, c, gain)
            sums, moments = fma(g, gain, sums), fma(g * gain, x_hat, moments)
        finish(job.dscale, row)
    else:
        for c in range(0, hidden, WIDTH):
            fetch(next_grad, c, size)
            g, gain = read(grad, c, fmt, split), read_wide(gains, c)
            product = g * fma(read(x, c, fmt, split) - pivot, rstd, offset)
            sums, moments = fma(g, gain, sums), fma(product, gain, moments)
            if summing:
                _accumulate(dshift, c, g)
                _accumulate(dscale, c, product)
    # dx = rstd * (grad_hat - mean(grad_hat) - x_hat * mean(grad_hat * x_hat))
    slope = np.float32(-lane_sum(moments) / hidden * rstd)
    level = np.float32(-lane_sum(sums) / hidden * rstd if job.centers else 0.0)
    dx, grad_residual = target(job.dx, row), source(job.grad_residual, row)
    ahead, gated = _ahead(job, job.dx, row), job.gate.address != 0
    streaming = job.dx.streaming
    for c in range(0, hidden, WIDTH):
        fetch(ahead, c, size)
        x_hat = fma(read(x, c, fmt, split) - pivot, rstd, offset)
        v = fma(read(grad, c, fmt, split) * read_wide(gains, c), rstd, fma(x_hat, slope, level))
        if grad_residual:
            v = v + read(grad_residual, c, fmt, split)
            if gated:
                write_wide(wide_dx, c, v)
        write(dx, c, fmt, split, v, streaming)
    finish(job.dx, row)


@helper
def _gate_backward(job: Any, row: Row, dx: int, dx_fmt: int, fmt: int) -> None:
    """Writes dbranch, and writes dgate or adds to its running sum."""
    (gate, gate_fmt), per_token = modulation(job.gate, row), job.dgate.per_token
    branch = source(job.branch, row) if job.dgate.address else 0
    dgate = target(job.dgate, row) if per_token else row.stack + job.dgate.buffer
    dbranch, branch_fmt, dgate_fmt = target(job.dbranch, row), job.branch.format, job.dgate.format
    split = fmt == BFLOAT16
    streaming, next_grad = job.dbranch.streaming, next_row(job.grad_residual, row)
    for c in range(0, row.hidden, WIDTH):
        fetch(next_grad, c, size_of(fmt))
        g = read(dx, c, dx_fmt, split)
        write(dbranch, c, branch_fmt, split, g * read(gate, c, gate_fmt, split), streaming)
        if branch:
            g = g * read(branch, c, branch_fmt, split)
            if per_token:
                write(dgate, c, dgate_fmt, split, g, job.dgate.streaming)
            else:
                _accumulate(dgate, c, g)
    finish(job.dbranch, row)
    if per_token:
        finish(job.dgate, row)


@functools.cache
def backward_kernel(fmt: int) -> Kernel:
    """Writes the gradients that have a row per token, and each block's sums for the others."""
    split = fmt == BFLOAT16

    def norm_backward(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        hidden, stack = job.hidden, stack_space(_BUFFERS * job.row_bytes)
        row = Row(0, 0, hidden, stack, split)
        weight, bias = widen(job.weight, row, 1.0), widen(job.bias, row, 0.0)
        gains, wide_dx = stack + job.y.buffer, stack + job.shift.buffer  # Neither is in use.
        summed = job.dgate, job.dweight, job.dbias, job.dscale, job.dshift
        dscale, dshift = stack + job.dscale.buffer, stack + job.dshift.buffer
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                sample, first = unit // job.blocks, unit % job.blocks * job.block
                row = Row(sample, 0, hidden, stack, split)
                widen(job.gate, row, 1.0)
                scale = widen(job.scale, row, 0.0)
                for c in range(0, hidden, WIDTH):
                    write_wide(gains, c, (read_wide(scale, c) + 1.0) * read_wide(weight, c))
                    for result in summed:
                        write_wide(stack + result.buffer, c, zeros())
                for token in range(first, min(first + job.block, job.tokens)):
                    row = Row(sample, token, hidden, stack, split)
                    if job.normalizes:
                        _norm_backward(job, row, fmt, gains, wide_dx)
                        dx, dx_fmt = wide_dx, WIDENED
                    else:
                        dx, dx_fmt = source(job.grad_residual, row), fmt
                    if job.dbranch.address or job.dgate.address:
                        _gate_backward(job, row, dx, dx_fmt, fmt)
                for c in range(0, 0 if job.scale.per_token else hidden, WIDTH):
                    plain, product = read_wide(dshift, c), read_wide(dscale, c)
                    gain = read_wide(scale, c) + 1.0
                    write_wide(stack + job.dweight.buffer, c, product * gain)
                    write_wide(stack + job.dbias.buffer, c, plain * gain)
                    product = product * read_wide(weight, c)
                    write_wide(dscale, c, fma(plain, read_wide(bias, c), product))
                for result in summed:
                    if result.partial:
                        copy(_partial(job, result, unit), stack + result.buffer, job.row_bytes)

    return compile_kernel(norm_backward, fmt)


@helper
def _partial(job: Any, result: Any, unit: int) -> int:
    return job.partials + (unit * job.partial_rows + result.partial - 1) * job.row_bytes


@functools.cache
def sum_kernel() -> Kernel:
    """Adds up the blocks' partial sums, in order. A unit is one vector of channels."""

    def norm_sums(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        spare, split = stack_space(4 * WIDTH), job.x.format == BFLOAT16
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for result in (job.dgate, job.dweight, job.dbias, job.dscale, job.dshift):
                rows, size = job.batch if result.sample_stride else 1, size_of(result.format)
                blocks = job.batch * job.blocks // rows
                for row in range(rows if result.partial else 0):
                    at = result.address + row * result.sample_stride
                    for c in range(start * WIDTH, stop * WIDTH, WIDTH):
                        sums = zeros()
                        for unit in range(row * blocks, (row + 1) * blocks):
                            sums = sums + read_wide(_partial(job, result, unit), c)
                        write(spare, 0, result.format, split, sums, False)
                        copy(at + c * size, spare, min(WIDTH, job.hidden - c) * size)

    return compile_kernel(norm_sums, None)
