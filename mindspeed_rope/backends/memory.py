"""Huge pages for the large outputs of CPU kernels."""

from __future__ import annotations

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20
LEAST_ADVISED = 2 * _HUGE_PAGE if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def advise_huge_pages(tensor: Tensor) -> None:
    """As NumPy does. Otherwise page faults take several times longer than the kernel."""
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
    _madvise(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
