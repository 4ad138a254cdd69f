"""Every private name of torch that the operations use, with a stand-by for when it is missing.

Most are asked on every call, so they are bound to torch's C functions with no Python in between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
"""How many dispatch modes are active. Assuming one sends calls through the public operators."""

transforms_active: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)
"""Whether torch.func is at work. Its tensors also give themselves away by having no storage."""

jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)

dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)
"""-1 outside forward-mode differentiation. Otherwise the caller looks for tangents."""

below_autograd: Any = getattr(torch._C, "_AutoDispatchBelowAutograd", None)
"""A context in which an operator skips its autograd kernel, or None."""

assert_later: Callable[[Tensor, str], None] = getattr(torch, "_assert_async", lambda *_: None)
"""An assertion that a compiled graph keeps, and that does not wait for a device."""

graph_task: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)
"""The running backward pass, or -1."""

next_node_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)
"""Autograd numbers the nodes that a thread creates; this is the next one's number."""


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    try:
        return torch._C._current_autograd_node()._sequence_nr()
    except AttributeError:
        return None


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python part, which serves torch.func alone."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass, such as DTensor, computes its own way. Tracers' tensors do not count."""
    kind = type(tensor)
    if kind.__module__.startswith("torch._subclasses"):
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def size_hint(size: Any) -> int:
    """A size, or the example's value for a symbolic one, with no guard on it."""
    return size if isinstance(size, int) else getattr(size.node, "hint", None) or 2


def version(tensor: Tensor) -> int | None:
    """A number that every in-place change raises, or None if the tensor keeps none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


_modules = torch.nn.modules.module


def calls_forward_only(
    module: Any, but_forward_hooks: bool = False, but_forward: bool = False
) -> bool:
    """Whether `module(...)` runs its class's `forward` and nothing else. If unsure, it does not."""
    try:
        return not (
            (not but_forward_hooks and (module._forward_hooks or module._forward_pre_hooks))
            or module._backward_hooks
            or module._backward_pre_hooks
            or _modules._global_forward_hooks
            or _modules._global_forward_pre_hooks
            or _modules._global_backward_hooks
            or _modules._global_backward_pre_hooks
            or ("forward" in module.__dict__ and not but_forward)
            or type(module).__call__ is not torch.nn.Module.__call__
        )
    except AttributeError:
        return False


def forward_hooks(module: Any) -> tuple[Any, Any]:
    """The module's own hooks that run before its `forward`, and those that run after it."""
    return module._forward_pre_hooks.values(), module._forward_hooks.values()


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function
