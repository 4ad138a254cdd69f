"""Give one module instance another `forward`, beneath any hooks that wrap it, and take it away."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..runtime import settings
from ..runtime.settings import in_force
from ..runtime.torch_private import constant_when_compiled, graph_task, jit_tracing
from .source import Unfusable

_SWITCH = "_mindspeed_rope_fused"
"""An attribute without which a fused `forward` is the class's, whoever may still hold it."""

_forwards: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

MIN_ELEMENTS = {"cpu": 1 << 17, "accelerator": 1 << 21}
"""Below this, torch's own norms, product and sum take less host time than a fused call."""


def is_large(x: Any) -> bool:
    return type(x) is Tensor and x.numel() >= MIN_ELEMENTS["cpu" if x.is_cpu else "accelerator"]


def make_forward(cls: Any, fused: Callable[..., Any], large_only: bool) -> Callable[..., Any]:
    """`fused`, for as long as it is wanted. Compilers and tracers get the class's own code.

    With `large_only`, so does a call without a large tensor, in which nothing would be fused. So
    does one token a sequence on a CPU: the weights then flush the caches between launches, and a
    launch from cold caches costs more than torch's operators, whose shared code stays warm.
    """
    original = cls.forward

    @constant_when_compiled  # Dynamo cannot look into a class that is allowed in its graphs.
    def is_unchanged() -> bool:
        return cls.forward is original

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return (original if is_unchanged() else cls.forward)(self, *args, **kwargs)
        current = type(self).forward
        if large_only:
            for x in (*args, *kwargs.values()) if kwargs else args:
                if type(x) is Tensor and is_large(x):
                    break
            else:
                return current(self, *args, **kwargs)
        else:
            x = args[0] if args else kwargs.get("hidden_states")
            if type(x) is Tensor and x.is_cpu and 1 in x.shape[1:-1] and not is_large(x):
                return current(self, *args, **kwargs)
        if current is not original or _SWITCH not in self.__dict__ or jit_tracing():
            return current(self, *args, **kwargs)
        if (in_force.settings if graph_task() == -1 else settings.current()).rounding == "eager":
            return current(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    # Dynamo limits the recompilations of a code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}_forward")
    functools.update_wrapper(forward, original)
    forward.__name__ = "forward"  # pickle stores a method by name, and so drops the patch.
    _forwards.add(forward)
    return forward


def _is_ours(method: Any) -> bool:
    return type(method) is MethodType and method.__func__ in _forwards


def _is_class_forward(module: Any, method: Any) -> bool:
    return method == MethodType(type(module).forward, module)


def has_own_forward(module: Any) -> bool:
    """Whether `module.forward` is its class's or ours."""
    method = module.__dict__.get("forward")
    return method is None or _is_ours(method) or _is_class_forward(module, method)


def _slots(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the innermost `forward` may be kept: by the module, by accelerate or by diffusers."""
    yield vars(module), "forward"
    yield vars(module), "_old_forward"
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        yield vars(link), "forward"
        yield vars(link), "original_forward"


def install(module: Any, forward: Callable[..., Any]) -> None:
    """It is a bound method, which `deepcopy` binds to the copy."""
    vars(module).setdefault("forward", MethodType(type(module).forward, module))
    slots = [(at, name) for at, name in _slots(module) if _is_class_forward(module, at.get(name))]
    if not slots:
        raise Unfusable("something else has replaced its forward")
    for holder, name in slots:
        holder[name] = MethodType(forward, module)
    vars(module)[_SWITCH] = True
    vars(module).update({name: MethodType(copier, module) for name, copier in _COPIERS.items()})


def remove(module: Any) -> bool:
    """Whether there was anything to remove."""
    if not vars(module).pop(_SWITCH, False):
        return False
    for name in _COPIERS:
        del vars(module)[name]
    for holder, name in _slots(module):
        if _is_ours(holder.get(name)):
            holder[name] = MethodType(type(module).forward, module)
    if _is_class_forward(module, vars(module).get("forward")):
        del vars(module)["forward"]
    return True


def _replicate_for_data_parallel(module: Any) -> Any:
    """`DataParallel` copies a module's attributes, and they would stay bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name in "forward", *_COPIERS:
        method = vars(replica).get(name)
        if type(method) is MethodType and method.__self__ is module:
            vars(replica)[name] = MethodType(method.__func__, replica)
    return replica


def _unpatched_state(module: Any) -> dict[str, Any]:
    """For picklers and `copy.copy`, whose copy would otherwise run the original module."""
    cls: Any = type(module)
    stock = MethodType(cls.forward, module)
    return {
        name: stock if _is_ours(value) else value
        for name, value in cls.__getstate__(module).items()
        if name not in (_SWITCH, *_COPIERS) and not (name == "forward" and _is_ours(value))
    }


def _deep_copy(module: Any, memo: dict[int, Any]) -> Any:
    """With the patch, which `_unpatched_state` would drop."""
    cls: Any = type(module)
    if hasattr(cls, "__deepcopy__"):
        return cls.__deepcopy__(module, memo)
    twin = memo[id(module)] = cls.__new__(cls)
    twin.__setstate__(copy.deepcopy(cls.__getstate__(module), memo))
    return twin


_COPIERS: dict[str, Callable[..., Any]] = {
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
    "__getstate__": _unpatched_state,
    "__deepcopy__": _deep_copy,
}
"""Python and torch look these up on the instance."""
