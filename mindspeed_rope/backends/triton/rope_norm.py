"""Device code for the norms of queries and keys. A head is a tuple of parts; see `Tile`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .launcher import narrow, widen
from .rope_access import Rows, load_parts, store_parts


@triton.jit
def add(parts: tl.tuple, others: tl.tuple, factor: tensor = 1.0) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        result += (parts[i] + widen(others[i]) * factor,)
    return result


@triton.jit
def multiply(parts: tl.tuple, others: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        result += (parts[i] * others[i],)
    return result


@triton.jit
def _mean(parts: tl.tuple, TILE: constexpr) -> tensor:
    total = tl.sum(parts[0], 2, keep_dims=True)
    for i in tl.static_range(1, len(parts)):
        total += tl.sum(parts[i], 2, keep_dims=True)
    if TILE.piece.norm.across_heads:
        total = tl.sum(total, 0, keep_dims=True) * (1 / TILE.heads)
    return total * (1 / TILE.piece.channels)


@triton.jit
def _centered(parts: tl.tuple, live: tensor, TILE: constexpr) -> tl.tuple:
    """Less their mean, with zeros kept in the padding."""
    FIRST_CHUNK: constexpr = 2 if TILE.pairs else 0
    mean, result = _mean(parts, TILE), ()  # type: tensor, tl.tuple
    for i in tl.static_range(len(parts)):
        size = TILE.pairs if i < FIRST_CHUNK else TILE.chunks[i - FIRST_CHUNK].size
        mask = live & (tl.arange(0, parts[i].shape[2])[None, None, :] < size)
        result += (tl.where(mask, parts[i] - mean, 0.0),)
    return result


@triton.jit
def _standardize(x: tl.tuple, live: tensor, TILE: constexpr) -> tl.tuple:
    """x in fp32 with a mean square of 1, and the factor that made it so."""
    x = [widen(part) for part in x]
    if TILE.piece.norm.kind == "layer":
        x = _centered(x, live, TILE)
    inverse = tl.where(live, tl.rsqrt(_mean(multiply(x, x), TILE) + TILE.piece.norm.eps), 0.0)
    return [part * inverse for part in x], inverse


@triton.jit
def _parameter_rows(pointer: tensor, head: tensor, TILE: constexpr) -> tl.tuple:
    if not TILE.piece.norm.across_heads:
        head = tl.zeros((1, 1, 1), tl.int32)
    return Rows(pointer + head * TILE.piece.channels, 1, head < TILE.heads)


@triton.jit
def load_parameter(
    inputs: tl.tuple, head: tensor, INDEX: constexpr, TILE: constexpr, CFG: constexpr
) -> tl.tuple:
    """In fp32, or no parts if there is none."""
    parts: tl.tuple = ()
    if INDEX is not None:
        # In the tile's own shape, or Triton would move the heads to the threads that loaded this.
        tokens = tl.arange(0, TILE.block_tokens)[None, :, None]
        at = _parameter_rows(inputs[INDEX] + 0 * tokens, head, TILE)
        parts = [widen(part) for part in load_parts(at, TILE, CFG.source_order)]
    return parts


@triton.jit
def _scaled(parts: tl.tuple, weight: tl.tuple, TILE: constexpr) -> tl.tuple:
    if TILE.piece.weight is not None:
        gain = [part + 1.0 for part in weight] if TILE.piece.norm.zero_centered else weight
        parts = multiply(parts, gain)
    return parts


@triton.jit
def normalize(
    x: tl.tuple, weight: tl.tuple, bias: tl.tuple, live: tensor, TILE: constexpr
) -> tl.tuple:
    y = _scaled(_standardize(x, live, TILE)[0], weight, TILE)
    return y if TILE.piece.bias is None else add(y, bias)


@triton.jit
def normalize_backward(
    grad: tl.tuple, x: tl.tuple, weight: tl.tuple, live: tensor, TILE: constexpr
) -> tl.tuple:
    """The gradient of x, and the terms of the weight's."""
    unit, inverse = _standardize(x, live, TILE)
    grad = [widen(part) for part in grad]
    dx = _scaled(grad, weight, TILE)
    along = _mean(multiply(dx, unit), TILE)
    if TILE.piece.norm.kind == "layer":
        dx = _centered(dx, live, TILE)
    return [part * inverse for part in add(dx, unit, -along)], multiply(grad, unit)


@triton.jit
def store_sums(
    pointer: tensor, row: tensor, head: tensor, sums: tl.tuple, TILE: constexpr, CFG: constexpr
) -> None:
    """Write one program's share of a parameter's gradient. Only a norm across heads has tiles of
    more than one head."""
    size = TILE.piece.channels * (TILE.heads if TILE.piece.norm.across_heads else 1)
    at = _parameter_rows(pointer + row.to(tl.int64) * size, head, TILE)
    store_parts(at, [tl.sum(part, 1, keep_dims=True) for part in sums], TILE, CFG.source_order)


@triton.jit
def sum_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tuple,
    SIZES: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Sum each fp32 [rows, size] input over its rows, in a fixed order."""
    column = tl.program_id(0) // len(inputs) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    for i in tl.static_range(len(inputs)):
        if tl.program_id(0) % len(inputs) == i:
            total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
            for first in range(0, rows[i], BLOCK_ROWS):
                row = first + tl.arange(0, BLOCK_ROWS)[:, None].to(tl.int64)
                mask = (row < rows[i]) & (column < SIZES[i])
                total += tl.load(inputs[i] + row * SIZES[i] + column, mask, 0.0)
            result = narrow(tl.sum(total, 0), outputs[i].dtype.element_ty)
            tl.store(outputs[i] + column, result, column < SIZES[i])
