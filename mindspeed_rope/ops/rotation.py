"""The one rotation operation, to which every RoPE entry point reduces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, List  # noqa: UP035

import torch
from torch import Tensor

from ..backends import formula
from ..backends.call import Call, Rotation
from .dispatch import choose, differentiated, traced
from .operators import autograd_operator, kernel_operator, with_autograd
from .settings import current

_reshape_fresh = torch.ops.aten._unsafe_view.default


def rotate(
    x: Tensor, tables: tuple[Tensor, ...], rotation: Rotation, rows: Tensor | None = None
) -> Tensor:
    """Rotate the first channels of `x` into a new contiguous tensor, with autograd.

    The caller has checked the arguments. `tables` is (angles,) or (cos, sin), and broadcasts to x.
    With `rows`, the tables have x's rank and token i of x's first axis reads their row `rows[i]`.
    """
    if x.dim() > 4:
        return _rotate_many_axes(x, tables, rotation)
    return _apply(x, *with_rounding(x, tables, rows, rotation), current.backend)


def with_rounding(
    x: Tensor, tables: tuple[Tensor, ...], rows: Tensor | None, rotation: Rotation
) -> tuple[tuple[Tensor, ...], Tensor | None, Rotation]:
    """The tables, rows and options as a kernel gets them under the current rounding."""
    eager = current.rounding == "eager"
    if eager or (torch.is_grad_enabled() and (tables[0].requires_grad or tables[-1].requires_grad)):
        # Torch then takes cos and sin: with its exact bits, and with gradients to the angles.
        call = Call(x, tables, rows, rotation._replace(eager=eager))
        return (
            formula.cos_sin(call, formula.working_dtype(call)),
            None,
            call.rotation._replace(cos_scale=1.0, sin_scale=1.0),
        )
    return tables, rows, rotation


def rotation_grads(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, wanted: tuple[bool, bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What autograd would give for `rotate(x, (cos, sin), rotation)`, with no forward pass."""
    dcos, dsin = _table_grads(grad, x, cos, sin, rotation, current.backend, wanted)
    return rotate(grad, (cos, sin), rotation.transposed()), dcos, dsin


def _rotate_many_axes(x: Tensor, tables: tuple[Tensor, ...], rotation: Rotation) -> Tensor:
    """Merge all but the last three axes."""
    aligned = (table[(None,) * (x.dim() - table.dim())] for table in tables)
    merged = tuple(table.expand(*x.shape[:-3], -1, -1, -1).flatten(0, -4) for table in aligned)
    return rotate(x.flatten(0, -4), merged, rotation).view(x.shape)


def _apply(
    x: Tensor, tables: Sequence[Tensor], rows: Tensor | None, rotation: Rotation, backend: str
) -> Tensor:
    cos, sin = tables[0], tables[1] if len(tables) == 2 else None
    if traced(x, *tables):
        return _rotate_op(x, cos, sin, rows, backend, *rotation)
    if differentiated(x, *tables):
        return _launch_recorded(x, cos, sin, rows, backend, rotation)
    return _launch(x, cos, sin, rows, backend, rotation)


def _four_axes(tensor: Tensor, rank: int) -> Tensor:
    """Align a tensor with x, which has `rank` axes, then add axes after the first."""
    for axes in range(tensor.dim(), 4):
        tensor = tensor.unsqueeze(0 if axes < rank or axes < 2 else 1)
    return tensor


def _call(x: Tensor, tables: tuple[Tensor, ...], rows: Tensor | None, rotation: Rotation) -> Call:
    rank = x.dim()
    if rank < 4 or tables[0].dim() < 4 or tables[-1].dim() < 4:
        x, tables = _four_axes(x, rank), tuple(_four_axes(table, rank) for table in tables)
    return Call(x, tables, rows, rotation)


def _launch(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    rows: Tensor | None,
    backend: str,
    rotation: Rotation,
) -> Tensor:
    """Run a kernel. Without `sin`, `cos` holds the angles."""
    if not (x.numel() and cos.numel()):
        return x.clone(memory_format=torch.contiguous_format)
    call = _call(x, (cos,) if sin is None else (cos, sin), rows, rotation)
    y = choose(call, backend).rotate(call)
    # Autograd forbids in-place changes to a function's output if that is a view.
    return y if call.x is x and y._base is None else _reshape_fresh(y, x.shape)


def _table_grads(
    grad: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotation: Rotation,
    backend: str,
    wanted: tuple[bool, bool],
) -> list[Tensor | None]:
    """The wanted ones of dcos and dsin, summed in at least fp32 and in the tables' dtypes."""
    if rotation.adjoint:  # <grad, Aᵀx> = <x, A·grad>
        grad, x, rotation = x, grad, rotation._replace(adjoint=False)
    if differentiated(grad, x) or x.dim() > 4 or not (x.numel() and cos.numel()):
        grads = formula.table_grads(Call(x, (cos, sin), None, rotation), grad, wanted)
    else:
        run = _table_grads_op if traced(grad, x, cos, sin) else _launch_table_grads
        grads = list(run(grad, x, cos, sin, backend, list(wanted), list(rotation[:5])))
    return [
        found.to(table.dtype) if want and found is not None else None
        for found, table, want in zip(grads, (cos, sin), wanted, strict=True)
    ]


def _launch_table_grads(
    grad: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    backend: str,
    wanted: Sequence[bool],
    options: Sequence[bool],
) -> List[Tensor]:  # noqa: UP006  # Torch 2.6 infers no schema from `list`.
    """An operator cannot return None, so an unwanted gradient is an empty tensor."""
    call = _call(x, (cos, sin), None, Rotation(*options))
    compute: Any = getattr(choose(call, backend), "table_grads", formula.table_grads)
    if call.rotation.eager:  # Only torch's own sums add up in torch's order.
        compute = formula.table_grads
    grads = compute(call, _four_axes(grad, x.dim()), tuple(wanted))
    return [
        found.reshape(table.shape).to(table.dtype).contiguous() if want else table.new_empty(0)
        for found, table, want in zip(grads, (cos, sin), wanted, strict=True)
    ]


def _remember(
    ctx: Any,
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    rows: Tensor | None,
    backend: str,
    rotation: Rotation,
) -> None:
    learned = cos.requires_grad or (sin is not None and sin.requires_grad)
    ctx.save_for_backward(x if learned else None, savable(cos), savable(sin), rows)
    ctx.backend, ctx.rotation = backend, rotation


def savable(table: Tensor | None) -> Tensor | None:
    """Megatron caches its angles, so they may date from a run under inference_mode."""
    return table.clone() if table is not None and table.is_inference() else table


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin, rows = ctx.saved_tensors
    rotation, needs = ctx.rotation, ctx.needs_input_grad
    dx = dcos = dsin = None
    if needs[0]:
        tables = (cos,) if sin is None else (cos, sin)
        dx = _apply(grad, tables, rows, rotation.transposed(), ctx.backend)
    if needs[1] or needs[2]:
        dcos, dsin = _table_grads(grad, x, cos, sin, rotation, ctx.backend, needs[1:3])
    return dx, dcos, dsin, *(None,) * (len(needs) - 3)


def _launch_flat(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    rows: Tensor | None,
    backend: str,
    interleaved: bool,
    mla_order: bool,
    restore_order: bool,
    adjoint: bool,
    eager: bool,
    cos_scale: float,
    sin_scale: float,
) -> Tensor:
    """`_launch` in the types that an operator can have."""
    rotation = Rotation(interleaved, mla_order, restore_order, adjoint, eager, cos_scale, sin_scale)
    return _launch(x, cos, sin, None if rows is None else rows.contiguous(), backend, rotation)


def _remember_flat(ctx: Any, *args: Any) -> None:
    x, cos, sin, rows, backend, *options = args
    _remember(ctx, x, cos, sin, rows, backend, Rotation(*options))


def _fake_table_grads(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *args: Any
) -> list[Tensor]:
    return [
        t.new_empty(t.shape if want else 0) for t, want in zip((cos, sin), args[1], strict=True)
    ]


_launch_recorded = with_autograd("Rotate", _launch, _remember, _gradients)
_rotate_op = autograd_operator(
    "rotate", _launch_flat, lambda x, *_: x.new_empty(x.shape), _remember_flat, _gradients
)
_table_grads_op = kernel_operator("table_grads", _launch_table_grads, _fake_table_grads)
