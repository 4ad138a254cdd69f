"""What the RoPE kernels are compiled for, and how each piece is cut into tiles.

A tile is [heads, tokens, channels], and its tables are [1, tokens, pairs], so that the heads share
each cos and sin. Most programs load one small tile, rotate it and store it. Only sums take a loop.
Nothing here depends on the number of tokens.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from triton import cdiv, next_power_of_2

from ...ops.rope.spec import Piece, Spec

HALVES, ADJACENT, SPACED = range(3)
"""Orders: where the two channels of a pair lie. Spaced pairs are adjacent after MLA's gathering."""

_THREAD_BYTES = 64
"""What a thread loads, to have enough in flight at full occupancy."""
_MAX_THREAD_CHANNELS = 64
_MAX_HEAD_STEPS = 16
_STAGED_BYTES = 64 << 10
"""Shared memory for tiles that a loop fetches ahead. NVIDIA's GPUs have 99 KiB or more."""


@dataclass(frozen=True)
class Access:
    """The compile-time part of a `View`."""

    tensor: int
    start: int = 0
    """The first channel."""
    unit: int = 1
    """All strides but the channels' are passed as multiples of this many elements."""
    dense: bool = True
    """Channels are adjacent."""
    group_size: int = 0
    """Heads in a group, or 0 if one stride leads from each head to the next."""


@dataclass(frozen=True)
class Chunk:
    """Channels that are not rotated."""

    start: int
    size: int
    block: int


@dataclass(frozen=True)
class Tile:
    """A program's share of a piece. Each head is held as *parts*: the first channels of its pairs,
    the second ones, and then its chunks."""

    piece: Piece
    heads: int
    """Of all groups."""
    pairs: int
    chunks: tuple[Chunk, ...]
    blocks: tuple[int, ...]
    """Each part's channels, padded to a power of two."""
    block_heads: int
    block_tokens: int
    head_steps: int
    """Blocks of heads that one program loops over."""
    head_programs: int
    stages: int
    """Of that loop's pipeline, or of the loop over tokens."""


@dataclass(frozen=True)
class Task:
    """A piece within a launch. Of each run's programs, it has those from `first` to `end`."""

    tile: Tile
    first: int
    end: int
    read: Access
    write: Access
    saved: Access | None


@dataclass(frozen=True)
class Config:
    """A launch's constants. Consecutive programs cover all pieces of one *run* of tokens, so that
    pieces which share rows of memory pass over them together."""

    tasks: tuple[Task, ...]
    run_tokens: int
    token_loop: bool
    """A program takes several runs, to sum the gradients of weights that span all heads."""
    tables: tuple[Access, ...]
    source_order: int
    table_order: int
    target_order: int
    per_pair: bool
    positions: str
    packed_order: str
    cp_size: int
    backward: bool
    eager: bool
    fast_sine: bool


@functools.cache
def configure(
    spec: Spec,
    accesses: tuple[Any, ...],
    tables: tuple[Access, ...],
    adjacent_heads: bool,
    sum_heads: bool,
    rocm: bool,
) -> tuple[Config, int]:
    """The constants and the number of warps. With `sum_heads`, a program takes all heads."""
    warps = min(next_power_of_2(max(map(held_channels, spec.pieces))) // (32 * 32), 16)
    # Threads hold more of a partly rotated head, so fewer of them make a tile.
    partial = any(p.rotary_start is not None and p.channels > spec.rotary_dim for p in spec.pieces)
    warps = max(warps, 2 if partial else 4)
    max_heads = 16 if adjacent_heads else 4
    tiles = [_tile(spec, piece, warps, max_heads, sum_heads, rocm) for piece in spec.pieces]
    run_tokens, tasks, end = max(tile.block_tokens for tile in tiles), [], 0
    for tile, access in zip(tiles, accesses, strict=True):
        first, end = end, end + run_tokens // tile.block_tokens * tile.head_programs
        tasks.append(Task(tile, first, end, *access))
    config = Config(
        tuple(tasks),
        run_tokens,
        spec.backward and any(piece.norm and piece.norm.across_heads for piece in spec.pieces),
        tables,
        *_orders(spec),
        spec.rotation.per_pair,
        spec.positions.kind,
        spec.positions.table_order,
        spec.positions.cp_size,
        spec.backward,
        spec.rotation.eager,
        fast_sine=spec.dtype.itemsize == 2 and not rocm,
    )
    return config, warps


def held_channels(piece: Piece) -> int:
    """The fewest that one program must hold at once."""
    across = piece.norm and piece.norm.across_heads
    return piece.channels * (next_power_of_2(piece.groups * piece.heads) if across else 1)


def _orders(spec: Spec) -> tuple[int, int, int]:
    """Of the forward pass's source, the tables and the forward pass's target."""
    rotation = spec.rotation
    plain, gathered = (ADJACENT, SPACED) if rotation.interleaved else (HALVES, ADJACENT)
    source = gathered if rotation.mla_order else plain
    return source, plain, gathered if rotation.restore_order else plain


def _tile(
    spec: Spec, piece: Piece, warps: int, max_heads: int, sum_heads: bool, rocm: bool
) -> Tile:
    heads, item_size, threads = piece.groups * piece.heads, spec.dtype.itemsize, 32 * warps
    pairs = 0 if piece.rotary_start is None else spec.rotary_dim // 2
    start, block_pairs = piece.rotary_start or 0, next_power_of_2(pairs)
    pair_access = block_pairs * (1 if HALVES in _orders(spec) else 2)
    # Where all of a norm's accesses are equally wide, a head stays within the same threads.
    block = pair_access if piece.norm else 0
    chunks = _chunks(0, start, block) + _chunks(start + 2 * pairs, piece.channels, block)
    widths = tuple(chunk.block for chunk in chunks)
    blocks = (block_pairs,) * 2 + widths if pairs else widths
    channels = sum(blocks)

    # A row is one head of one token. These many give every thread 16 bytes of each access.
    rows = threads * 16 // (item_size * min((pair_access, *widths) if pairs else widths))
    rows = max(min(rows, threads * _MAX_THREAD_CHANNELS // next_power_of_2(channels)), 1)
    norm_backward = spec.backward and piece.norm is not None
    sum_heads = sum_heads or (spec.backward and piece.shared)
    if not norm_backward and (not pairs or heads % 4 == 0):  # Else tables or sums fill registers.
        # A norm's backward pass lowers the occupancy of its whole launch.
        crowded = spec.backward and any(other.norm for other in spec.pieces)
        wanted = threads * _THREAD_BYTES * (1 + crowded)
        rows = max(rows, wanted // (item_size * next_power_of_2(channels)))

    head_steps = 1
    if piece.norm and piece.norm.across_heads:
        block_heads = next_power_of_2(heads)
    elif norm_backward:
        block_heads, head_steps = 1, cdiv(heads, cdiv(heads, _MAX_HEAD_STEPS))
    else:
        block_heads = min(rows, next_power_of_2(heads) if sum_heads else max_heads)
        while -heads % block_heads > heads / 8:
            block_heads //= 2
        head_steps = cdiv(heads, block_heads) if sum_heads else 1
    block_tokens = max(rows // block_heads, 1)
    staged = 2 * block_heads * block_tokens * channels * item_size
    stages = 3 if norm_backward and 2 * staged <= _STAGED_BYTES and not rocm else 1
    programs = cdiv(heads, block_heads * head_steps)
    return Tile(
        piece, heads, pairs, chunks, blocks, block_heads, block_tokens, head_steps, programs, stages
    )


def _chunks(start: int, end: int, block: int) -> tuple[Chunk, ...]:
    """Cut channels into a few equal blocks, since padding to a power of two wastes registers."""
    size = end - start
    block = max(block or size & -size, next_power_of_2(size) // 8, 1)
    return tuple(Chunk(first, min(block, end - first), block) for first in range(start, end, block))
