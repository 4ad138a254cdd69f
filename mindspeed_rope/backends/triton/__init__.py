"""The `triton` back end: kernels for CUDA and ROCm, and for CPU under Triton's interpreter."""

from .rotation import assemble, decline, decline_assembly, rotate, table_grads

__all__ = ["assemble", "decline", "decline_assembly", "rotate", "table_grads"]
