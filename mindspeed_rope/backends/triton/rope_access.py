"""Device code that finds a tile's addresses and table rows, and moves it in 16-byte accesses."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ...ops.rope import spec
from . import rope_tiles
from .launcher import narrow

_HALVES, _SPACED = constexpr(rope_tiles.HALVES), constexpr(rope_tiles.SPACED)
_POSITIONS = constexpr(spec.POSITIONS)


@triton.constexpr_function
def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Program(NamedTuple):
    """The kernel's arguments, and a program's place among those of its piece."""

    inputs: tl.tuple
    outputs: tl.tuple
    sizes: tl.tuple
    piece: tl.tuple
    run: tensor
    slot: tensor


class Tokens(NamedTuple):
    """A tile's int64 indices. It runs along one axis of tokens, at one place of the other two."""

    token: tensor
    outer: tensor
    inner: tensor
    live: tensor


class Rows(NamedTuple):
    """Pointers to the first channel of each head of each token."""

    pointers: tensor
    channel_stride: tensor
    mask: tensor


@triton.jit
def locate(program: tl.tuple, TILE: constexpr, CFG: constexpr) -> tl.tuple:
    """The tokens and heads of a program's first tile."""
    # Counts fit 32 bits, in which a division is several times cheaper.
    sizes, run, slot = program.sizes, program.run.to(tl.uint32), program.slot
    outer, inner = tl.cast(sizes.outer, tl.uint32), tl.cast(sizes.inner, tl.uint32)
    first = (run // inner // outer).to(tl.int64) * CFG.run_tokens
    first += slot // TILE.head_programs * TILE.token_steps * TILE.block_tokens
    token = first + tl.arange(0, TILE.block_tokens)[None, :, None]
    place = (run // inner % outer).to(tl.int64), (run % inner).to(tl.int64)
    head = slot % TILE.head_programs * TILE.head_steps * TILE.block_heads
    heads = head + tl.arange(0, TILE.block_heads)[:, None, None]
    return Tokens(token, place[0], place[1], token < sizes.tokens), heads


@triton.jit
def rows(
    base: tl.tuple, strides: tl.tuple, at: tl.tuple, head: tensor, TASK: constexpr, VIEW: constexpr
) -> tl.tuple:
    mask = at.live & (head < TASK.tile.heads)
    offset = at.token * strides.token + at.outer * strides.outer + at.inner * strides.inner
    if VIEW.group_size:
        offset += (head // VIEW.group_size).to(tl.int64) * strides.group
        head %= VIEW.group_size
    offset += tl.cast(head, tl.int64) * strides.head
    stride = tl.cast(1 if VIEW.dense else strides.channel, tl.int64)
    # Multiplying last shows the compiler how far every address is aligned.
    return Rows(base[VIEW.tensor] + offset * VIEW.unit + VIEW.start * stride, stride, mask)


@triton.jit
def table_row(inputs: tl.tuple, rotary: tl.tuple, at: tl.tuple, CFG: constexpr) -> tensor:
    """Each token's row, as `positions.packed_rows` defines it for packed input."""
    positions, strides = inputs[_POSITIONS], rotary.positions
    if CFG.positions == "ids":
        offset = at.token * strides.token + at.outer * strides.outer + at.inner * strides.inner
        row = tl.load(positions + offset, at.live, 0).to(tl.int64)
    else:
        # One binary search for all of the tile's tokens. It reads cu_seqlens in bounds, and ends,
        # whatever that holds.
        stride, sequences = tl.cast(strides.token, tl.int64), tl.cast(rotary.sequences, tl.int32)
        sequence, span = tl.zeros(at.token.shape, tl.int32), sequences
        while span > 1:
            middle = sequence + span // 2
            begun = tl.load(positions + middle * stride) < (at.token + 1) * CFG.cp_size
            sequence = tl.where(begun, middle, sequence)
            span -= span // 2
        start = tl.load(positions + sequence * stride)
        row = at.token - start // CFG.cp_size
        if CFG.cp_size > 1:
            end = tl.load(positions + (sequence + 1) * stride)
            chunk = (end // CFG.cp_size - start // CFG.cp_size) // 2
            row += (
                tl.where(row < chunk, rotary.cp_rank, 2 * CFG.cp_size - 2 - rotary.cp_rank) * chunk
            )
        if CFG.packed_order == "batch":
            row += start
        elif CFG.packed_order == "by_length":
            row += tl.where(tl.load(positions + sequences * stride) == rotary.table_rows, start, 0)
    return tl.maximum(tl.minimum(row, rotary.table_rows - 1), 0)


@triton.jit
def _channels(
    at: tl.tuple, START: constexpr, SIZE: constexpr, BLOCK: constexpr, SPACED: constexpr = False
) -> tl.tuple:
    """Pointers to a run of channels, and their mask. `SPACED` takes the even channels first."""
    channel = tl.arange(0, BLOCK)[None, None, :]
    mask = at.mask & (channel < SIZE)
    if SPACED:
        channel = tl.where(channel < SIZE // 2, 2 * channel, 2 * channel - SIZE + 1)
    return at.pointers + (START + channel) * at.channel_stride, mask


@triton.jit
def load_run(at: tl.tuple, START: constexpr, SIZE: constexpr) -> tensor:
    pointers, mask = _channels(at, START, SIZE, _padded(SIZE))
    return tl.load(pointers, mask, 0.0)


@triton.jit
def load_pairs(at: tl.tuple, START: constexpr, PAIRS: constexpr, ORDER: constexpr) -> tl.tuple:
    """The first and the second channel of each pair, in the tensor's dtype."""
    if ORDER == _HALVES:
        a, b = load_run(at, START, PAIRS), load_run(at, START + PAIRS, PAIRS)
    else:
        # One wide load and a split in registers; two loads of stride 2 would be scalar.
        pointers, mask = _channels(at, START, 2 * PAIRS, _padded(2 * PAIRS), ORDER == _SPACED)
        both = tl.load(pointers, mask, 0.0)
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], both.shape[2] // 2, 2)))
    return a, b


@triton.jit
def load_parts(at: tl.tuple, TILE: constexpr, ORDER: constexpr) -> tl.tuple:
    """Whole heads, with zeros where they are masked."""
    parts: tl.tuple = ()
    if TILE.pairs and TILE.joined and ORDER == _HALVES:
        both = load_run(at, TILE.piece.rotary_start, 2 * TILE.pairs)
        both = tl.reshape(both, (both.shape[0], both.shape[1], 2, both.shape[2] // 2))
        a, b = tl.split(tl.permute(both, (0, 1, 3, 2)))
        parts = a, b
    elif TILE.pairs:
        parts = load_pairs(at, TILE.piece.rotary_start, TILE.pairs, ORDER)
    for i in tl.static_range(len(TILE.chunks)):
        pointers, mask = _channels(
            at, TILE.chunks[i].start, TILE.chunks[i].size, TILE.chunks[i].block
        )
        parts += (tl.load(pointers, mask, 0.0),)
    return parts


@triton.jit
def _store(
    at: tl.tuple, value: tensor, START: constexpr, SIZE: constexpr, SPACED: constexpr
) -> None:
    pointers, mask = _channels(at, START, SIZE, value.shape[2], SPACED)
    tl.store(pointers, value, mask)


@triton.jit
def store_parts(at: tl.tuple, parts: tl.tuple, TILE: constexpr, ORDER: constexpr) -> None:
    """Store the pairs and any chunks that follow them, rounded to the tensor's dtype."""
    DTYPE: constexpr = at.pointers.dtype.element_ty
    START: constexpr = TILE.piece.rotary_start
    FIRST_CHUNK: constexpr = 2 if TILE.pairs else 0
    parts = [part if part.dtype == DTYPE else narrow(part, DTYPE) for part in parts]
    if TILE.pairs and ORDER == _HALVES and not TILE.joined:
        _store(at, parts[0], START, TILE.pairs, False)
        _store(at, parts[1], START + TILE.pairs, TILE.pairs, False)
    elif TILE.pairs:
        both = tl.join(parts[0], parts[1])
        if ORDER == _HALVES:
            both = tl.permute(both, (0, 1, 3, 2))
        both = tl.reshape(both, (both.shape[0], both.shape[1], 2 * parts[0].shape[2]))
        _store(at, both, START, 2 * TILE.pairs, ORDER == _SPACED)
    for i in tl.static_range(len(parts) - FIRST_CHUNK):
        _store(at, parts[FIRST_CHUNK + i], TILE.chunks[i].start, TILE.chunks[i].size, False)
