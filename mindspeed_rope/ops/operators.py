"""Give a kernel launch its autograd and its registered operators, at little cost a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .dispatch import differentiated

Function = Callable[..., Any]

_library = torch.library.Library("mindspeed_rope", "FRAGMENT")


def with_autograd(name: str, run: Function, remember: Function, gradients: Function) -> Function:
    """`run`, with `remember(ctx, *args)` before it and `gradients(ctx, grad)` as its backward."""

    def forward(ctx: Any, *args: Any) -> Any:
        remember(ctx, *args)
        return run(*args)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` spends microseconds on torch.func, which here it can only refuse.
    direct = super(torch.autograd.Function, function).apply
    transforming = torch._C._are_functorch_transforms_active
    return lambda *args: (function.apply if transforming() else direct)(*args)


def kernel_operator(name: str, launch: Function, fake: Function) -> Function:
    """`launch` as an operator with no autograd, and with the schema of its annotations."""
    operator = _define(name, launch, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def autograd_operator(
    name: str, launch: Function, fake: Function, remember: Function, gradients: Function
) -> Function:
    """`launch` as a differentiable operator.

    It decomposes into a kernel operator, so a compiled graph does not pay for autograd's Python.
    """
    kernel = kernel_operator(f"{name}_kernel", launch, fake)
    recorded = with_autograd(name, kernel, remember, gradients)

    def operator(*args: Any) -> Any:
        tensors = (value for value in args if isinstance(value, Tensor))
        return (recorded if differentiated(*tensors) else kernel)(*args)

    return _define(name, launch, operator, "CompositeImplicitAutograd")


def _define(name: str, annotated: Function, body: Function, key: str) -> Any:
    schema = torch.library.infer_schema(annotated, mutates_args=())
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, key)
    return getattr(torch.ops.mindspeed_rope, name).default
