"""Frameworks' own copies of Megatron's dispatcher, and a warning for models that never reach us."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.rope import rotate
from ..patching import PatchManager
from ..runtime.execution import call_counts
from ..runtime.settings import current
from . import calls, dispatcher, replacements, yarn
from .config import fusion_wanted

Function = Callable[..., Any]

# Vision-language models rotate with `apply_rotary_pos_emb_absolute` from one of these modules.
_ABSOLUTE_HOMES = (
    "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.rope",
    "megatron.bridge.models.ernie_vl.modeling_ernie45_vl.vision_attention",
    "megatron.bridge.models.exaone.exaone45.modelling_exaone45.rope",
    "mbridge.models.qwen2_5_vl.rope_utils",
    "mbridge.models.qwen3_5.rope_utils",
    "mbridge.models.qwen3_vl.rope_utils",
    "verl.models.mcore.qwen2_5_vl.rope_utils",
)
# The versions of it that rotate token i by row i and do nothing else, by `replacements.digest`.
ROW_PER_TOKEN = {
    "ed17802f98d2332d",  # Megatron-Bridge 0.8.0, Qwen3-VL
    "18a1090beec77f63",  # mbridge 0.15.1 and verl 0.7.0, Qwen2.5-VL
}

_STACKS = (
    "megatron.core.transformer.transformer_block:TransformerBlock",
    "megatron.core.models.hybrid.hybrid_block:HybridStack",
)
_CHECKED = "rope_fusion_checked"


def register(patches: PatchManager) -> None:
    for module in _ABSOLUTE_HOMES:
        target = f"{module}:apply_rotary_pos_emb_absolute"
        patches.register(target, _wrap_absolute, "fuse a framework's copy", beneath=True, lazy=True)
    for stack in _STACKS:
        patches.register(f"{stack}.__call__", _wrap_stack, "warn if nothing is fused", lazy=True)


def _wrap_absolute(theirs: Any) -> Function:
    known = replacements.digest(theirs) in ROW_PER_TOKEN

    def is_rotation(config: Any) -> bool:
        # Eager rounding promises the bits of their code, which may compute in fp32.
        widens = getattr(config, "apply_rotary_pos_emb_in_fp32", False)
        return not (
            (widens and current().rounding == "eager")
            or replacements.is_replaced(theirs.__globals__[calls.BSHD], calls.BSHD)
            or calls.replaced(calls.ROTATE_HALF)
            or (config.apply_rope_fusion and calls.replaced(calls.FUSED))
        )

    @functools.wraps(theirs)
    def apply_rotary_pos_emb_absolute(
        t: Tensor, freqs: Tensor, config: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        wanted = calls.megatron.patched and bool(fusion_wanted(config))
        usual = len(args) < 2 and kwargs.keys() <= {"cu_seqlens"}
        if wanted and known and usual and is_rotation(config):
            scale = float(yarn.config_scale(config))
            rotation = calls.make_rotation(config.rotary_interleaved, False, False, scale, False)
            tokens = t.shape[0]
            return rotate(t, (freqs[:tokens] if freqs.shape[0] > tokens else freqs,), rotation)
        with yarn.scope(config), dispatcher.fusing(wanted):
            return theirs(t, freqs, config, *args, **kwargs)

    return apply_rotary_pos_emb_absolute


def _wrap_stack(stock: Function) -> Function:
    """Watch the first forward pass of each stack of layers that asks for fusion."""

    def __call__(stack: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _CHECKED in vars(stack):
            return stock(stack, *args, **kwargs)
        before = call_counts()
        output = stock(stack, *args, **kwargs)
        setattr(stack, _CHECKED, True)
        if call_counts() == before and (layer := _rotating_layer(stack, kwargs)) is not None:
            replacements.warn_unfused(
                f"a forward pass through {type(layer).__module__}.{type(layer).__name__} made no "
                "fused call. If it rotates with Megatron's _apply_rotary_pos_emb_bshd, "
                "use_fused_rotary_pos_emb fuses it; code of its own runs as it is",
                if_first=True,
            )
        return output

    return __call__


def _rotating_layer(stack: Any, kwargs: dict[str, Any]) -> Any:
    """An attention layer that asks for fusion, and had something to rotate by in this call."""
    from megatron.core.transformer.attention import Attention

    for layer in stack.modules():
        if isinstance(layer, Attention) and fusion_wanted(layer.config):
            has_angles = kwargs.get("rotary_pos_emb") is not None or hasattr(
                layer, "rotary_pos_emb"
            )
            skips = getattr(layer.config, "no_rope_freq", None)
            if has_angles and not (skips and skips[layer.layer_number - 1]):
                return layer
    return None
