"""A norm with its modulation, and a gated residual: in a kernel, or as the model has them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops.norm import gated_residual, residual_norm, scale_shift_norm
from ..ops.norm.spec import MAX_HIDDEN
from .instance import is_large
from .norms import widened_to
from .pending import Normalized, Residual, force
from .probing import DTYPES, PLAIN, has_kernels


def _modulates(factor: Any, x: Tensor) -> bool:
    """Whether `factor` broadcasts to x, and in the way that the kernels read it."""
    if type(factor) not in PLAIN or factor.dtype not in DTYPES or factor.device != x.device:
        return False
    *leading, width = factor.shape or (0,)
    if len(leading) == 2:
        return width == x.shape[2] and leading[0] in (1, len(x)) and leading[1] in (1, x.shape[1])
    return width == x.shape[2] and leading in ([], [1])


def modulate(normalized: Any, terms: tuple[Any, ...], like: Any = None) -> Any:
    """`normalized * (1 + scale) + shift`, if `terms` has those two, and then `.type_as(like)`."""
    like = like.x if type(like) is Residual else force(like)
    if type(normalized) is Normalized and normalized.value is None:
        x, dtype = normalized.x, normalized.plan.dtype
        if (
            x.ndim == 3
            and normalized.plan.order is None
            and all(_modulates(term, x) for term in terms)
        ):
            for term in terms:
                dtype = torch.promote_types(dtype, term.dtype)
            dtype = dtype if like is None else like.dtype
            if dtype in DTYPES and (like is None or like.device == x.device):
                return _fused(normalized, dtype, *terms)
    y = force(normalized)
    if terms:
        y = y * (1 + terms[0]) + terms[1]
    return y if like is None else y.type_as(like)


def _fused(normalized: Normalized, dtype: torch.dtype, scale: Any = None, shift: Any = None) -> Any:
    source, (norm, weight, bias) = normalized.source, normalized.norm
    if norm.zero_centered and weight is not None:
        weight = weight.float() + 1
    rest = weight, bias, scale, shift, norm.eps, norm.kind
    if type(source) is Residual and source.value is None and source.x.dtype is dtype:
        source.value, y = residual_norm(source.x, source.branch, source.gate, *rest)
        return y
    x = widened_to(force(source), dtype)
    y = scale_shift_norm(x if x.stride(-1) == 1 else x.contiguous(), *rest)
    return y if y.dtype is dtype else y.to(dtype)


def residual(x: Any, a: Any, b: Any, widened: tuple[bool, ...], like: Any = None) -> Any:
    """`x + a * b`, with `.float()` of the `widened` operands, and then `.type_as(like)`.

    The result is pending if a kernel can compute it.
    """
    if (
        not is_compiling()
        and is_large(x)
        and x.ndim == 3
        and x.is_contiguous()
        and x.dtype in DTYPES
    ):
        branch, gate = (a, b) if getattr(a, "shape", None) == x.shape else (b, a)
        if _modulates(gate, x) and _modulates(branch, x) and branch.shape == x.shape:
            if like is None:
                same = x.dtype is torch.float32 or x.dtype is gate.dtype is branch.dtype
            else:
                same = like.dtype is x.dtype and like.device == x.device
            if same and x.shape[2] <= MAX_HIDDEN and has_kernels(x.device.type, "norm"):
                return Residual(x, branch, gate, gated_residual)
    if widened:
        x, a, b = (t.float() if wide else t for t, wide in zip((x, a, b), widened, strict=True))
    y = x + a * b
    return y if like is None else y.type_as(like)
