"""Rows of any float format and strides, as vectors for the AdaLayerNorm kernels.

An operand is five integers: its address, which is 0 if it is absent, its kind, and its steps in
bytes from sample to sample, token to token and channel to channel. Where x is bfloat16, `split` is
set and every vector has the lane order of `simd.SPLIT`.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .addresses import copy
from .formats import SPLIT, load, store
from .launcher import helper
from .simd import constant, shuffle, static, take, where

WIDTH = 32
"""Channels in a vector: enough registers that a running sum never waits for its last addition."""

FLOAT32, FLOAT16, BFLOAT16 = range(3)
PREPARED = 3
"""The kind of a kernel's own rows: float32, already in lane order."""

_ZEROS = (0,) * WIDTH
_EVENS_FIRST = (*range(0, WIDTH, 2), *range(1, WIDTH, 2))
_IN_ORDER = tuple(_EVENS_FIRST.index(channel) for channel in range(WIDTH))

# Once a row, a call costs nothing, and inlining it everywhere would triple the time to compile.
_routine = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, in a fixed order."""

    def generate(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            halves = (shuffle(builder, value, range(at, at + half)) for at in (0, half))
            value = builder.fadd(*halves)
        return builder.extract_element(value, ir.IntType(32)(0))

    return static(generate, types.float32, vector)


@helper
def zeros() -> Any:
    return constant(_ZEROS)


@helper
def size_of(kind: int) -> int:
    return 2 if kind in (FLOAT16, BFLOAT16) else 4


@helper
def row_of(operand: Any, sample: int, token: int) -> int:
    return operand[0] + sample * operand[2] + token * operand[3]


@helper
def read(row: int, channel: int, kind: int, split: bool) -> Any:
    if kind == PREPARED:
        return load(row + 4 * channel, "float32", WIDTH)
    if kind == BFLOAT16:
        at = row + 2 * channel
        return load(at, SPLIT, WIDTH) if split else load(at, "bfloat16", WIDTH)
    if kind == FLOAT16:
        values = load(row + 2 * channel, "float16", WIDTH)
    else:
        values = load(row + 4 * channel, "float32", WIDTH)
    # Only the plain NaN is sure to survive SPLIT's rounding.
    return take(where(values == values, values, np.nan), _EVENS_FIRST) if split else values


@helper
def write(row: int, channel: int, kind: int, split: bool, values: Any) -> None:
    if kind == PREPARED:
        store(row + 4 * channel, "float32", values)
    elif kind == BFLOAT16 and split:
        store(row + 2 * channel, SPLIT, values)
    elif kind == BFLOAT16:
        store(row + 2 * channel, "bfloat16", values)
    elif kind == FLOAT16:
        store(row + 2 * channel, "float16", take(values, _IN_ORDER) if split else values)
    else:
        store(row + 4 * channel, "float32", take(values, _IN_ORDER) if split else values)


@helper
def own(row: int, channel: int) -> Any:
    """`read` for a prepared row."""
    return load(row + 4 * channel, "float32", WIDTH)


@helper
def keep(row: int, channel: int, values: Any) -> None:
    """`write` for a prepared row."""
    store(row + 4 * channel, "float32", values)


@_routine
def dense(row: int, kind: int, step: int, count: int, buffer: int) -> int:
    """The address of a row of whole vectors: `row`, or its copy in `buffer` followed by zeros."""
    size = size_of(kind)
    if step == size:
        if count % WIDTH == 0:
            return row
        copy(buffer, row, count * size)
    elif size == 2:
        for channel in range(count):
            copy(buffer + 2 * channel, row + channel * step, 2)
    else:
        for channel in range(count):
            copy(buffer + 4 * channel, row + channel * step, 4)
    store(buffer + count * size, "float32", zeros())
    return buffer


@helper
def dense_row(operand: Any, sample: int, token: int, count: int, buffer: int) -> int:
    return dense(row_of(operand, sample, token), operand[1], operand[4], count, buffer)


@helper
def target(result: Any, sample: int, token: int, count: int, buffer: int) -> int:
    """Where to write whole vectors: a result's row, or `buffer` if it is ragged or unwanted."""
    return buffer if count % WIDTH or not result[0] else row_of(result, sample, token)


@helper
def deliver(result: Any, sample: int, token: int, count: int, written: int) -> None:
    """Finish a row that was `written` to its `target`."""
    if count % WIDTH and result[0]:
        copy(row_of(result, sample, token), written, count * size_of(result[1]))


@_routine
def prepare(
    operand: Any, sample: int, first: int, count: int, absent: float, split: bool, buffer: int
) -> None:
    """Widen `count` channels of a sample's row into `buffer`, which has a vector to spare."""
    if not operand[0]:
        for channel in range(0, count, WIDTH):
            keep(buffer, channel, zeros() + absent)
        return
    kind, step = operand[1], operand[4]
    row = dense(row_of(operand, sample, 0) + first * step, kind, step, count, buffer)
    # From the end, because the row may be the start of `buffer` itself.
    for channel in range((count - 1) // WIDTH * WIDTH, -1, -WIDTH):
        keep(buffer, channel, read(row, channel, kind, split))


@_routine
def put(operand: Any, sample: int, first: int, count: int, split: bool, source: int) -> None:
    """Narrow the first `count` channels of the vector at `source` into a wanted result."""
    if operand[0]:
        size = size_of(operand[1])
        write(source, 0, operand[1], split, own(source, 0))
        copy(row_of(operand, sample, 0) + first * size, source, count * size)
