"""Device code that finds a program's tile, and moves its channels in 16-byte accesses.

A *view* is a tensor as one program sees it: a column of pointers to the first head of each token,
the stride between heads and the stride between channels.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from . import tiles
from .launcher import narrow

_HALVES, _ADJACENT = constexpr(tiles.HALVES), constexpr(tiles.ADJACENT)
_padded = triton.constexpr_function(tiles.padded)


@triton.jit
def locate(program: tensor, extents: tl.tuple, TILE: constexpr) -> tl.tuple:
    """The tile's int64 indices (outer, inner, head), and how many heads each token has left."""
    # Counts fit 32 bits, in which a division is several times cheaper.
    count, inner, heads = extents[0].to(tl.int32), extents[1].to(tl.int32), extents[2].to(tl.int32)
    groups = extents[3].to(tl.int32)
    token = program // groups * TILE.tokens + tl.arange(0, TILE.tokens)[:, None]
    head = program % groups * TILE.heads
    index = (token // inner).to(tl.int64), (token % inner).to(tl.int64), head.to(tl.int64)
    return index, tl.where(token < count, heads - head, 0)


@triton.jit
def view(pointer: tensor, steps: tl.tuple, index: tl.tuple, TILE: constexpr) -> tl.tuple:
    # Multiplying last shows the compiler how far every address is aligned.
    offset = (index[0] * steps[0] + index[1] * steps[1] + index[2] * steps[2]) * TILE.unit
    channel_step = 1 if TILE.dense else steps[3].to(tl.int64)
    return pointer + offset, steps[2].to(tl.int64) * TILE.unit, channel_step


@triton.jit
def _run(at: tl.tuple, head: tensor, live: tensor, FIRST: constexpr, COUNT: constexpr) -> tl.tuple:
    """Pointers to consecutive channels, and their mask."""
    channel = tl.arange(0, _padded(COUNT))[None, :]
    return at[0] + head * at[1] + (FIRST + channel) * at[2], live & (channel < COUNT)


@triton.jit
def load_run(
    at: tl.tuple, head: tensor, live: tensor, FIRST: constexpr, COUNT: constexpr
) -> tensor:
    pointers, mask = _run(at, head, live, FIRST, COUNT)
    return tl.load(pointers, mask)


@triton.jit
def store_run(
    at: tl.tuple, head: tensor, live: tensor, FIRST: constexpr, COUNT: constexpr, value: tensor
) -> None:
    pointers, mask = _run(at, head, live, FIRST, COUNT)
    tl.store(pointers, value, mask)


@triton.jit
def _spaced(
    at: tl.tuple, head: tensor, live: tensor, FIRST: constexpr, PAIRS: constexpr
) -> tl.tuple:
    """Pointers to the pairs that become adjacent once the even channels are gathered first."""
    place = tl.arange(0, _padded(2 * PAIRS))[None, :]
    channel = tl.where(place < PAIRS, 2 * place, 2 * (place - PAIRS) + 1)
    return at[0] + head * at[1] + (FIRST + channel) * at[2], live & (place < 2 * PAIRS)


@triton.jit
def load_pairs(
    at: tl.tuple, head: tensor, live: tensor, FIRST: constexpr, PAIRS: constexpr, ORDER: constexpr
) -> tl.tuple:
    """The first and the second channel of each pair, in the tensor's dtype."""
    if ORDER == _HALVES:
        a = load_run(at, head, live, FIRST, PAIRS)
        b = load_run(at, head, live, FIRST + PAIRS, PAIRS)
    else:
        # One wide load and a split in registers; two loads of stride 2 would be scalar.
        if ORDER == _ADJACENT:
            both = load_run(at, head, live, FIRST, 2 * PAIRS)
        else:
            pointers, mask = _spaced(at, head, live, FIRST, PAIRS)
            both = tl.load(pointers, mask)
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    return a, b


@triton.jit
def store_pairs(
    at: tl.tuple,
    head: tensor,
    live: tensor,
    FIRST: constexpr,
    PAIRS: constexpr,
    ORDER: constexpr,
    a: tensor,
    b: tensor,
) -> None:
    """Round fp32 pairs to the tensor's dtype, and store them."""
    a, b = narrow(a, at[0].dtype.element_ty), narrow(b, at[0].dtype.element_ty)
    if ORDER == _HALVES:
        store_run(at, head, live, FIRST, PAIRS, a)
        store_run(at, head, live, FIRST + PAIRS, PAIRS, b)
    else:
        both = tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))
        if ORDER == _ADJACENT:
            store_run(at, head, live, FIRST, 2 * PAIRS, both)
        else:
            pointers, mask = _spaced(at, head, live, FIRST, PAIRS)
            tl.store(pointers, both, mask)
