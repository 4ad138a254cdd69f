"""Compile CPU kernels, allocate their outputs and run them on torch's threads.

A kernel is a C function of one address, that of a job. Each thread runs it once and claims shares
of the work until none is left.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import binding

from ..memory import LEAST_ADVISED, advise_huge_pages
from .addresses import count_up
from .private import cache_folder, empty_strided, run_team

FORMATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

BYTES_PER_THREAD = 64 << 10
"""Waking a thread takes about as long as rotating this many bytes."""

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


class Kernel(NamedTuple):
    address: int
    call: Callable[[int], None]
    compiled: Any
    """Numba's object, which owns the machine code."""


def compile_kernel(
    body: Callable[..., None], variant: object, signature: str = "void(voidptr)"
) -> Kernel:
    """Compile `body`, or load it from Numba's disk cache. `variant` tells its closures apart."""
    # Numba numbers the entries of one function without a lock, so ranks that start together could
    # swap each other's variants. It also overlooks edits to other files. A name each solves both.
    digest = hashlib.sha256(f"{variant!r}{_environment()}".encode()).hexdigest()[:20]
    body.__qualname__ = body.__name__ = f"{body.__name__}_{digest}"
    build, compiled = functools.partial(numba.cfunc, signature, error_model="numpy"), None
    if folder := cache_folder(body):
        # Numba runs whatever its files hold, so we keep only those whose checksum we have noted.
        with contextlib.suppress(OSError, EOFError):
            if not _checksum_file(folder, body.__name__).exists():
                for path in folder.glob(f"*{body.__name__}*.nb[ic]"):
                    path.unlink(missing_ok=True)
            compiled = build(cache=True)(body)
            _checksum_file(folder, body.__name__).touch()
    compiled = compiled or build()(body)
    return Kernel(compiled.address, compiled.ctypes, compiled)


def _checksum_file(folder: Path, name: str) -> Path:
    data = b"".join(path.read_bytes() for path in sorted(folder.glob(f"*{name}*.nb[ic]")))
    return folder / f"{name}.{hashlib.sha256(data).hexdigest()[:20]}.checksum"


@functools.cache
def _environment() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = numba.config.CPU_NAME, numba.config.CPU_FEATURES, numba.__version__
    return f"{hashlib.sha256(sources).hexdigest()}{cpu}{target}"


Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


def allocations(outputs: Iterable[tuple[Iterable[int], torch.dtype]]) -> list[Allocation]:
    """What `allocate` takes, from each output's shape and dtype. Made once for each binding."""
    found = []
    for sizes, dtype in outputs:
        shape = tuple(sizes)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        found.append((shape, strides, dtype, math.prod(shape) * dtype.itemsize >= LEAST_ADVISED))
    return found


def allocate(outputs: Iterable[Allocation]) -> tuple[torch.Tensor, ...]:
    """New contiguous tensors, aligned to 64 bytes as all of torch's are."""
    tensors = []
    for shape, strides, dtype, large in outputs:
        tensors.append(empty_strided(shape, strides, dtype))
        if large:
            advise_huge_pages(tensors[-1])
    return tuple(tensors)


def run(kernel: Kernel, job: Any, size: int) -> None:
    """Run a job that reads `size` bytes, with the GIL released."""
    team = torch.get_num_threads() if run_team and size >= 2 * BYTES_PER_THREAD else 1
    if team > 1 and job.units > 1:
        job.shares = min(team, size // BYTES_PER_THREAD, job.units)
        run_team(kernel.address, ctypes.addressof(job), team, 0)
    else:
        job.shares = 1
        kernel.call(ctypes.addressof(job))
