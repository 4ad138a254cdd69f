"""Fused rotary position embedding for Megatron.

Importing this package patches nothing, and loads neither Megatron nor a kernel library.
"""

from .errors import ParametersInvalid
from .megatron import patch_all, unpatch_all
from .ops.dispatch import call_counts
from .ops.norm import layernorm_scale_shift
from .ops.settings import configure
from .ops.standalone import rotary_mul, rotary_mul_backward, rotary_position_embedding

__all__ = [
    "ParametersInvalid",
    "call_counts",
    "configure",
    "layernorm_scale_shift",
    "patch_all",
    "rotary_mul",
    "rotary_mul_backward",
    "rotary_position_embedding",
    "unpatch_all",
]
