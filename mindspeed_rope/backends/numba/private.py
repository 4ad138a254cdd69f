"""Every name outside torch's and Numba's documented interfaces that this back end uses."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def _find(module: str, *names: str) -> Any:
    try:
        return functools.reduce(getattr, names, importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


run_team: Any = getattr(ctypes.CDLL(_find("torch._C", "__file__")), "GOMP_parallel", None)
"""Runs a function on torch's own OpenMP team. Without it, kernels run on one thread.

A second pool would compete for the cores, and Numba's also changes torch's thread count and aborts
in forked workers.
"""
if run_team:
    run_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    run_team.restype = None

empty_strided: Callable[..., torch.Tensor] = _find(
    "torch._C", "_dynamo", "guards", "_empty_strided_cpu"
) or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
"""`empty_strided(shape, strides, dtype)`. Inductor's allocator skips torch's dispatcher."""


def cache_folder(function: Callable[..., None]) -> Path | None:
    """Where Numba would cache this function, or None if that is unknown or nowhere is writable."""
    try:
        return Path(_find("numba.core.caching", "FunctionCache")(function).cache_path)
    except (AttributeError, RuntimeError, TypeError):
        return None
