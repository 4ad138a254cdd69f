"""What Megatron still needs on Ascend after torch_npu has redirected `torch.cuda`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_rope.patching import PatchManager
from mindspeed_rope.portable.non_cuda import ARCHITECTURE

_ASCEND_950 = 260  # In get_soc_version()'s numbering.
_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "PRODUCT": torch.prod,
    "MIN": torch.amin,
    "MAX": torch.amax,
}

# Switches of Triton kernels that Megatron launches on any tensor whose `is_cuda` is true.
_TRITON_SWITCHES = (
    "fusions.fused_bias_swiglu:HAVE_TRITON",
    "fusions.fused_embedding_wgrad:HAVE_TRITON",
    "fusions.fused_moe_residual_add:HAVE_TRITON",
    "fusions.fused_row_copy:HAVE_TRITON",
    "transformer.moe.batch_invariant:HAVE_TRITON",
    "transformer.streamwise_residual_ops:HAVE_STREAMWISE_TRITON",
)


def redirect_torch(patches: PatchManager) -> None:
    """Import torch_npu's redirection, and declare the patches that must precede Megatron."""
    with warnings.catch_warnings():  # It puts a filter that shows every warning before all others.
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    patches.register(
        "torch.cuda:get_device_capability",
        lambda ask: lambda device=None: ask(device) or (ARCHITECTURE, 0),
        "torch_npu answers None, which Megatron subscripts as it is imported",
        aliases=False,
    )
    patches.register(
        "torch.distributed:all_reduce", _reducing_float64, "HCCL cannot reduce float64"
    )
    for name in "range_push", "range_pop":
        patches.register(
            f"torch.cuda.nvtx:{name}",
            lambda _: lambda *args: 0,
            "it is not redirected, and raises without CUDA",
            aliases=False,
        )


def register(patches: PatchManager) -> None:
    """Declare the patches to Megatron."""
    for switch in _TRITON_SWITCHES:
        patches.register(
            f"megatron.core.{switch}",
            lambda _: False,
            "an NPU's tensors claim to be CUDA's, and these kernels are NVIDIA's",
            optional=True,
        )
    patches.register(
        "megatron.training.dist_signal_handler:get_device",
        _knowing_hccl,
        "it knows only nccl and gloo",
        optional=True,
    )
    patches.register(
        "megatron.core.dist_checkpointing.strategies.filesystem_async:"
        "FileSystemWriterAsync.preload_tensors",
        _copying_at_once,
        "MindSpeed, too, keeps the forked checkpoint writers away from pinned memory",
        optional=True,
    )


@contextlib.contextmanager
def hiding_apex() -> Iterator[None]:
    """Let Megatron find no apex. Ascend's build imports, but its Adam and LayerNorm need CUDA."""
    loaded = [name for name in sys.modules if name.partition(".")[0] == "apex"]
    hidden = {name: sys.modules.pop(name) for name in loaded}
    sys.modules["apex"] = None  # type: ignore[assignment]
    try:
        # These look for it, and the patches alone would not import them in every release.
        importlib.import_module("megatron.core.optimizer")
        importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
        yield
    finally:
        del sys.modules["apex"]
        sys.modules.update(hidden)


def _reducing_float64(all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(all_reduce)
    def reduce(
        tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        if tensor.dtype != torch.float64 or not _lacks_float64(group):
            return all_reduce(tensor, op, group, async_op)
        name = next((name for name in _REDUCTIONS if op == getattr(dist.ReduceOp, name)), None)
        if name is None:
            return all_reduce(tensor, op, group, async_op)
        # HCCL gathers any dtype. Reducing in float32 instead would round Megatron's start time,
        # from which --exit-duration-in-mins counts, to 128 seconds.
        shares = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        work = dist.all_gather(shares, tensor, group, async_op=True)
        work.wait()
        tensor.copy_(_REDUCTIONS[name](torch.stack([share.cpu() for share in shares]), 0))
        return work if async_op else None

    return reduce


def _lacks_float64(group: Any) -> bool:
    if group is dist.GroupMember.NON_GROUP_MEMBER or "hccl" not in dist.get_backend(group):
        return False
    return importlib.import_module("torch_npu").npu.utils.get_soc_version() < _ASCEND_950


def _knowing_hccl(get_device: Callable[..., torch.device]) -> Callable[..., torch.device]:
    @functools.wraps(get_device)
    def device(local_rank: int | None = None) -> torch.device:
        if dist.get_backend() != "hccl":
            return get_device(local_rank)
        # torch_npu redirects it where it is used.
        return torch.device("cuda" if local_rank is None else f"cuda:{local_rank}")

    return device


def _copying_at_once(preload: Any) -> Any:
    return staticmethod(lambda write_buckets, non_blocking=True: preload(write_buckets, False))
