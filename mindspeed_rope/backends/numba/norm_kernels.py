"""The CPU kernels of AdaLayerNorm. Each reads a row from memory once, and then from the cache.

Statistics come from one pass of sums around a pivot, at first 0. If the mean then proves large
beside the deviation, the pass is repeated around it, so that the variance does not cancel.
"""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numba
import numpy as np

from .addresses import copy, prefetch, scratch
from .formats import SPLIT, load, store
from .launcher import JOB_HEADER, claim, compile_kernel, helper
from .norm_rows import (
    BFLOAT16,
    FLOAT16,
    PREPARED,
    WIDTH,
    deliver,
    dense_row,
    keep,
    own,
    prepare,
    put,
    read,
    row_of,
    size_of,
    target,
    total,
    write,
    zeros,
)
from .simd import fma, take

MAX_HIDDEN = 16384
_BUFFER_BYTES = 7 * 4 * (MAX_HIDDEN + 2 * WIDTH)
_SPARE_BYTES = 4 * 2 * WIDTH
_PASSES = 3
_LINE = 64
_LOW, _HIGH = tuple(range(WIDTH // 2)), tuple(range(WIDTH // 2, WIDTH))

INPUTS = ("x", "weight", "bias", "scale", "shift")


class Job(ctypes.Structure):
    """Operands as in `norm_rows`. `y` is the output, or in a backward pass its gradient.

    There a unit is a `block` of one sample's tokens, and leaves `slots` prepared rows in `sums`:
    Σg and Σg·x̂, or for a scale per token Σg, Σg·(1 + scale)·x̂ and Σg·(1 + scale).
    """

    _fields_ = [
        *JOB_HEADER,
        *((name, ctypes.c_int64) for name in ("batch", "tokens", "hidden")),
        ("eps", ctypes.c_double),
        *((name, ctypes.c_int64 * 5) for name in (*INPUTS, "y", *(f"d{name}" for name in INPUTS))),
        *((name, ctypes.c_int64) for name in ("block", "blocks", "sums", "slots", "scale_varies")),
    ]


_JOB = np.dtype(Job)


@helper
def _padded(hidden: int) -> int:
    return (hidden + WIDTH - 1) // WIDTH * WIDTH


@helper
def _buffers(at: int, hidden: int) -> Any:
    """Seven rows of fp32, each with a spare vector for its padding."""
    n = 4 * (_padded(hidden) + WIDTH)
    return at, at + n, at + 2 * n, at + 3 * n, at + 4 * n, at + 5 * n, at + 6 * n


@helper
def _add(sums: Any, values: Any) -> Any:
    """Four running sums fit AVX2's registers only at half a vector each."""
    return sums + (take(values, _LOW) + take(values, _HIGH))


@helper
def _add_products(sums: Any, a: Any, b: Any) -> Any:
    return fma(take(a, _LOW), take(b, _LOW), fma(take(a, _HIGH), take(b, _HIGH), sums))


@helper
def _statistics(sums: Any, squares: Any, hidden: int, eps: float) -> tuple[Any, float, Any]:
    """The mean less the pivot, the inverse deviation, and whether they are accurate."""
    mean = np.float64(total(sums)) / hidden
    variance = np.float64(total(squares)) / hidden - mean * mean
    return mean, 1 / math.sqrt(max(variance, 0.0) + eps), mean * mean <= 4 * variance < np.inf


@helper
def _move_pivot(mean: float, row: int, hidden: int, kind: int, spare: int) -> Any:
    """The value of x's format that is nearest to `mean`. As padding, it adds nothing to any sum."""
    write(spare, 0, kind, kind == BFLOAT16, zeros() + mean)
    if hidden % WIDTH:
        copy(row + hidden * size_of(kind), spare, WIDTH * size_of(kind))
    return total(take(read(spare, 0, kind, kind == BFLOAT16), (0,)))


@helper
def _fetch(row: int, channel: int, size: int) -> None:
    for offset in range(0, WIDTH * size, _LINE):
        prefetch(row + channel * size + offset)


def _format(kind: int) -> tuple[str, int, bool]:
    """x's format, the size of one value, and whether lanes are split."""
    form = {BFLOAT16: SPLIT, FLOAT16: "float16"}.get(kind, "float32")
    return form, 4 if form == "float32" else 2, form == SPLIT


@functools.cache
def forward_kernel(kind: int) -> Any:
    """A unit is a token."""
    form, size, split = _format(kind)

    def normalize(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        hidden, spare = job.hidden, scratch(_SPARE_BYTES)
        buffers = _buffers(scratch(_BUFFER_BYTES), hidden)
        x_copy, y_copy, weight, bias, scale_copy, shift_copy, _ = buffers
        affine = job.weight[0] != 0 or job.bias[0] != 0
        varies = job.scale[3] != 0 or job.shift[3] != 0
        scale_kind = job.scale[1] if job.scale[3] else PREPARED
        shift_kind = job.shift[1] if job.shift[3] else PREPARED
        prepare(job.weight, 0, 0, hidden, 1.0, split, weight)
        prepare(job.bias, 0, 0, hidden, 0.0, split, bias)
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                sample, token = divmod(unit, job.tokens)
                if unit == start or token == 0:
                    prepare(job.scale, sample, 0, hidden, 0.0, split, scale_copy)
                    prepare(job.shift, sample, 0, hidden, 0.0, split, shift_copy)
                    if not varies:  # Fold all four into one factor and one offset.
                        for c in range(0, hidden, WIDTH):
                            gain = own(scale_copy, c) + 1.0
                            keep(scale_copy, c, own(weight, c) * gain)
                            keep(shift_copy, c, fma(own(bias, c), gain, own(shift_copy, c)))
                x = dense_row(job.x, sample, token, hidden, x_copy)
                pivot, mean, inverse = np.float32(0), 0.0, 0.0
                for attempt in range(_PASSES):
                    if attempt:
                        pivot = _move_pivot(pivot + mean, x, hidden, kind, spare)
                    sums = squares = zeros()
                    for c in range(0, hidden, WIDTH):
                        d = load(x + c * size, form, WIDTH) - pivot
                        sums, squares = sums + d, fma(d, d, squares)
                    mean, inverse, accurate = _statistics(sums, squares, hidden, job.eps)
                    if accurate:
                        break
                factor, offset = np.float32(inverse), np.float32(-mean * inverse)
                y = target(job.y, sample, token, hidden, y_copy)
                x_ahead = row_of(job.x, sample, token + 1)
                if varies:
                    scale, shift = scale_copy, shift_copy
                    if job.scale[3]:
                        scale = dense_row(job.scale, sample, token, hidden, scale_copy)
                    if job.shift[3]:
                        shift = dense_row(job.shift, sample, token, hidden, shift_copy)
                    for c in range(0, hidden, WIDTH):
                        _fetch(x_ahead, c, size)
                        v = fma(load(x + c * size, form, WIDTH) - pivot, factor, offset)
                        if affine:
                            v = fma(v, own(weight, c), own(bias, c))
                        gain = read(scale, c, scale_kind, split) + 1.0
                        store(y + c * size, form, fma(v, gain, read(shift, c, shift_kind, split)))
                else:
                    for c in range(0, hidden, WIDTH):
                        _fetch(x_ahead, c, size)
                        v = fma(load(x + c * size, form, WIDTH) - pivot, factor, offset)
                        store(y + c * size, form, fma(v, own(scale_copy, c), own(shift_copy, c)))
                deliver(job.y, sample, token, hidden, y)

    return compile_kernel(normalize, kind)


@functools.cache
def backward_kernel(kind: int, varies: bool) -> Any:
    """Writes dx, each unit's sums and, for a scale that `varies` by token, dscale."""
    form, size, split = _format(kind)

    def norm_grads(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        hidden, spare = job.hidden, scratch(_SPARE_BYTES)
        buffers = _buffers(scratch(_BUFFER_BYTES), hidden)
        x_copy, g_copy, dx_copy, weight, bias, scale_copy, dscale_copy = buffers
        gains, slot_bytes = weight if varies else scale_copy, 4 * _padded(hidden)
        scale_kind, dscale_kind, summing = job.scale[1], job.dscale[1], job.sums != 0
        prepare(job.weight, 0, 0, hidden, 1.0, split, weight)
        prepare(job.bias, 0, 0, hidden, 0.0, split, bias)
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                sample, block = divmod(unit, job.blocks)
                plain = job.sums + unit * job.slots * slot_bytes
                weighted, scaled = plain + slot_bytes, plain + 2 * slot_bytes
                for c in range(0, job.slots * _padded(hidden), WIDTH):
                    keep(plain, c, zeros())
                if not varies:
                    prepare(job.scale, sample, 0, hidden, 0.0, split, gains)
                    for c in range(0, hidden, WIDTH):
                        keep(gains, c, (own(gains, c) + 1.0) * own(weight, c))
                for token in range(block * job.block, min((block + 1) * job.block, job.tokens)):
                    x = dense_row(job.x, sample, token, hidden, x_copy)
                    grad = dense_row(job.y, sample, token, hidden, g_copy)
                    if varies:
                        scale = dense_row(job.scale, sample, token, hidden, scale_copy)
                    x_ahead = row_of(job.x, sample, token + 1)
                    grad_ahead = row_of(job.y, sample, token + 1)
                    pivot, mean, inverse = np.float32(0), 0.0, 0.0
                    for attempt in range(_PASSES):
                        if attempt:
                            pivot = _move_pivot(pivot + mean, x, hidden, kind, spare)
                        sums = squares = pulls = moments = take(zeros(), _LOW)
                        for c in range(0, hidden, WIDTH):
                            _fetch(x_ahead, c, size)
                            d = load(x + c * size, form, WIDTH) - pivot
                            gain = own(gains, c)
                            if varies:
                                gain = gain * (read(scale, c, scale_kind, split) + 1.0)
                            pull = load(grad + c * size, form, WIDTH) * gain
                            sums, squares = _add(sums, d), _add_products(squares, d, d)
                            pulls, moments = _add(pulls, pull), _add_products(moments, pull, d)
                        mean, inverse, accurate = _statistics(sums, squares, hidden, job.eps)
                        if accurate:
                            break
                    factor, offset = np.float32(inverse), np.float32(-mean * inverse)
                    # dx = inverse·(pull - mean(pull) - x̂·mean(pull·x̂))
                    mean_pull = np.float64(total(pulls)) / hidden
                    along = inverse * (np.float64(total(moments)) / hidden - mean * mean_pull)
                    slope, level = np.float32(-along * inverse), np.float32(-mean_pull * inverse)
                    dx = target(job.dx, sample, token, hidden, dx_copy)
                    dscale = target(job.dscale, sample, token, hidden, dscale_copy)
                    for c in range(0, hidden, WIDTH):
                        _fetch(grad_ahead, c, size)
                        v = fma(load(x + c * size, form, WIDTH) - pivot, factor, offset)
                        g = load(grad + c * size, form, WIDTH)
                        if summing:
                            keep(plain, c, own(plain, c) + g)
                        if varies:
                            out = fma(v, own(weight, c), own(bias, c))
                            write(dscale, c, dscale_kind, split, g * out)
                            g = g * (read(scale, c, scale_kind, split) + 1.0)
                            if summing:
                                keep(scaled, c, own(scaled, c) + g)
                        if summing:
                            keep(weighted, c, fma(g, v, own(weighted, c)))
                        pull = g * own(gains, c)
                        store(dx + c * size, form, fma(pull, factor, fma(v, slope, level)))
                    deliver(job.dx, sample, token, hidden, dx)
                    if varies:
                        deliver(job.dscale, sample, token, hidden, dscale)

    return compile_kernel(norm_grads, (kind, varies))


@functools.cache
def finish_kernel() -> Any:
    """Adds up the blocks' sums, in order, into the other gradients. A unit is one vector."""

    def norm_sums(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        spare, split = scratch(_SPARE_BYTES), job.x[1] == BFLOAT16
        slot_bytes = 4 * _padded(job.hidden)
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for c in range(start * WIDTH, stop * WIDTH, WIDTH):
                count = min(WIDTH, job.hidden - c)
                prepare(job.weight, 0, c, count, 1.0, split, spare)
                weight = own(spare, 0)
                prepare(job.bias, 0, c, count, 0.0, split, spare)
                bias = own(spare, 0)
                dweight = dbias = zeros()
                for sample in range(job.batch):
                    plain = weighted = scaled = zeros()
                    for block in range(job.blocks):
                        at = job.sums + (sample * job.blocks + block) * job.slots * slot_bytes
                        plain, weighted = plain + own(at, c), weighted + own(at + slot_bytes, c)
                        if job.scale_varies:
                            scaled = scaled + own(at + 2 * slot_bytes, c)
                    keep(spare, 0, plain)
                    put(job.dshift, sample, c, count, split, spare)
                    if not job.scale_varies:
                        keep(spare, 0, fma(weighted, weight, plain * bias))
                        put(job.dscale, sample, c, count, split, spare)
                        prepare(job.scale, sample, c, count, 0.0, split, spare)
                        gain = own(spare, 0) + 1.0
                        weighted, scaled = weighted * gain, plain * gain
                    dweight, dbias = dweight + weighted, dbias + scaled
                keep(spare, 0, dweight)
                put(job.dweight, 0, c, count, split, spare)
                keep(spare, 0, dbias)
                put(job.dbias, 0, c, count, split, spare)

    return compile_kernel(norm_sums, None)
