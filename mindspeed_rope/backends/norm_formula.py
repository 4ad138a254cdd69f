"""AdaLayerNorm in plain torch. Both passes can be differentiated again."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .norm_call import Norm


def decline_norm(norm: Norm) -> str | None:
    return None


def normalize(norm: Norm) -> Tensor:
    centered = _centered(norm.x)
    weight, bias, scale, shift = (_like(tensor, centered) for tensor in norm[1:5])
    normalized = torch.layer_norm(centered, centered.shape[-1:], weight, bias, norm.eps)
    return torch.addcmul(shift, normalized, 1 + scale).to(norm.x.dtype).contiguous()


def norm_grads(norm: Norm, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    centered = _centered(norm.x)
    grad, weight, bias, scale = (_like(tensor, centered) for tensor in (grad, *norm[1:4]))
    shape, scaled = centered.shape[-1:], grad * (1 + scale)
    normalized, *statistics = torch.native_layer_norm(centered, shape, weight, bias, norm.eps)
    dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
        scaled, centered, shape, *statistics, weight, None, (True, wanted[1], False)
    )
    terms = dx, dweight, scaled, grad * normalized if wanted[3] else None, grad
    return [
        term.sum_to_size(tensor.shape).to(tensor.dtype).contiguous()
        if want and term is not None and tensor is not None
        else None
        for term, tensor, want in zip(terms, norm[:5], wanted, strict=True)
    ]


def _centered(x: Tensor) -> Tensor:
    """x less its rounded mean, in at least fp32. The next mean is small, and so is its error."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x - x.detach().mean(-1, keepdim=True)


def _like(tensor: Tensor | None, other: Tensor) -> Tensor:
    return None if tensor is None else tensor.to(other.dtype)  # type: ignore[return-value]
