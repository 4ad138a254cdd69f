"""AdaLayerNorm: `layernorm(x) * (1 + scale) + shift` as one operation.

Backward takes the statistics again, from rows that it has to read anyway, so only inputs are saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, List  # noqa: UP035

import torch
from torch import Tensor

from ..backends import norm_formula
from ..backends.norm_call import Norm
from ..errors import ParametersInvalid
from .checks import check_float
from .dispatch import choose, differentiated, traced
from .operators import autograd_operator, kernel_operator, with_autograd
from .settings import current

# Subclasses in diffusers and Wan whose `forward` only widens to fp32, as the kernels do.
_WIDENING = ("FP32LayerNorm", "WanLayerNorm")


def layernorm_scale_shift(
    layernorm: torch.nn.LayerNorm, x: Tensor, scale: Tensor, shift: Tensor, fused: bool = True
) -> Tensor:
    """`layernorm(x) * (1 + scale) + shift`, as a new contiguous tensor of x's dtype.

    x is [B,S,H]. scale and shift are each [B,H], [B,1,H] or [B,S,H]. All have any strides and any
    float dtype. The module itself is called, unfused, with `fused=False`, under
    `rounding="eager"`, and if it has hooks or an unknown `forward` of its own.
    """
    if not isinstance(layernorm, torch.nn.LayerNorm):
        raise ParametersInvalid(
            f"layernorm is a {type(layernorm).__name__}; it must be a torch.nn.LayerNorm"
        )
    if not isinstance(fused, bool):
        raise ParametersInvalid(f"fused is {fused!r}; it must be True or False")
    _check_input(x)
    if tuple(layernorm.normalized_shape) != (x.shape[2],):
        raise ParametersInvalid(
            f"layernorm has normalized_shape {list(layernorm.normalized_shape)}; it must be "
            f"[{x.shape[2]}], the last axis of x"
        )
    if not _is_plain(layernorm):  # A hook may yet fetch the parameters, so they go unchecked.
        scale, shift = _per_token("scale", scale, x), _per_token("shift", shift, x)
        return _modulate(layernorm(x), scale, shift, x.dtype)
    weight, bias = layernorm.weight, layernorm.bias
    scale, shift = _checked(x, weight, bias, scale, shift, layernorm.eps)
    if not fused or current.rounding == "eager":
        return _modulate(layernorm(x), scale, shift, x.dtype)
    return _apply(x, weight, bias, scale, shift, layernorm.eps)


def scale_shift_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    """`layernorm_scale_shift` for a layer norm with this weight and bias, each [H] or None."""
    _check_input(x)
    scale, shift = _checked(x, weight, bias, scale, shift, eps)
    if current.rounding == "eager":
        return _modulate(torch.layer_norm(x, x.shape[2:], weight, bias, eps), scale, shift, x.dtype)
    return _apply(x, weight, bias, scale, shift, eps)


def _is_plain(layernorm: torch.nn.LayerNorm) -> bool:
    """Whether eps, weight and bias say all that a call of the module does."""
    if layernorm._forward_hooks or layernorm._forward_pre_hooks or "forward" in layernorm.__dict__:
        return False
    if layernorm._backward_hooks or layernorm._backward_pre_hooks:
        return False
    kind = type(layernorm)
    return kind.forward is torch.nn.LayerNorm.forward or kind.__name__ in _WIDENING


def _modulate(normalized: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    return (normalized * (1 + scale) + shift).to(dtype).contiguous()


def _check_input(x: Tensor) -> None:
    check_float("x", x)
    if x.dim() != 3:
        raise ParametersInvalid(f"x has shape {list(x.shape)}; it must have 3 axes, [B,S,H]")


def _checked(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Check all but x, and return scale and shift with three axes."""
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_float(name, parameter, x)
            if parameter.shape != (x.shape[2],):
                raise ParametersInvalid(
                    f"{name} has shape {list(parameter.shape)}; it must be [{x.shape[2]}]"
                )
    if not isinstance(eps, (float, int, torch.SymFloat)) or not eps >= 0:
        raise ParametersInvalid(f"eps is {eps!r}; it must be a number, 0 or more")
    return _per_token("scale", scale, x), _per_token("shift", shift, x)


def _per_token(name: str, modulation: Tensor, x: Tensor) -> Tensor:
    check_float(name, modulation, x)
    (batch, tokens, hidden), shape = x.shape, modulation.shape
    if len(shape) == 2 and shape == (batch, hidden):
        return modulation.unsqueeze(1)
    if len(shape) == 3 and (shape == (batch, 1, hidden) or shape == (batch, tokens, hidden)):
        return modulation
    raise ParametersInvalid(
        f"{name} has shape {list(shape)}; it must be [B,H], [B,1,H] or [B,S,H] for x's "
        f"{list(x.shape)}"
    )


def _apply(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    # apex has only RoPE, and choosing it must not stop the rest of a model.
    backend = "auto" if current.backend == "apex" else current.backend
    tensors = _present(x, weight, bias, scale, shift)
    trains = differentiated(*tensors)
    run = _normalize_op if traced(*tensors) else _launch_recorded if trains else _launch
    return run(x, weight, bias, scale, shift, eps, trains, backend)


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _launch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    trains: bool,
    backend: str,
) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    norm = Norm(x, weight, bias, scale, shift, eps, trains)
    return choose(norm, backend, "decline_norm").normalize(norm)


def _launch_grads(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    backend: str,
    wanted: Sequence[bool],
) -> List[Tensor]:  # noqa: UP006  # Torch 2.6 infers no schema from `list`.
    """The wanted gradients alone, since an operator cannot return None."""
    norm = Norm(x, weight, bias, scale, shift, eps, True)
    if not x.numel():
        return [found.zero_() for found in _present(*norm.empty_grads(wanted))]
    return _present(*choose(norm, backend, "decline_norm").norm_grads(norm, grad, wanted))


def _remember(ctx: Any, *inputs: Any) -> None:
    x, weight, bias, scale, shift, ctx.eps, _, ctx.backend = inputs
    # Torch's own formula keeps no shift either, which may be as large as x.
    ctx.save_for_backward(x, weight, bias, scale)
    ctx.shift_dtype, ctx.shift_is_shared = shift.dtype, bool(shift.shape[1] != x.shape[1])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, scale = ctx.saved_tensors
    needs = ctx.needs_input_grad
    wanted = [*needs[:4], needs[4] and ctx.shift_is_shared]
    shift = x.new_empty((x.shape[0], 1, x.shape[2]), dtype=ctx.shift_dtype)
    tensors = _present(grad, x, weight, bias, scale)
    grads: list[Tensor | None] = [None] * len(needs)
    if differentiated(*tensors):
        norm = Norm(x, weight, bias, scale, shift, ctx.eps, True)
        grads[:5] = norm_formula.norm_grads(norm, grad, wanted)
    elif any(wanted):
        run = _grads_op if traced(*tensors) else _launch_grads
        found = iter(run(grad, x, weight, bias, scale, shift, ctx.eps, ctx.backend, wanted))
        grads[:5] = [next(found) if want else None for want in wanted]
    if needs[4] and not wanted[4]:
        grads[4] = grad.to(ctx.shift_dtype)
    return tuple(grads)


def _fake_grads(grad: Tensor, *args: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, want in zip(args[:5], args[-1], strict=True) if want]


_launch_recorded = with_autograd("ScaleShiftNorm", _launch, _remember, _gradients)
_normalize_op = autograd_operator(
    "scale_shift_norm", _launch, lambda x, *_: x.new_empty(x.shape), _remember, _gradients
)
_grads_op = kernel_operator("scale_shift_norm_grads", _launch_grads, _fake_grads)
