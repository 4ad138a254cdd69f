"""Rows of any float format and strides, as vectors for the norm kernels.

Where x is bfloat16, `split` is set and every vector has the lane order of `formats.SPLIT`.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from .addresses import copy, prefetch
from .formats import SPLIT, load, put, store
from .launcher import helper
from .simd import I8, I64, constant, static, take, where

WIDTH = 32
"""Channels in a vector: enough registers that a running sum never waits for its last addition."""

FLOAT32, FLOAT16, BFLOAT16, WIDENED = range(4)
"""Formats. The last is that of a kernel's own rows: float32, already in lane order."""

_ZEROS = (0,) * WIDTH
_EVENS_FIRST = (*range(0, WIDTH, 2), *range(1, WIDTH, 2))
_IN_ORDER = tuple(_EVENS_FIRST.index(channel) for channel in range(WIDTH))

# Once a row, a call costs nothing, and inlining it everywhere would triple the time to compile.
_routine = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class Operand(ctypes.Structure):
    """An input or a result, seen as [B,S,H]. Its address is 0 if it is absent.

    Strides are in bytes. `buffer` is the offset of its own fp32 row in each thread's stack space.
    `partial`, for a gradient that is summed over tokens, is 1 + its row in a block's partial sums.
    A `streaming` result is written past the caches.
    """

    _names = "address format sample_stride token_stride channel_stride per_token buffer partial"
    _fields_ = [*((name, ctypes.c_int64) for name in _names.split()), ("streaming", ctypes.c_bool)]


class Row(NamedTuple):
    """The token that a thread is working on."""

    sample: int
    token: int
    hidden: int
    stack: int
    split: bool


@intrinsic
def stack_space(_: Any, size: Any) -> Any:
    """The address of `size` bytes, aligned to a cache line, that last until the caller returns."""

    def generate(builder: Any, count: Any) -> Any:
        block = builder.alloca(I8, count)
        block.align = 64
        return builder.ptrtoint(block, I64)

    return static(generate, types.int64, types.int64)


@helper
def zeros() -> Any:
    return constant(_ZEROS)


@helper
def size_of(fmt: int) -> int:
    return 2 if fmt in (FLOAT16, BFLOAT16) else 4


@helper
def read(at: int, channel: int, fmt: int, split: bool) -> Any:
    if fmt == WIDENED:
        return load(at + 4 * channel, "float32", WIDTH)
    if fmt == BFLOAT16:
        at += 2 * channel
        return load(at, SPLIT, WIDTH) if split else load(at, "bfloat16", WIDTH)
    if fmt == FLOAT16:
        values = load(at + 2 * channel, "float16", WIDTH)
    else:
        values = load(at + 4 * channel, "float32", WIDTH)
    # Only the plain NaN is sure to survive SPLIT's rounding.
    return take(where(values == values, values, np.nan), _EVENS_FIRST) if split else values


@helper
def write(at: int, channel: int, fmt: int, split: bool, values: Any, streaming: bool) -> None:
    if fmt == BFLOAT16 and split:
        put(at + 2 * channel, SPLIT, values, streaming)
        return
    values = take(values, _IN_ORDER) if split else values
    if fmt == BFLOAT16:
        put(at + 2 * channel, "bfloat16", values, streaming)
    elif fmt == FLOAT16:
        put(at + 2 * channel, "float16", values, streaming)
    else:
        put(at + 4 * channel, "float32", values, streaming)


@helper
def read_wide(at: int, channel: int) -> Any:
    return load(at + 4 * channel, "float32", WIDTH)


@helper
def write_wide(at: int, channel: int, values: Any) -> None:
    store(at + 4 * channel, "float32", values)


@helper
def address_of(operand: Any, row: Row) -> int:
    return operand.address + row.sample * operand.sample_stride + row.token * operand.token_stride


@helper
def next_row(operand: Any, row: Row) -> int:
    return address_of(operand, row) + operand.token_stride


@helper
def fetch(at: int, channel: int, size: int) -> None:
    """Prefetch a vector of a row, unless its operand is absent."""
    if at:
        prefetch(at + channel * size)
        if size == 4:
            prefetch(at + channel * size + 64)


@_routine
def source(operand: Any, row: Row) -> int:
    """Where to read whole vectors: the operand's row, or a copy in its buffer followed by zeros."""
    at, size, buffer = address_of(operand, row), size_of(operand.format), row.stack + operand.buffer
    if not at or (operand.channel_stride == size and row.hidden % WIDTH == 0):
        return at
    if operand.channel_stride == size:
        copy(buffer, at, row.hidden * size)
    else:
        for channel in range(row.hidden):
            copy(buffer + size * channel, at + channel * operand.channel_stride, 2)
            if size == 4:
                copy(buffer + 4 * channel + 2, at + channel * operand.channel_stride + 2, 2)
    write_wide(buffer + row.hidden * size, 0, zeros())
    return buffer


@_routine
def widen(operand: Any, row: Row, absent: float) -> int:
    """Fill the operand's buffer with its row as WIDENED, or with `absent`. Returns the buffer."""
    at, buffer, fmt = source(operand, row), row.stack + operand.buffer, operand.format
    # From the end, because the row may be the start of the buffer itself.
    for c in range((row.hidden - 1) // WIDTH * WIDTH, -1, -WIDTH):
        write_wide(buffer, c, read(at, c, fmt, row.split) if at else zeros() + absent)
    return buffer


@helper
def modulation(operand: Any, row: Row) -> tuple[int, int]:
    """The address and format of a token's own row, or of its sample's, which `widen` has left."""
    if operand.per_token:
        return source(operand, row), operand.format
    return row.stack + operand.buffer, WIDENED


@helper
def target(result: Any, row: Row) -> int:
    """Where to write whole vectors: a result's row, or its buffer if it is ragged or unwanted."""
    direct = result.address != 0 and row.hidden % WIDTH == 0
    return address_of(result, row) if direct else row.stack + result.buffer


@_routine
def finish(result: Any, row: Row) -> None:
    """Complete a row that was written to its `target`."""
    if result.address and row.hidden % WIDTH:
        size = row.hidden * size_of(result.format)
        copy(address_of(result, row), row.stack + result.buffer, size)
