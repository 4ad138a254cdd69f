"""Plans for RoPE: turn a call's sizes and strides into a launch of the Triton kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.rope.spec import Call, Move, Piece, Spec, TableGradCall, TableGradSpec, View
from ...runtime import operation
from ...runtime.operation import Declined, Output
from .launcher import Launch, check_supported
from .rope_kernels import move_pieces, sum_table_grads
from .rope_norm import sum_rows
from .rope_tiles import Access, Config, configure, held_channels

MAX_HEAD_SIZE = 4096
MAX_NORM_SIZE = 16384
"""Channels under a norm across heads, with the heads rounded up to a power of two."""
MAX_COUNT = 2**31 - 1
"""Of programs, of a token's heads and of sequences, which kernels count in 32 bits."""
_SUM_BLOCK = 8192


class Strides(NamedTuple):
    """The run-time part of a `View`. Tiles run along `token`; `outer` and `inner` are the other
    two axes of tokens."""

    token: int
    outer: int
    inner: int
    group: int
    head: int
    channel: int


class MoveStrides(NamedTuple):
    """Here and in `Rotary`, a 0 stands for strides that the kernel does not read."""

    read: Strides | int
    write: Strides | int
    saved: Strides | int


class Rotary(NamedTuple):
    cos: Strides | int
    sin: Strides | int
    positions: Strides | int
    cos_scale: float
    sin_scale: float
    table_rows: int
    sequences: int
    cp_rank: int


class Sizes(NamedTuple):
    tokens: int
    outer: int
    inner: int
    rotary: Rotary | int = 0


def plan_rope(spec: Spec) -> Callable[[Call], operation.Launch]:
    check_supported(spec.device, spec.dtype)
    for piece in spec.pieces:
        check_supported(spec.device, *(p.dtype for p in (piece.weight, piece.bias) if p))
        if piece.channels > MAX_HEAD_SIZE or held_channels(piece) > MAX_NORM_SIZE:
            raise Declined(
                f"its limits are {MAX_HEAD_SIZE} channels in a head, and {MAX_NORM_SIZE} under a "
                "norm across heads"
            )
    return _bind


plan_rope_backward = plan_rope


def plan_table_grads(spec: TableGradSpec) -> Callable[[TableGradCall], operation.Launch]:
    plan_rope(spec.rope)
    return _bind_table_grads


def _bind(call: Call) -> operation.Launch:
    spec, rotation, axes = call.spec, call.options.rotation, _axes(call)
    # With positions, the row takes the place of the tables' first axis of tokens.
    table_axes = axes if call.positions is None else (0, 1, 2)
    width = spec.rotary_dim // (1 + rotation.per_pair)
    tables = [_split(table, table_axes, width) for table in call.tables]
    table_strides: list[Strides | int] = [*(strides for _, strides in tables), 0, 0]
    rotary = Rotary(
        table_strides[0],
        table_strides[1],
        _split(call.positions, axes, 1)[1] if call.positions else 0,
        float(rotation.cos_scale),
        float(rotation.sin_scale),
        call.table_rows,
        call.sequences,
        spec.positions.cp_rank,
    )
    grid = _grid(call, spec, call.moves, tuple(access for access, _ in tables))

    # The kernel writes a row of fp32 sums for each program in place of a parameter's gradient.
    outputs, summed = list(call.outputs), []
    for task in grid.config.tasks if spec.backward else ():
        for parameter in filter(None, (task.tile.piece.weight, task.tile.piece.bias)):
            shape = grid.runs * (task.end - task.first), *outputs[parameter.grad].shape
            outputs[parameter.grad] = Output(shape, torch.float32)
            summed.append(shape)
    move = Launch(
        move_pieces,
        spec.device,
        grid.programs,
        outputs,
        (grid.sizes._replace(rotary=rotary), grid.pieces),
        (grid.config,),
        num_warps=grid.warps,
        enable_fp_fusion=not rotation.eager,
    )
    return _then_sum(move, call.outputs[-len(summed) :], summed) if summed else move


def _then_sum(move: Launch, grads: Sequence[Output], shapes: Sequence[Any]) -> operation.Launch:
    """Add one small launch, which sums the rows of all of `move`'s partial gradients."""
    rows, sizes = zip(*shapes, strict=True)
    columns = 8 if max(sizes) <= 1024 else 32  # Few enough to make many programs.
    programs = len(grads) * -(-max(sizes) // columns)
    blocks = sizes, _SUM_BLOCK // columns, columns
    total = Launch(sum_rows, move.device, programs, grads, (rows,), blocks, num_warps=8)

    def launch(*inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs = move(*inputs)
        return outputs[: -len(grads)] + total(*outputs[-len(grads) :])

    return launch


def _bind_table_grads(call: TableGradCall) -> operation.Launch:
    rope, width = call.rope, call.rope.spec.rotary_dim
    spec = rope.spec._replace(pieces=(rope.spec.pieces[0]._replace(channels=width),))
    # The sums are [programs along the heads, *tokens, width].
    _, outer, inner = rope.tokens
    strides = outer * inner * width, inner * width, width
    sums = View(0, 0, strides, 0, math.prod(rope.tokens) * width, 1)
    grid = _grid(rope, spec, (rope.moves[0]._replace(write=sums),), (), table_grads=True)
    shape = grid.config.tasks[0].end, *rope.tokens, width
    launch = Launch(
        sum_table_grads,
        spec.device,
        grid.programs,
        [Output(shape, torch.float32)] * len(call.outputs),
        (grid.sizes, grid.pieces[0]),
        (grid.config, call.spec.cos, call.spec.sin),
        num_warps=grid.warps,
    )
    return lambda *inputs: call.finish(launch(*inputs))


class _Grid(NamedTuple):
    config: Config
    warps: int
    runs: int
    programs: int
    sizes: Sizes
    pieces: tuple[MoveStrides, ...]


def _grid(
    call: Call,
    spec: Spec,
    moves: Sequence[Move],
    tables: tuple[Access, ...],
    table_grads: bool = False,
) -> _Grid:
    axes, accesses, numbers = _axes(call), [], []
    for piece, move in zip(spec.pieces, moves, strict=True):
        views = move if piece.norm or table_grads else move._replace(saved=None)
        split = [_split(view, axes, piece.channels, piece) if view else (None, 0) for view in views]
        access, strides = zip(*split, strict=True)
        accesses.append(access)
        numbers.append(MoveStrides(*strides))
    config, warps = configure(spec, tuple(accesses), tables, table_grads, bool(torch.version.hip))
    sizes = Sizes(*(call.tokens[axis] for axis in axes))
    runs = -(-sizes.tokens // config.run_tokens) * sizes.outer * sizes.inner
    programs = runs * config.tasks[-1].end
    if max(programs, call.sequences, *(task.tile.heads for task in config.tasks)) > MAX_COUNT:
        raise Declined(f"its limit is {MAX_COUNT} tiles, heads or sequences")
    return _Grid(config, warps, runs, programs, sizes, tuple(numbers))


def _axes(call: Call) -> Sequence[int]:
    """The axes of tokens, with the one first that tiles run along: the packed or the longest."""
    first = 0 if call.sequences else call.tokens.index(max(call.tokens))
    return first, *(axis for axis in range(3) if axis != first)


def _split(
    view: View, axes: Sequence[int], channels: int, piece: Piece | None = None
) -> tuple[Access, Strides]:
    """What the kernel is compiled for, and what it is passed."""
    group, head, group_size = view.group, view.head, piece.heads if piece else 0
    if group_size == 1:
        head, group_size = group, 0
    elif not piece or piece.groups == 1 or group == group_size * head:
        group_size = 0
    strides = *(view.tokens[axis] for axis in axes), group, head
    # With `channels` in it, the unit stays the same when an axis shrinks to one entry.
    unit = math.gcd(8, channels, *strides) if view.channel == 1 else 1
    start = view.offset // (view.channel or 1)
    access = Access(view.tensor, start, unit, view.channel == 1, group_size)
    return access, Strides._make([stride // unit for stride in strides] + [view.channel])
