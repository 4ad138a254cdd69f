"""The `triton` back end: kernels for CUDA and ROCm, and for CPU under Triton's interpreter."""

from .norm import decline_norm, norm_grads, normalize
from .rotation import assemble, decline, decline_assembly, rotate, table_grads

__all__ = [
    "assemble",
    "decline",
    "decline_assembly",
    "decline_norm",
    "norm_grads",
    "normalize",
    "rotate",
    "table_grads",
]
