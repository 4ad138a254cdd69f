"""Turn a call into a launch of the Triton kernels."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from ..call import Assembly, Call, Rotation
from . import kernels, tiles
from .launcher import DTYPES, Launch, decline_device
from .tiles import Layout, layout

MAX_HEAD_SIZE = 4096
MAX_HEADS = 2**30
"""Over all tokens, so that the kernels count in 32 bits. Offsets are 64-bit."""
_SUMMED_HEADS = 32
_LEAST_SHARE = 32
"""Programs of a piece in each round: enough that rounding a share up wastes few."""

_Piece = tuple[Layout, Layout | None, int | None]
"""x, its output (None if contiguous) and its first rotated channel."""


def decline(call: Call) -> str | None:
    return decline_device(call.x) or _decline_shape(call.x.shape, call.x.dtype)


def decline_assembly(assembly: Assembly) -> str | None:
    reason = decline_device(assembly.x)
    for piece in assembly.pieces:
        reason = reason or _decline_shape(piece.x.shape, piece.x.dtype)
    return reason


def _decline_shape(shape: torch.Size, dtype: torch.dtype) -> str | None:
    if dtype not in DTYPES:
        return f"it has no {dtype} kernel"
    if shape[3] > MAX_HEAD_SIZE or shape.numel() > MAX_HEADS * shape[3]:
        return f"its limits are {MAX_HEADS} heads over all tokens, of {MAX_HEAD_SIZE} channels"
    return None


def rotate(call: Call) -> Tensor:
    x, tables, rows, rotation = call
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    launch = _plan(rotation, rows is not None, ((layout(x), None, 0),), *map(layout, tables))
    launch(x, y, None, None, None, None, rows, tables[0], tables[1] if len(tables) == 2 else None)
    return y


def assemble(assembly: Assembly) -> None:
    pieces, tables, rows, rotation = assembly
    layouts = tuple([(layout(x), layout(out), start) for x, out, start in pieces])
    launch = _plan(rotation, rows is not None, layouts, *map(layout, tables))
    tensors: list[Tensor | None] = [tensor for piece in pieces for tensor in piece[:2]]
    launch(*tensors, *[None] * (6 - len(tensors)), rows, *(*tables, None)[:2])


@functools.lru_cache(maxsize=256)
def _plan(rotation: Rotation, packed: bool, pieces: tuple[_Piece, ...], *tables: Layout) -> Launch:
    dealt = []
    for x, out, start in pieces:
        layouts = x, out or _contiguous(x[0], x[2])
        if start is None:
            # The axis of tokens stays out of the tile, or each length would compile anew.
            dealt.append(tiles.deal(layouts, tiles.heads_axis(x[0], (), True), x[0][3], 0))
        else:
            axis = tiles.heads_axis(x[0], tables, packed)
            dealt.append(tiles.deal(layouts + tables, axis, start, tables[0][0][3] // 2))
    programs, numbers, shapes = zip(*dealt, strict=True)
    rounds = max(min(programs) // _LEAST_SHARE, 1) if len(pieces) > 1 else programs[0]
    turns = (0, *itertools.accumulate(-(-count // rounds) for count in programs))
    return Launch(
        kernels.move_pieces,
        rounds * turns[-1],
        ((float(rotation.cos_scale), float(rotation.sin_scale)), turns, numbers),
        (*(*shapes, None, None)[:3], tiles.form(rotation)),
        num_warps=tiles.WARPS,
        maxnreg=tiles.REGISTERS,
        enable_fp_fusion=not rotation.eager,
    )


def _contiguous(shape: torch.Size, dtype: torch.dtype) -> Layout:
    return shape, (shape[1:].numel(), shape[2:].numel(), shape[3], 1), dtype


def table_grads(call: Call, grad: Tensor, wanted: tuple[bool, bool]) -> list[Tensor | None]:
    """Deterministic: a kernel with no atomics sums runs of heads, and torch sums what is left."""
    x, tables, _, rotation = call
    launch, shape = _plan_sums(rotation, wanted, layout(x), layout(grad), *map(layout, tables))
    sums = [x.new_empty(shape, dtype=torch.float32) if want else None for want in wanted]
    launch(x, grad, *sums)
    return [
        None if partial is None else partial.sum_to_size(table.shape)
        for partial, table in zip(sums, tables, strict=True)
    ]


@functools.lru_cache(maxsize=256)
def _plan_sums(
    rotation: Rotation, wanted: tuple[bool, bool], x: Layout, grad: Layout, *tables: Layout
) -> tuple[Launch, torch.Size]:
    axis = tiles.heads_axis(x[0], tuple(itertools.compress(tables, wanted)), False)
    sizes = [*x[0][:3], tables[0][0][3]]
    if axis is not None:
        sizes[axis] = -(-sizes[axis] // _SUMMED_HEADS)
    shape = torch.Size(sizes)
    layouts = x, grad, _contiguous(shape, torch.float32)
    programs, numbers, tile = tiles.deal(layouts, axis, 0, shape[3] // 2, _SUMMED_HEADS)
    constants = tile, tiles.form(rotation)
    launch = Launch(kernels.sum_table_grads, programs, (numbers,), constants, num_warps=tiles.WARPS)
    return launch, shape
