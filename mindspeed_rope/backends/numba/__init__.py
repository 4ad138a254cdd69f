"""The `numba` back end: threaded vector kernels for CPU."""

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
