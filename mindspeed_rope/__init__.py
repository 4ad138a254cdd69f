"""Fused rotary position embedding for Megatron.

Importing this package patches nothing, and loads neither Megatron nor a kernel library.
"""

from .errors import ParametersInvalid, importing_torch

with importing_torch():
    from .megatron import patch_all, unpatch_all
    from .models import patch_model, unpatch_model
    from .ops.norm import gated_residual, gated_residual_norm, layernorm_scale_shift
    from .ops.rope.standalone import (
        qk_norm_rope,
        rotary_mul,
        rotary_mul_backward,
        rotary_position_embedding,
    )
    from .runtime.execution import call_counts
    from .runtime.settings import configure

__all__ = [
    "ParametersInvalid",
    "call_counts",
    "configure",
    "gated_residual",
    "gated_residual_norm",
    "layernorm_scale_shift",
    "patch_all",
    "patch_model",
    "qk_norm_rope",
    "rotary_mul",
    "rotary_mul_backward",
    "rotary_position_embedding",
    "unpatch_all",
    "unpatch_model",
]
