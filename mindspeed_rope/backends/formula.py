"""The rotation in plain torch: the `torch` back end, and the steps that others borrow."""

from __future__ import annotations

import torch
from torch import Tensor

from .call import Call, Rotation
from .norm_formula import decline_norm, norm_grads, normalize  # noqa: F401


def decline(call: Call) -> str | None:
    return None


def rotate(call: Call) -> Tensor:
    x, _, _, rotation = call
    dtype = working_dtype(call)
    cos, sin = cos_sin(call, dtype)
    part = enter_order(x[..., : cos.shape[-1]], rotation).to(dtype)
    if rotation.adjoint:
        part = part * cos - turn(part * sin, rotation.interleaved)
    else:
        part = part * cos + turn(part, rotation.interleaved) * sin
    y = with_tail(leave_order(part.to(x.dtype), rotation), x)
    # Autograd sums the gradients of the two slices of x, and so turns -0 into +0.
    return y + 0.0 if rotation.eager and rotation.adjoint else y


def table_grads(call: Call, grad: Tensor, wanted: tuple[bool, bool]) -> list[Tensor | None]:
    """Gradients of (cos, sin) in their shapes, for a call with no scales, rows or adjoint."""
    x, (cos, sin), _, rotation = call
    dtype, rotary_dim = working_dtype(call), cos.shape[-1]
    x = enter_order(x[..., :rotary_dim], rotation).to(dtype)
    grad = enter_order(grad[..., :rotary_dim], rotation._replace(adjoint=True)).to(dtype)
    return [
        (grad * x).sum_to_size(cos.shape) if wanted[0] else None,
        (grad * turn(x, rotation.interleaved)).sum_to_size(sin.shape) if wanted[1] else None,
    ]


def working_dtype(call: Call) -> torch.dtype:
    if call.rotation.eager:
        return call.x.dtype
    return torch.promote_types(call.x.dtype, torch.float32)


def cos_sin(call: Call, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The call's scaled cos and sin in `dtype`, with one row per token for packed input."""
    _, tables, rows, rotation = call
    if rows is not None:
        tables = tuple(table[rows] for table in tables)
    if not rotation.eager:
        least = torch.promote_types(dtype, torch.float32)
        tables = tuple(table.to(torch.promote_types(table.dtype, least)) for table in tables)
    cos, sin = tables if len(tables) == 2 else (tables[0].cos(), tables[0].sin())
    return _scaled(cos, rotation.cos_scale).to(dtype), _scaled(sin, rotation.sin_scale).to(dtype)


def _scaled(table: Tensor, scale: float) -> Tensor:
    return table if scale == 1.0 else table * scale


def turn(x: Tensor, interleaved: bool) -> Tensor:
    """R(x): each pair (a, b) becomes (-b, a)."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def enter_order(part: Tensor, rotation: Rotation) -> Tensor:
    """Bring the rotary slice of the input into the tables' channel order."""
    if rotation.restore_order if rotation.adjoint else rotation.mla_order:
        return torch.cat((part[..., ::2], part[..., 1::2]), -1)
    return part


def leave_order(part: Tensor, rotation: Rotation) -> Tensor:
    """Bring the rotated slice from the tables' channel order into the output's."""
    if rotation.mla_order if rotation.adjoint else rotation.restore_order:
        return torch.stack(part.chunk(2, -1), -1).flatten(-2)
    return part


def with_tail(part: Tensor, x: Tensor) -> Tensor:
    """The rotated slice followed by x's other channels, contiguous."""
    if part.shape[-1] < x.shape[-1]:
        part = torch.cat((part, x[..., part.shape[-1] :]), -1)
    return part.contiguous()
