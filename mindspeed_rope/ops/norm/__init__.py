"""The norm family: a gated residual, a LayerNorm or RMSNorm and its modulation, in any mix."""

from .api import (
    gated_residual,
    gated_residual_norm,
    layernorm_scale_shift,
    residual_norm,
    scale_shift_norm,
)

__all__ = [
    "gated_residual",
    "gated_residual_norm",
    "layernorm_scale_shift",
    "residual_norm",
    "scale_shift_norm",
]
