"""Megatron's ties to NVIDIA devices that remain once `torch.cuda` is redirected."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

from mindspeed_rope.patching import PatchManager

# Megatron only asks whether the architecture is Blackwell (10) or older.
_ARCHITECTURE = 8


def register(patches: PatchManager, device: str) -> None:
    """Declare the patches for a `device` of type "cpu" or "npu"."""
    patches.register(
        "torch:Tensor.type",
        functools.partial(_named_as_cuda, "torch." if device == "cpu" else f"torch.{device}."),
        "the optimizer and gradient clipping accept only torch.cuda.* type names",
    )
    patches.register(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda _: lambda state, device=-1, graph_safe=False: torch.cuda.set_rng_state(state),
        "it reaches into CUDA's own generators",
    )
    patches.register(
        "megatron.training.utils:get_device_arch_version",
        lambda _: lambda: _ARCHITECTURE,
        "it reads the CUDA compute capability",
        optional=True,
    )
    patches.register(
        "megatron.legacy.fused_kernels:load",
        lambda _: lambda args: None,
        "it runs nvcc",
        optional=True,
    )
    _register_eager_helpers(patches)


def _named_as_cuda(prefix: str, type_of: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(type_of)
    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return type_of(self).replace(prefix, "torch.cuda.", 1)
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", prefix, 1)
        return type_of(self, dtype, *args, **kwargs)

    return type_


def _register_eager_helpers(patches: PatchManager) -> None:
    """Take torch.compile off Megatron's own helpers, and leave it on for everyone else.

    Megatron compiles them as it is imported, so its --disable-jit-fuser comes too late. On a CPU
    they cost half a minute and need a C++ compiler.
    """
    reason = "Megatron's compiled helpers are made for CUDA"
    patches.register(
        "megatron.core.jit:jit_fuser", lambda _: lambda function: function, reason, aliases=False
    )
    for target, value in _megatron_definitions():
        function = getattr(value, "__func__", value)
        if _is_compiled(function):
            patches.register(target, _uncompiled, reason)


def _megatron_definitions() -> Iterator[tuple[str, object]]:
    """Each function and method of the loaded Megatron modules, by patch target."""
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("megatron."):
            continue
        for name, value in list(vars(module).items()):
            if isinstance(value, FunctionType | type) and value.__module__ == module_name:
                yield f"{module_name}:{name}", value
                if isinstance(value, type):
                    for method, member in vars(value).items():
                        if isinstance(member, FunctionType | staticmethod):
                            yield f"{module_name}:{name}.{method}", member


def _is_compiled(function: object) -> bool:
    marks = getattr(function, "__dict__", {})
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def _uncompiled(compiled: Any) -> Any:
    if isinstance(compiled, staticmethod):
        return staticmethod(_uncompiled(compiled.__func__))
    return compiled.__wrapped__
