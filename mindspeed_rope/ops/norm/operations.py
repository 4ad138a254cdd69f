"""The norm family's two operations: the forward pass and the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import plans
from ...runtime.execution import register, run
from ...runtime.operation import Operation, Tensors
from . import reference
from .spec import BACKWARD_INPUTS, INPUTS, BackwardOptions, Options, describe, describe_backward

_X, _BRANCH, _GATE, _WEIGHT, _BIAS, _SCALE, _SHIFT = range(len(INPUTS))


def _eager(options: Any, backend: str, *tensors: Any) -> Tensors:
    """The bits of unfused code, which only torch's own norms give."""
    call = plans.describe(NORM, options, tensors)
    x, branch, gate, weight, bias, scale, shift = tensors

    def norm(x: Tensor) -> Tensor:
        if call.spec.kind == "layer":
            return torch.layer_norm(x, x.shape[-1:], weight, bias, call.eps)
        y = torch.rms_norm(x, x.shape[-1:], weight, call.eps)
        return y if bias is None else y + bias

    has_norm = call.spec.kind != "none"
    return reference.unfused(norm if has_norm else None, x, branch, gate, scale, shift)


def _saves(options: Options, needs: tuple[bool, ...]) -> tuple[int, ...]:
    if options.kind == "none":
        return (_BRANCH, _GATE) if needs[_GATE] or not options.branch_has_x_dtype else (_GATE,)
    keeps_shift = needs[_SHIFT] and options.shift_like not in ("x", "scale")
    return tuple(range(_SHIFT + keeps_shift))


def _backward(
    options: Options, backend: str, saved: Sequence[Any], needs: Sequence[bool], grads: Tensors
) -> list[Tensor | None]:
    """Autograd gives each gradient its input's dtype, and sums it over a broadcast batch."""
    found: list[Tensor | None] = [None] * len(INPUTS)
    wanted, shift = list(needs), saved[_SHIFT]
    if options.kind == "none":
        found[_X], wanted[_X], tensors = grads[0], False, (*saved, grads[0], None)
    else:
        x = saved[_X]
        if x.dtype != grads[0].dtype:  # A saved-tensor hook changed it. Kernels take one dtype.
            x = x.to(grads[0].dtype)
        tensors = (x, *saved[1:], grads[0] if len(grads) == 2 else None, grads[-1])
    shared_rows = shift is not None and shift.ndim == 3 and shift.shape[1] != 1
    if needs[_SHIFT] and (shared_rows or options.shift_like == "x"):
        found[_SHIFT], wanted[_SHIFT] = grads[-1], False
        if shared_rows:  # The samples share it, and their sum is to be rounded once.
            found[_SHIFT] = grads[-1].to(torch.promote_types(grads[-1].dtype, shift.dtype))
    ungated = needs[_BRANCH] and saved[_GATE] is None
    if ungated:
        wanted[_X], wanted[_BRANCH] = options.kind != "none", False
    indices = [index for index, want in enumerate(wanted) if want]
    if indices:
        mask = sum([1 << index for index in indices])
        results = run(NORM_BACKWARD, (options, mask), backend, tensors)
        for index, result in zip(indices, results, strict=True):
            found[index] = result
    if ungated:
        found[_BRANCH] = found[_X]
    return found


NORM = register(
    Operation(
        "norm",
        "norm",
        INPUTS,
        Options,
        describe,
        reference.forward,
        backward=_backward,
        saves=_saves,
        eager=_eager,
    )
)
NORM_BACKWARD = register(
    Operation(
        "norm_backward",
        "norm",
        BACKWARD_INPUTS,
        BackwardOptions,
        describe_backward,
        reference.backward,
    )
)
