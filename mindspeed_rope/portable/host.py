"""Find out what this host has, and choose the patches that make up for the rest."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import torch

from mindspeed_rope.megatron.releases import describe
from mindspeed_rope.patching import PatchManager
from mindspeed_rope.portable import (
    adaptors,
    ascend,
    attention,
    cpu,
    eager,
    non_cuda,
    optimizer,
    trainer,
)


def switch_on(undo: ExitStack) -> list[str]:
    """Apply the patches that this host needs and name each part. Closing `undo` removes them."""
    if adaptor := adaptors.loaded():
        with _applied(undo) as patches:
            trainer.register(patches, {})
        return [f"left to {adaptor}"]
    device = _device_type()
    if device != "npu":
        return _patch_megatron(undo, device)
    with _applied(undo) as patches:
        ascend.redirect_torch(patches)
    with ascend.hiding_apex():
        return _patch_megatron(undo, device)


def _patch_megatron(undo: ExitStack, device: str) -> list[str]:
    importlib.import_module("megatron.core")
    parts = []
    defaults: dict[str, object] = {}
    with _applied(undo) as patches:
        if device == "cpu":
            cpu.register(patches)
            defaults["distributed_backend"] = "gloo"
            parts.append("CPU and gloo in place of CUDA and NCCL")
        elif device == "npu":
            ascend.register(patches)
            parts.append("Ascend NPU and HCCL in place of CUDA and NCCL")
        # On Ascend, TransformerEngineNPU goes by the same name.
        local = device == "cpu" or not _installed("transformer_engine")
        if local:
            attention.register(patches)
            optimizer.register(patches)
            defaults["transformer_impl"] = "local"
            parts.append("local layers in place of Transformer Engine")
        if local or device == "npu":
            defaults.update(no_persist_layer_norm=True, masked_softmax_fusion=False)
        if device != "cuda" or not _installed("fused_weight_gradient_mlp_cuda"):
            defaults["gradient_accumulation_fusion"] = False
            parts.append("unfused gradient accumulation")
        trainer.register(patches, defaults)
        if device != "cuda":
            non_cuda.register(patches, device)
    if device != "cuda":
        # Apart from the rest, because applying those imports more of Megatron.
        with _applied(undo) as patches:
            eager.register(patches)
    return parts


@contextmanager
def _applied(undo: ExitStack) -> Iterator[PatchManager]:
    """Apply the patches that the block declares, until `undo` is closed."""
    patches = PatchManager(describe)
    yield patches
    patches.apply()
    undo.callback(patches.undo)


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
