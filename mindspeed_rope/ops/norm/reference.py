"""The norm family in plain torch. Both passes can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.operation import Tensors
from .spec import Call


def unfused(
    norm: Callable[[Tensor], Tensor] | None, x: Tensor, *others: Tensor | None
) -> tuple[Tensor, ...]:
    """The expression as models write it, with torch's dtypes and roundings."""
    branch, gate, scale, shift = map(_three_axes, others)
    results = []
    if branch is not None:
        x = (x + (branch if gate is None else gate * branch)).to(x.dtype)
        results.append(x.contiguous())
    if norm is not None:
        y = norm(x) if scale is None else norm(x) * (1 + scale)
        results.append((y if shift is None else y + shift).to(x.dtype).contiguous())
    return tuple(results)


def forward(call: Call, *inputs: Tensor | None) -> Tensors:
    x, branch, gate, weight, bias, scale, shift = _widened(call, inputs)
    residual = _residual(call, x, branch, gate)
    found = {"residual": residual}
    if call.spec.kind != "none":
        y = _normalized(call, _centered(call, residual), weight, bias)[0]
        found["y"] = _affine(y, None if scale is None else 1 + scale, shift)
    return tuple(found[name].to(call.spec.dtype).contiguous() for name in call.results)


def backward(call: Call, *inputs: Tensor | None) -> Tensors:
    x, branch, gate, weight, bias, scale, _, dx, grad_y = _widened(call, inputs)
    terms: dict[str, Any] = {}
    if call.spec.kind != "none":
        x = _centered(call, _residual(call, x, branch, gate))
        x_hat, mean, rstd = _normalized(call, x)
        grad_affine = grad_y if scale is None else grad_y * (1 + scale)
        grad_hat = _affine(grad_affine, weight, None)
        if call.spec.kind == "layer":
            arguments = grad_hat, x, x.shape[-1:], mean, rstd, None, None, (True, False, False)
            dx = _affine(torch.ops.aten.native_layer_norm_backward(*arguments)[0], None, dx)
        else:
            dx = _affine(grad_hat - x_hat * (grad_hat * x_hat).mean(-1, keepdim=True), rstd, dx)
        terms = {
            "dweight": lambda: grad_affine * x_hat,
            "dbias": lambda: grad_affine,
            "dscale": lambda: grad_y * _affine(x_hat, weight, bias),
            "dshift": lambda: grad_y,
        }
    terms |= {"dx": lambda: dx, "dbranch": lambda: dx * gate, "dgate": lambda: dx * branch}
    grads = []
    for name, (shape, dtype) in call.results.items():
        term = terms[name]()
        total = term.sum(1) if len(shape) == 2 else term.sum_to_size(shape)
        grads.append(total.to(dtype, memory_format=torch.contiguous_format, copy=True))
    return tuple(grads)


def _three_axes(tensor: Tensor | None) -> Any:
    return tensor.unsqueeze(1) if tensor is not None and tensor.dim() == 2 else tensor


def _widened(call: Call, inputs: tuple[Tensor | None, ...]) -> list[Any]:
    dtype = torch.promote_types(call.spec.dtype, torch.float32)
    return [None if tensor is None else _three_axes(tensor.to(dtype)) for tensor in inputs]


def _affine(value: Tensor, factor: Tensor | None, offset: Tensor | None) -> Tensor:
    if factor is None:
        return value if offset is None else value + offset
    return value * factor if offset is None else torch.addcmul(offset, value, factor)


def _residual(call: Call, x: Tensor, branch: Tensor | None, gate: Tensor | None) -> Tensor:
    return x if branch is None else _affine(branch, gate, x).to(call.spec.dtype).to(x.dtype)


def _centered(call: Call, x: Tensor) -> Tensor:
    """For LayerNorm, x less its rounded mean. The next mean is small, and so is its error."""
    return x - x.detach().mean(-1, keepdim=True) if call.spec.kind == "layer" else x


def _normalized(call: Call, x: Tensor, weight: Any = None, bias: Any = None) -> tuple[Any, ...]:
    """The normalized rows, their means and their inverse standard deviations."""
    if call.spec.kind == "layer":
        return torch.native_layer_norm(x, x.shape[-1:], weight, bias, call.eps)
    rstd = torch.rsqrt((x * x).mean(-1, keepdim=True) + call.eps)
    return _affine(x * rstd, weight, bias), None, rstd
