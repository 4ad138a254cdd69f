"""What the RoPE kernels are compiled for, and how each piece is cut into tiles.

A tile is [heads, tokens, channels], mostly of one head, so that it has the tables' shape and Triton
moves nothing between threads. A program takes the tiles of a few heads. Each thread keeps the same
channels of the same token through them, and takes their cos and sin once.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from triton import cdiv, next_power_of_2

from ...ops.rope.spec import Piece, Spec

HALVES, ADJACENT, SPACED = range(3)
"""Orders: where the two channels of a pair lie. Spaced pairs are adjacent after MLA's gathering."""

_THREAD_BYTES = 128
"""What a thread loads before it stores. More would make programs slow to start and to finish."""
_MAX_THREAD_CHANNELS = 64
_HEAD_STEPS, _TOKEN_STEPS = 16, 32
"""The longest loops. Each program that sums writes a row of partial sums."""
_STAGED_BYTES = 64 << 10
"""Shared memory for tiles that a loop fetches ahead. NVIDIA's GPUs have 99 KiB or more."""


@dataclass(frozen=True)
class Access:
    """The compile-time part of a `View`."""

    tensor: int
    start: int
    """The first channel."""
    unit: int
    """All strides but the channels' are passed as multiples of this many elements."""
    dense: bool
    """Channels are adjacent."""
    group_size: int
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
    token_steps: int
    """How many tiles a program takes along each axis."""
    head_programs: int
    stages: int
    """Of the pipeline in a norm's backward pass."""
    joined: bool
    """Both halves of the rotary slice move in one access, which halves a thread's channels."""
    weight: int | None
    bias: int | None
    """Their places among the inputs."""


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
    spec: Spec, accesses: tuple[Any, ...], tables: tuple[Access, ...], table_grads: bool, rocm: bool
) -> tuple[Config, int]:
    """The constants, and the number of warps."""
    warps = min(max(next_power_of_2(max(map(held_channels, spec.pieces))) // (32 * 32), 2), 16)
    tiles = [_tile(spec, piece, 32 * warps, table_grads, rocm) for piece in spec.pieces]
    tokens = [tile.block_tokens * tile.token_steps for tile in tiles]
    tasks, end = [], 0
    for tile, count, access in zip(tiles, tokens, accesses, strict=True):
        first, end = end, end + max(tokens) // count * tile.head_programs
        tasks.append(Task(tile, first, end, *access))
    config = Config(
        tuple(tasks),
        max(tokens),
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


def _tile(spec: Spec, piece: Piece, threads: int, table_grads: bool, rocm: bool) -> Tile:
    heads, item_size = piece.groups * piece.heads, spec.dtype.itemsize
    pairs = 0 if piece.rotary_start is None else spec.rotary_dim // 2
    start, block_pairs = piece.rotary_start or 0, next_power_of_2(pairs)
    norm_backward = spec.backward and piece.norm is not None
    joined = norm_backward and pairs == block_pairs and 4 * pairs <= piece.channels
    pair_access = block_pairs * (1 if HALVES in _orders(spec) and not joined else 2)
    # Where all of a norm's accesses are equally wide, a head stays within the same threads.
    block = pair_access if piece.norm else 0
    chunks = _chunks(0, start, block) + _chunks(start + 2 * pairs, piece.channels, block)
    widths = tuple(chunk.block for chunk in chunks)
    blocks = (block_pairs, block_pairs, *widths) if pairs else widths

    # A row is one head of one token. These many give every thread 16 bytes of each access.
    rows = threads * 16 // (item_size * min((pair_access, *widths) if pairs else widths))
    rows = max(min(rows, threads * _MAX_THREAD_CHANNELS // next_power_of_2(sum(blocks))), 1)
    across, shared = piece.norm and piece.norm.across_heads, spec.backward and piece.shared
    block_heads = next_power_of_2(heads) if across else 1
    if shared:
        block_heads = min(next_power_of_2(heads), rows)
    block_tokens = max(rows // block_heads, 1)
    tile_bytes = block_heads * block_tokens * sum(blocks) * item_size

    if shared:
        most_steps = heads
    elif norm_backward or table_grads:
        most_steps = _HEAD_STEPS
    else:
        # A norm's backward pass lowers the occupancy of its launch, which larger loads make up for.
        crowded = spec.backward and any(other.norm for other in spec.pieces)
        most_steps = min(max(threads * _THREAD_BYTES * (1 + crowded) // tile_bytes, 1), 8)
    programs = cdiv(heads, block_heads * most_steps)
    return Tile(
        piece,
        heads,
        pairs,
        chunks,
        blocks,
        block_heads,
        block_tokens,
        head_steps=cdiv(heads, block_heads * programs),
        token_steps=_TOKEN_STEPS if norm_backward and across else 1,
        head_programs=programs,
        stages=1 if rocm else 1 + min(_STAGED_BYTES // (2 * tile_bytes), 3),
        joined=joined,
        weight=piece.weight.tensor if piece.weight else None,
        bias=piece.bias.tensor if piece.bias else None,
    )


def _chunks(start: int, end: int, block: int) -> tuple[Chunk, ...]:
    """Cut channels into a few equal blocks, since padding to a power of two wastes registers."""
    size = end - start
    block = max(block or size & -size, next_power_of_2(size) // 8, 1)
    return tuple(Chunk(first, min(block, end - first), block) for first in range(start, end, block))
