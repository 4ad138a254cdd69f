"""Outputs for kernels to fill."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_LEAST_ADVISED = 2 * _HUGE_PAGE if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A new contiguous tensor. A large one on CPU asks for huge pages, as NumPy's arrays do.

    Otherwise its page faults take several times longer than the kernel that fills it.
    """
    out = like.new_empty(tuple(shape), dtype=dtype)
    if out.nbytes >= _LEAST_ADVISED and out.is_cpu:
        skipped = -out.data_ptr() % _HUGE_PAGE
        length = (out.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(out.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return out
