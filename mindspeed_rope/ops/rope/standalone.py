"""The rotation with the signatures of MindIE-SD and torch_npu."""

from __future__ import annotations

import torch
from torch import Tensor

from ...errors import ParametersInvalid
from ...runtime import settings
from ...runtime.settings import check_choice
from ..checks import check_broadcast, check_float
from .api import rotate
from .describe import MAX_AXES
from .operations import NO_PARAMETERS, table_grads
from .reference import quarter_turn
from .spec import Options, Rotation

_ROTATIONS = (Rotation(interleaved=False), Rotation(interleaved=True))


def rotary_position_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotated_mode: str = "rotated_half",
    head_first: bool = False,
    fused: bool = True,
) -> Tensor:
    """`x·cos + R(x)·sin`, as a new contiguous tensor of x's dtype.

    x is [B,N,S,D] with `head_first`, and otherwise [B,S,N,D] or [S,B,N,D]; without B, it is
    [N,S,D] or [S,N,D]. cos and sin are [S,D], or have x's rank and broadcast to it. An [S,D] table
    follows the last axis but one with `head_first` and the last but two without, so [S,B,N,D]
    needs [S,1,1,D]. R pairs the two halves ("rotated_half") or adjacent channels
    ("rotated_interleaved"). `fused=False` is the plain torch formula.
    """
    rotation = _rotation("rotated_mode", rotated_mode, ("rotated_half", "rotated_interleaved"))
    for name, value in (("head_first", head_first), ("fused", fused)):
        if not isinstance(value, bool):
            raise ParametersInvalid(f"{name} is {value!r}; it must be True or False")
    check_float("x", x)
    if x.dim() not in (3, 4):
        raise ParametersInvalid(f"x has shape {list(x.shape)}; it must have 3 or 4 axes")
    tables = _along_sequence("cos", cos, x, head_first), _along_sequence("sin", sin, x, head_first)
    _check(x, *tables)
    if fused:
        return rotate(x, tables, rotation)
    wide, cos, sin = (t.to(torch.promote_types(x.dtype, torch.float32)) for t in (x, *tables))
    return (wide * cos + quarter_turn(wide, rotation.interleaved) * sin).to(x.dtype).contiguous()


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half") -> Tensor:
    """`x·cos + R(x)·sin`, as a new contiguous tensor of x's dtype.

    cos and sin have x's even head size, and each broadcasts to x. R pairs the two halves ("half")
    or adjacent channels ("interleave").
    """
    rotation = _rotation("rotary_mode", rotary_mode, ("half", "interleave"))
    _check(x, cos, sin)
    return rotate(x, (cos, sin), rotation)


def rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients (dx, dcos, dsin) of `rotary_mul`, in the shapes and dtypes of its inputs.

    dcos and dsin are summed in fp32. Like any torch function, it can itself be differentiated.
    """
    rotation = _rotation("rotary_mode", rotary_mode, ("half", "interleave"))
    _check(x, cos, sin)
    check_float("grad", grad, x)
    if grad.shape != x.shape:
        raise ParametersInvalid(f"grad has shape {list(grad.shape)}; it must be {list(x.shape)}")
    grad, backend = grad.to(x.dtype), settings.current().backend
    if x.dim() > MAX_AXES:
        wide = torch.promote_types(x.dtype, torch.float32)
        factors = x.to(wide), quarter_turn(x.to(wide), rotation.interleaved)
        dcos, dsin = (
            (grad * factor).sum_to_size(table.shape).to(table.dtype)
            for factor, table in zip(factors, (cos, sin), strict=True)
        )
    else:
        tensors = (x, None, None, cos, sin, None, *NO_PARAMETERS, grad, None, None, None)
        dcos, dsin = table_grads(Options(rotation), backend, tensors, True, True)
    # The transpose is the rotation by the partner's entry of sin, negated.
    pairs = sin.unflatten(-1, (-1, 2) if rotation.interleaved else (2, -1))
    partner = pairs.flip(-1 if rotation.interleaved else -2).flatten(-2)
    return rotate(grad, (cos, -partner), rotation), dcos, dsin


def _rotation(name: str, mode: str, modes: tuple[str, str]) -> Rotation:
    check_choice(name, mode, modes)
    return _ROTATIONS[mode == modes[1]]


def _check(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_float("x", x)
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ParametersInvalid(f"x has shape {list(x.shape)}; its head size must be even")
    for name, table in (("cos", cos), ("sin", sin)):
        check_float(name, table, x)
        if table.dim() and table.shape[-1] != x.shape[-1]:
            raise ParametersInvalid(
                f"{name} has width {table.shape[-1]}; it must be x's head size, {x.shape[-1]}"
            )
        check_broadcast(name, table.shape, x.shape)


def _along_sequence(name: str, table: Tensor, x: Tensor, head_first: bool) -> Tensor:
    check_float(name, table)
    if table.dim() == x.dim():
        return table
    if table.dim() == 4 and table.shape[0] == 1:  # x is that one sample.
        return table[0]
    if table.dim() != 2:
        raise ParametersInvalid(
            f"{name} has shape {list(table.shape)}; it must be [S,D] or have x's {x.dim()} axes"
        )
    axis = x.dim() - (2 if head_first else 3)
    if table.shape[0] != x.shape[axis]:
        raise ParametersInvalid(
            f"{name} has {table.shape[0]} rows, but with head_first={head_first} a 2-D table "
            f"follows axis {axis} of x, {list(x.shape)}; for an SBND x, pass [S,1,1,D] tables"
        )
    return table if head_first else table.unsqueeze(1)
