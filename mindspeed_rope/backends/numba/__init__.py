"""The `numba` back end: threaded vector kernels for CPU."""

from .rotation import decline, rotate

__all__ = ["decline", "rotate"]
