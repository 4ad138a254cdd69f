"""Compile CPU kernels and run them on torch's threads.

A kernel is a C function of one address, that of a `Job`. Each thread runs it once and claims
shares of the work until none is left.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding

from .addresses import count_up

FORMATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

# Waking a thread takes about as long as rotating this many bytes.
_BYTES_PER_THREAD = 64 << 10

# Torch's own OpenMP team: a second pool would fight it for the cores, and Numba's also changes
# torch's thread count and aborts in forked workers. A torch without OpenMP leaves one thread.
_run_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _run_team:
    _run_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _run_team.restype = None

helper = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy"
)
"""Decorator for a function that only kernels call."""

JOB_HEADER = [(name, ctypes.c_int64) for name in ("claimed", "shares", "units")]
"""The first fields of every job. Its `units` of work are split into `shares`."""


@helper
def claim(address: int, job: Any) -> tuple[int, int]:
    """The next range of units for this thread, which is empty when all are taken."""
    share = min(count_up(address), job.shares)
    return job.units * share // job.shares, min(job.units * (share + 1) // job.shares, job.units)


def compile_kernel(body: Callable[[Any], None], variant: object) -> Any:
    """Compile `body`, or load it from Numba's disk cache. `variant` tells its closures apart."""
    # Numba numbers the entries of one function without a lock, so ranks that start together could
    # swap each other's variants. It also overlooks edits to other files. A name each solves both.
    digest = hashlib.sha256(f"{variant!r}{_environment()}".encode()).hexdigest()[:20]
    body.__qualname__ = body.__name__ = f"{body.__name__}_{digest}"
    build = functools.partial(numba.cfunc, "void(voidptr)", error_model="numpy")
    try:
        return build(cache=True)(body)
    except (RuntimeError, OSError):  # Neither the install nor the user's cache can be written.
        return build()(body)


@functools.cache
def _environment() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return f"{hashlib.sha256(sources).hexdigest()}{cpu}{numba.config.CPU_NAME}{numba.__version__}"


def run(kernel: Any, job: Any, size: int) -> None:
    """Run a job that reads `size` bytes, with the GIL released."""
    threads = min(torch.get_num_threads(), size // _BYTES_PER_THREAD, job.units)
    if threads > 1 and _run_team:
        job.shares = threads
        _run_team(kernel.address, ctypes.addressof(job), torch.get_num_threads(), 0)
    else:
        job.shares = 1
        kernel.ctypes(ctypes.addressof(job))
