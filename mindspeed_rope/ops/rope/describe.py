"""Check a RoPE call's layouts, and put them in the one form that kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...errors import ParametersInvalid
from ...runtime.operation import Layout, Output
from ..checks import check_broadcast, check_float, surely
from . import positions, regions
from .regions import Shape
from .spec import (
    COS,
    GRAD,
    INPUTS,
    K_WEIGHT,
    POSITIONS,
    Q_WEIGHT,
    SIN,
    Call,
    Move,
    Options,
    Parameter,
    Piece,
    Place,
    Spec,
    TableGradCall,
    TableGradOptions,
    TableGradSpec,
    View,
)

MAX_AXES = 4


def describe(options: Options, layouts: Sequence[Any]) -> Call:
    """A forward call, or a backward one if `layouts` goes on to the outputs' gradients."""
    backward, region = len(layouts) > GRAD, options.region
    given = [x for x in (layouts[GRAD:] if backward else layouts[:COS]) if x is not None]
    # Errors use the caller's words. Angles come from Megatron, which says `t` and `freqs`.
    like = _check_heads("x" if layouts[SIN] else "t", given, options)
    shapes = [x.shape for x in given]
    inputs = regions.input_shapes(region, shapes) if backward else shapes
    tables = [table for table in layouts[COS : SIN + 1] if table is not None]
    rotary_dim = _check_tables(tables, like, options)
    tables = [_aligned(table, like, options) for table in tables]
    index = positions.checked(options.positions, layouts[POSITIONS], like, tables)

    head_axis = _head_axis(options, inputs, [*tables, *index])
    if index and head_axis and index[0].shape[head_axis] != 1:
        raise ParametersInvalid(
            f"position_ids changes along axis {head_axis} of the input, {list(like.shape)}; here "
            "all heads must share a position"
        )
    pieces, outputs = regions.cut(region, inputs, head_axis, rotary_dim if tables else None)
    _check_fit(options, inputs, tables, pieces, rotary_dim, head_axis)
    results = [Output(shape, like.dtype) for shape in (inputs if backward else outputs)]
    written = [_contiguous(result.shape, like) for result in results]
    pieces, parameter_grads = _with_norms(options, pieces, layouts, like, len(inputs))

    moves = []
    for piece in pieces:
        source, target, saved = piece.source, piece.target, None
        if backward and (x := layouts[source.tensor]) is not None:
            if (x.shape, x.dtype) != (inputs[source.tensor], like.dtype):
                raise ParametersInvalid(
                    f"the saved input is {x.dtype} {list(x.shape)}, but its gradient is "
                    f"{like.dtype}; a saved-tensor hook must hand back what it was given"
                )
            saved = _piece_view(x, source, piece, head_axis)
        if backward:
            source, target = target._replace(tensor=GRAD + target.tensor), source
        read = _piece_view(layouts[source.tensor], source, piece, head_axis)
        write = _piece_view(written[target.tensor], target, piece, head_axis)
        moves.append(Move(read, write, saved))

    position_layout = layouts[POSITIONS]
    sizes = [*map(math.prod, inputs), *(p.channels for p in pieces), *(t.shape[-1] for t in tables)]
    spec = Spec(
        like.device,
        like.dtype,
        tuple(pieces),
        rotary_dim,
        tuple(table.dtype for table in tables),
        options.rotation._replace(cos_scale=1.0, sin_scale=1.0),
        options.positions._replace(padded=False),
        position_layout and position_layout.dtype,
        backward,
    )
    table_rows = tables[0].shape[0] if tables else 0
    packed = options.positions.kind == "packed"
    position_view: View | None
    if packed:
        position_view = View(POSITIONS, 0, (position_layout.strides[0], 0, 0), 0, 0, 0)
    else:
        position_view = _view(POSITIONS, index[0], head_axis) if index else None
    return Call(
        spec,
        options,
        _token_entries(like.shape, head_axis, 1),
        tuple(moves),
        tuple(_view(COS + i, table, head_axis) for i, table in enumerate(tables)),
        table_rows,
        position_view,
        position_layout.shape[0] - 1 if packed else 0,
        head_axis,
        (*results, *(parameter_grads if backward else ())),
        any(surely(size == 0) for size in sizes),
        None if backward else positions.value_check(options, position_layout, like, table_rows),
    )


def describe_table_grads(options: TableGradOptions, layouts: Sequence[Any]) -> TableGradCall:
    rope = describe(options.rope, layouts)
    tables = [layouts[i] for i, wanted in ((COS, options.dcos), (SIN, options.dsin)) if wanted]
    shapes = (_aligned(table, layouts[GRAD], options.rope).shape for table in tables)
    return TableGradCall(
        TableGradSpec(rope.spec, options.dcos, options.dsin),
        rope,
        tuple(Output(table.shape, table.dtype) for table in tables),
        tuple(_token_entries(shape, rope.head_axis, 1) for shape in shapes),
        rope.empty,
    )


def _check_heads(name: str, given: Sequence[Layout], options: Options) -> Layout:
    """Check the tensors that hold heads, and return the first."""
    check_float(name, given[0] if given else None)
    like, least = given[0], 1 if options.region.kind == "heads" else 3
    if not least <= len(like.shape) <= MAX_AXES:
        raise ParametersInvalid(
            f"{name} has shape {list(like.shape)}; it must have {least} to {MAX_AXES} axes"
        )
    for other in given[1:]:
        check_float("k", other, like)
        if other.dtype != like.dtype or len(other.shape) != len(like.shape):
            raise ParametersInvalid(
                f"the inputs are {like.dtype} {list(like.shape)} and {other.dtype} "
                f"{list(other.shape)}; they must have the same dtype and number of axes"
            )
    return like


def _table_names(tables: Sequence[Layout]) -> zip[tuple[str, Layout]]:
    return zip(("cos", "sin") if len(tables) == 2 else ("freqs",), tables, strict=False)


def _check_tables(tables: Sequence[Layout], like: Layout, options: Options) -> int:
    """Check all but how the tables fit the heads, and return the rotary width."""
    for name, table in _table_names(tables):
        check_float(name, table, like)
        if not _rows_come_first(table, like, options):
            check_broadcast(name, table.shape, like.shape)
        elif len(table.shape) < 2:
            raise ParametersInvalid(
                f"{name} has shape {list(table.shape)}; it must have a row for each position"
            )
        if table.shape[-1] != tables[0].shape[-1]:
            raise ParametersInvalid(
                f"cos has width {tables[0].shape[-1]} but sin has width {table.shape[-1]}"
            )
    return tables[0].shape[-1] * (1 + options.rotation.per_pair) if tables else 0


def _rows_come_first(table: Layout, like: Layout, options: Options) -> bool:
    return options.positions.kind != "broadcast" or len(table.shape) > len(like.shape) > 1


def aligned_shape(table: Sequence[int], rank: int, indexed: bool) -> Shape:
    """A table's shape with `rank` axes. If it is `indexed` by token, its rows stay first."""
    rows, rest = tuple(table[: int(indexed)]), tuple(table[int(indexed) :])
    while len(rows + rest) > rank and len(rest) > 1 and rest[0] == 1:
        rest = rest[1:]
    return rows + (1,) * (rank - len(rows + rest)) + rest


def _aligned(table: Layout, like: Layout, options: Options) -> Layout:
    indexed = _rows_come_first(table, like, options)
    shape = aligned_shape(table.shape, len(like.shape), indexed)
    first, count = table.strides[: int(indexed)], len(shape) - indexed
    rest = ((0,) * count + table.strides[int(indexed) :])[-count:]
    return table._replace(shape=shape, strides=first + rest)


def _head_axis(options: Options, inputs: Sequence[Shape], tables: Sequence[Layout]) -> int | None:
    """The axis whose entries share a table row, and along which alone the inputs may differ."""
    if options.region.head_axis:
        return options.region.head_axis
    rank = len(inputs[0])
    axes = [
        axis for axis in range(-2, -rank - 1, -1) if all(surely(t.shape[axis] == 1) for t in tables)
    ]
    if options.positions.kind != "broadcast" and -rank in axes:
        axes.remove(-rank)
    for axis in axes:
        if inputs[0][axis] != inputs[-1][axis]:
            return axis
    for axis in axes:
        # The first axis mostly counts tokens, which a spec must not hold. [N,S,D] is the exception.
        if surely(inputs[0][axis] > 1) and (axis > -rank or (rank == 3 and -2 not in axes)):
            return axis
    return None


def _check_fit(
    options: Options,
    inputs: Sequence[Shape],
    tables: Sequence[Layout],
    pieces: Sequence[Piece],
    rotary_dim: int,
    head_axis: int | None,
) -> None:
    for other in inputs[1:]:
        if _token_entries(other, head_axis, 1) != _token_entries(inputs[0], head_axis, 1):
            raise ParametersInvalid(
                f"the inputs have shapes {list(inputs[0])} and {list(other)}; they must have the "
                "same tokens"
            )
    for name, table in _table_names(tables):
        check_broadcast(name, table.shape, inputs[0], skip=options.positions.kind != "broadcast")
        if head_axis and table.shape[head_axis] != 1:
            raise ParametersInvalid(
                f"{name} has shape {list(table.shape)}; here all heads must share its rows"
            )
        for piece in pieces:
            too_wide = rotary_dim > piece.channels or (piece.shared and rotary_dim < piece.channels)
            if piece.rotary_start is not None and (rotary_dim % 2 or too_wide):
                raise ParametersInvalid(
                    f"{name} has width {table.shape[-1]}, which rotates {rotary_dim} channels; "
                    f"that must be even and at most the head size, {piece.channels}"
                )


def _with_norms(
    options: Options, pieces: list[Piece], layouts: Sequence[Any], like: Layout, first_grad: int
) -> tuple[list[Piece], list[Output]]:
    """The pieces with their norms, and the gradients of the norms' parameters."""
    grads: list[Output] = []

    def parameter(index: int, size: int) -> Parameter | None:
        if (layout := layouts[index]) is None:
            return None
        check_float(INPUTS[index], layout, like)
        if layout.shape != (size,) or (size > 1 and layout.strides != (1,)):
            raise ParametersInvalid(
                f"{INPUTS[index]} has shape {list(layout.shape)}; it must be a contiguous [{size}]"
            )
        grads.append(Output(layout.shape, layout.dtype))
        return Parameter(index, layout.dtype, first_grad + len(grads) - 1)

    for i, (norm, weight) in enumerate(((options.q_norm, Q_WEIGHT), (options.k_norm, K_WEIGHT))):
        if norm.kind == "none":
            continue
        if norm.kind not in ("rms", "layer") or not 0 <= norm.eps < math.inf:
            raise ParametersInvalid(
                f"the norm is {norm.kind!r} with eps {norm.eps}; it must be rms or layer, with an "
                "eps of 0 or more"
            )
        piece = pieces[i]
        size = piece.channels * (piece.groups * piece.heads if norm.across_heads else 1)
        pieces[i] = piece._replace(
            norm=norm, weight=parameter(weight, size), bias=parameter(weight + 1, size)
        )
    return pieces, grads


def _contiguous(shape: Shape, like: Layout) -> Layout:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, strides, like.dtype, like.device)


def _token_entries(entries: Sequence[int], head_axis: int | None, pad: int) -> tuple[int, int, int]:
    """Of a shape or its strides, the entries of the axes of tokens."""
    kept = [entries[axis] for axis in range(-len(entries), -1) if axis != head_axis]
    first, second, third = (*kept, pad, pad, pad)[:3]
    return first, second, third


def _view(tensor: int, layout: Layout, head_axis: int | None) -> View:
    steps = [
        0 if surely(n == 1) else step for n, step in zip(layout.shape, layout.strides, strict=True)
    ]
    head = steps[head_axis] if head_axis else 0
    channel = 1 if layout.shape[-1] == 1 else layout.strides[-1]
    return View(tensor, 0, _token_entries(steps, head_axis, 0), 0, head, channel)


def _piece_view(layout: Layout, place: Place, piece: Piece, head_axis: int | None) -> View:
    whole = _view(place.tensor, layout, head_axis)
    if place.grouped:
        group, head = whole.head, piece.channels * whole.channel
    else:
        group, head = piece.heads * whole.head, whole.head
    return View(
        place.tensor,
        place.start * whole.channel,
        whole.tokens,
        group if piece.groups > 1 else 0,
        head if piece.heads > 1 else 0,
        whole.channel,
    )
