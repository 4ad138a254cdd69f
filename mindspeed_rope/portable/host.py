"""Find out what this host has, and choose the patches that make up for the rest."""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from importlib.util import find_spec

import torch

from mindspeed_rope.megatron.releases import describe
from mindspeed_rope.patching import PatchManager
from mindspeed_rope.portable import attention, cpu, eager, non_cuda, optimizer, trainer


def switch_on(undo: ExitStack) -> list[str]:
    """Apply the patches that this host needs and name each part. Closing `undo` removes them."""
    device = _device_type()
    parts = []
    if device == "npu":
        # It acts on import, and comes before Megatron, which binds parts of torch.cuda by name.
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
        parts.append("Ascend NPU and HCCL in place of CUDA and NCCL")
    importlib.import_module("megatron.core")
    patches = PatchManager(describe)
    defaults: dict[str, object] = {}

    if device == "cpu":
        cpu.register(patches)
        defaults["distributed_backend"] = "gloo"
        parts.append("CPU and gloo in place of CUDA and NCCL")
    if device != "cuda" or not _installed("transformer_engine"):
        attention.register(patches)
        optimizer.register(patches)
        defaults.update(
            transformer_impl="local", no_persist_layer_norm=True, masked_softmax_fusion=False
        )
        parts.append("local layers in place of Transformer Engine")
    if device != "cuda" or not _installed("fused_weight_gradient_mlp_cuda"):
        defaults["gradient_accumulation_fusion"] = False
        parts.append("unfused gradient accumulation")
    trainer.register(patches, defaults)
    if device != "cuda":
        non_cuda.register(patches, device)
    patches.apply()
    undo.callback(patches.undo)

    if device != "cuda":
        # Apart from the rest, because applying those imports more of Megatron.
        helpers = PatchManager(describe)
        eager.register(helpers)
        helpers.apply()
        undo.callback(helpers.undo)
    return parts


def _device_type() -> str:
    # The NPU comes first: once transfer_to_npu is imported, torch.cuda answers for it.
    if _installed("torch_npu") and _npu_available():
        return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def _npu_available() -> bool:
    try:
        return importlib.import_module("torch_npu").npu.is_available()
    except (ImportError, RuntimeError):  # No CANN, or torch has found another accelerator.
        return False


def _installed(module: str) -> bool:
    return find_spec(module) is not None
