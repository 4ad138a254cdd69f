"""Let a config ask for RoPE fusion without Transformer Engine, and for every attention variant."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..patching import PatchManager
from . import mla, mla_kernels, qkv, yarn
from .options import state

# A plain attribute, so that a pickled config needs nothing of ours.
ASKED = "rope_fusion_requested"


def register(patches: PatchManager) -> None:
    patches.register(
        "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
        _wrap_post_init,
        "accept apply_rope_fusion without Transformer Engine; fill in YaRN",
    )


def fusion_wanted(config: Any) -> bool:
    return (
        config.apply_rope_fusion
        or state.options.use_fused_rotary_pos_emb
        or getattr(config, ASKED, False)
    )


def _wrap_post_init(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __post_init__(config: Any, *args: Any, **kwargs: Any) -> None:
        yarn.fill_config(config)
        asked, config.apply_rope_fusion = config.apply_rope_fusion, False
        try:
            stock(config, *args, **kwargs)
        finally:
            config.apply_rope_fusion = asked
        if getattr(config, "fused_single_qkv_rope", False):
            qkv.check_config(config)
        if state.options.use_fused_mla_rope and config.multi_latent_attention:
            mla.check_config(config)
            config.apply_rope_fusion = True
        elif asked and _flag_leads_elsewhere(config):
            config.apply_rope_fusion = False
            setattr(config, ASKED, True)

    return __post_init__


def _flag_leads_elsewhere(config: Any) -> bool:
    """Whether the flag would be refused, or select CUDA-only kernels that bypass the dispatcher."""
    variant = getattr(config, "experimental_attention_variant", None)
    if variant == "dsa":
        return True
    if variant == "dsv4_hybrid":
        # We have no kernels for its layers, which refuse inference with or without the flag.
        return not mla_kernels.preferred_on(mla_kernels.cuda_if_present())
    # These switches name Megatron's own MLA kernels, and do nothing without the flag.
    switches = "use_fused_mla_q_uproj", "use_fused_mla_kv_rope_quant"
    return config.multi_latent_attention and not any(getattr(config, s, False) for s in switches)
