"""The norm family's entry points. Each is one launch forward.

x and branch are [B,S,H]. gate, scale and shift are each [H], [B,H] or [B,S,H], where B and S may be
1. weight and bias are [H]. All have any strides and any float dtype. Results are new contiguous
tensors of x's dtype.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...errors import ParametersInvalid
from ...runtime import settings
from ...runtime.execution import run
from ..checks import check_eps
from . import reference
from .modules import known_norm
from .operations import NORM
from .spec import KINDS, check_inputs

_MODULES = (torch.nn.LayerNorm, torch.nn.RMSNorm)


def layernorm_scale_shift(
    layernorm: torch.nn.Module,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    fused: bool = True,
) -> Tensor:
    """`layernorm(x) * (1 + scale) + shift`, for a `torch.nn.LayerNorm` or `torch.nn.RMSNorm`.

    x is [B,S,H]; scale and shift are [B,H], [B,1,H] or [B,S,H]. The module itself is called with
    `fused=False`, under `rounding="eager"`, and if it has hooks or does more than normalize.
    """
    return _with_module("layernorm", layernorm, x, None, None, scale, shift, fused)[0]


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    """`x + gate * branch`, in x's dtype. x and branch are [B,S,H]; gate is shaped like a scale."""
    _check_branch(branch)
    options = "none", 0.0, "", branch.dtype is getattr(x, "dtype", None)
    return run(NORM, options, None, (x, branch, gate, None, None, None, None))[0]


def gated_residual_norm(
    norm: torch.nn.Module,
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    fused: bool = True,
) -> tuple[Tensor, ...]:
    """`gated_residual(x, branch, gate)`, and `layernorm_scale_shift` of that."""
    _check_branch(branch)
    return _with_module("norm", norm, x, branch, gate, scale, shift, fused)


def scale_shift_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
    kind: str = "layer",
) -> Tensor:
    """`layernorm_scale_shift` for the norm of this `kind`, "layer" or "rms", and these parameters.

    Without scale and shift it is a plain norm, and x may have any number of axes.
    """
    if scale is None and shift is None and getattr(x, "ndim", 0) not in (0, 3):
        rows = x.reshape(1, x.shape[:-1].numel(), x.shape[-1])
        return scale_shift_norm(rows, weight, bias, None, None, eps, kind).view(x.shape)
    return _apply(kind, eps, x, None, None, weight, bias, scale, shift)[0]


def residual_norm(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
    kind: str = "layer",
) -> tuple[Tensor, ...]:
    """`gated_residual_norm` for the norm of this `kind` and these parameters."""
    _check_branch(branch)
    return _apply(kind, eps, x, branch, gate, weight, bias, scale, shift)


def _check_branch(branch: object) -> None:
    if not isinstance(branch, Tensor):
        raise ParametersInvalid(f"branch is a {type(branch).__name__}; it must be a tensor")


def _apply(kind: str, eps: Any, *tensors: Any) -> tuple[Tensor, ...]:
    if kind not in KINDS:
        raise ParametersInvalid(f"kind is {kind!r}; it must be one of {', '.join(KINDS)}")
    if type(eps) is not float:  # A float is checked once for each layout.
        check_eps(eps)
    x, _, _, _, _, scale, shift = tensors
    like = ""
    if isinstance(shift, Tensor):
        shape = shift.shape
        if len(shape) == 3 and shape[1] != 1:
            like = "x" if shape == getattr(x, "shape", None) else ""
        elif shape == getattr(scale, "shape", None) and shift.dtype is scale.dtype:
            like = "scale"
    return run(NORM, (kind, eps, like, False), None, tensors)


def _with_module(
    name: str, module: Any, x: Any, branch: Any, gate: Any, scale: Any, shift: Any, fused: bool
) -> tuple[Tensor, ...]:
    if not isinstance(module, _MODULES):
        raise ParametersInvalid(
            f"{name} is a {type(module).__name__}; it must be a torch.nn.LayerNorm or RMSNorm"
        )
    if fused is not True and fused is not False:
        raise ParametersInvalid(f"fused is {fused!r}; it must be True or False")
    if not isinstance(x, Tensor) or x.ndim != 3:
        check_inputs({"x": x})
    if tuple(module.normalized_shape) != (x.shape[2],):
        raise ParametersInvalid(
            f"{name} has normalized_shape {list(module.normalized_shape)}; it must be "
            f"[{x.shape[2]}], the last axis of x"
        )
    known = known_norm(module, x.dtype)
    if known and fused and settings.current().rounding == "once":
        kind, eps, weight, bias = known
        return _apply(kind, eps, x, branch, gate, weight, bias, scale, shift)

    given = {"branch": branch, "gate": gate, "scale": scale, "shift": shift}
    if known:  # Otherwise a hook may yet fetch the parameters.
        given.update(weight=known.weight, bias=known.bias)
        check_eps(known.eps)
    check_inputs({"x": x, **{key: value for key, value in given.items() if value is not None}})
    return reference.unfused(module, x, branch, gate, scale, shift)
