"""Megatron's ties to NVIDIA devices that remain once `torch.cuda` is redirected."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mindspeed_rope.patching import PatchManager

# Megatron only asks whether the architecture is Blackwell (10) or older.
ARCHITECTURE = 8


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
        lambda _: lambda: ARCHITECTURE,
        "it reads the CUDA compute capability",
        optional=True,
    )
    patches.register(
        "megatron.legacy.fused_kernels:load",
        lambda _: lambda args: None,
        "it runs nvcc",
        optional=True,
    )


def _named_as_cuda(prefix: str, type_of: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(type_of)
    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return type_of(self).replace(prefix, "torch.cuda.", 1)
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", prefix, 1)
        return type_of(self, dtype, *args, **kwargs)

    return type_
