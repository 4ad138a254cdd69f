"""How a tensor is dealt out to programs.

Of the three leading axes, one along which the tables do not change plays the part of the *heads*,
and the other two are flattened into *tokens*. A program takes a few tokens of a few heads. Each
thread keeps the same channels of the same token through all of them, so it reads its table entries
and takes their cos and sin once, and shares nothing with other threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..call import Rotation

WARPS = 2
THREAD_BYTES = 256
"""What a thread loads before it stores: 64 registers, which leave room for the tables."""
REGISTERS = 200
"""Left to choose, ptxas sometimes spills for an occupancy that these long loads do not need."""

HALVES, ADJACENT, SPACED = range(3)
"""Orders: where the two channels of a pair lie. Spaced pairs are adjacent after MLA's gathering."""

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


@dataclass(frozen=True)
class Tile:
    """The compile-time shape of a program's work. It never depends on the number of tokens."""

    tokens: int
    heads: int
    start: int
    """Channels copied before the rotary slice."""
    pairs: int
    tail: int
    """Channels copied after it."""
    unit: int
    """Every stride of the leading axes is given in units of this many elements."""
    dense: bool
    """Channels are adjacent in every tensor."""


@dataclass(frozen=True)
class Form:
    """The compile-time options, with the orders of the input, the tables and the output."""

    source: int
    table: int
    target: int
    adjoint: bool
    eager: bool


def form(rotation: Rotation) -> Form:
    plain, gathered = (ADJACENT, SPACED) if rotation.interleaved else (HALVES, ADJACENT)
    source = gathered if rotation.mla_order else plain
    target = gathered if rotation.restore_order else plain
    if rotation.adjoint:
        source, target = target, source
    return Form(source, plain, target, rotation.adjoint, rotation.eager)


def heads_axis(shape: torch.Size, tables: tuple[Layout, ...], packed: bool) -> int | None:
    """The innermost long axis along which no table changes, else the longest, if there is one."""
    shared = [axis for axis in range(packed, 3) if all(table[0][axis] == 1 for table in tables)]
    axis = max(shared, key=lambda axis: (min(shape[axis], 8), axis), default=None)
    return None if axis is None or shape[axis] == 1 else axis


def deal(
    layouts: tuple[Layout, ...], axis: int | None, start: int, pairs: int, heads: int | None = None
) -> tuple[int, tuple[Any, ...], Tile]:
    """The number of programs, their run-time numbers and their tile, for x = `layouts[0]`.

    The numbers are the extents, then the strides of each layout. `heads` is the most that a program
    takes; by default, as many as its registers hold.
    """
    shape, _, dtype = layouts[0]
    tail = shape[3] - start - 2 * pairs
    held = sum(padded(count) for count in (start, pairs, pairs, tail)) * dtype.itemsize
    # Each thread gets 16 bytes of either half, unless the copied channels would then not fit.
    threads = 32 * WARPS
    tokens = min(
        threads * 32 // (padded(2 * pairs or shape[3]) * dtype.itemsize),
        threads * THREAD_BYTES // padded(held),
    )
    tokens = max(tokens, 1)
    if axis is None:
        axis, heads = 2, 1
    elif heads is None:
        heads = max(threads * THREAD_BYTES // (tokens * held), 1)
    groups = -(-shape[axis] // heads)
    outer, inner = (other for other in range(3) if other != axis)
    count = shape[outer] * shape[inner]

    strides = [
        [stride[a] if size[a] > 1 else 0 for a in (outer, inner, axis)]
        for size, stride, _ in layouts
    ]
    unit = math.gcd(8, *(stride for three in strides for stride in three))
    channel_strides = [stride[3] for _, stride, _ in layouts]
    steps = [
        (*(stride // unit for stride in three), last)
        for three, last in zip(strides, channel_strides, strict=True)
    ]
    dense = set(channel_strides) == {1}
    tile = Tile(tokens, -(-shape[axis] // groups), start, pairs, tail, unit, dense)
    return -(-count // tokens) * groups, ((count, shape[inner], shape[axis], groups), *steps), tile


def padded(count: int) -> int:
    """The power of two that holds `count` channels, as Triton's blocks need; 0 for none."""
    return count and 1 << (count - 1).bit_length()
