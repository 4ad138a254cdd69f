"""How the rotation kernels' work is described and split.

x's three leading axes are cut into tiles. A tile spans the axes along which the tables are
broadcast, so each table row is prepared once, in a slot, and then used from the first-level cache.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .formats import STREAM_ALIGNMENT
from .launcher import JOB_HEADER, helper

SLOT_BYTES = 16 << 10
"""Stack space for a tile's table rows, at 8 bytes a channel."""

# Fetching this far ahead made a rotation of 16 MiB a quarter faster.
_PREFETCH_BYTES = 4096
_LEAST_TILES = 128
_LEAST_TILE_ROWS = 128

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
Move = tuple[Layout, Layout, int | None]
"""A piece without its addresses."""


def _integers(names: str, count: int = 0) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64 * count if count else ctypes.c_int64) for name in names.split()]


class Job(ctypes.Structure):
    """Steps and offsets are in bytes. Fields from `x` on have an entry a piece."""

    _fields_ = [
        *JOB_HEADER,
        *_integers("cos sin rows pieces width"),
        *_integers("shape tile tiles slot_step", 3),
        *_integers("cos_step sin_step", 4),
        ("cos_scale", ctypes.c_float),
        ("sin_scale", ctypes.c_float),
        *_integers("x y heads lead rest x_ahead y_ahead", 3),
        ("x_step", ctypes.c_int64 * 4 * 3),
        ("y_step", ctypes.c_int64 * 4 * 3),
    ]


JOB = np.dtype(Job)


def layout(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def describe(moves: Sequence[Move], cos: Layout, sin: Layout, *, split_shared_axes: bool) -> Job:
    """A job with everything but its addresses and scales.

    A piece copies `lead` channels, rotates the next ones, and copies `rest` more. A piece with a
    negative `rest` only copies.
    """
    width = cos[0][3]
    job = Job(pieces=len(moves), width=width)
    shape = [max(x[0][axis] for x, _, _ in moves) for axis in range(3)]
    varying = [axis for axis in range(3) if cos[0][axis] > 1 or sin[0][axis] > 1]
    tile = [1 if axis in varying else n for axis, n in enumerate(shape)]
    if varying:
        # A run of table rows, so that heads outside that axis (BNSD) still read long stretches.
        tile[varying[-1]] = min(shape[varying[-1]], SLOT_BYTES // (8 * width))
        job.slot_step[varying[-1]] = 8 * width
    # With few table rows, as in decoding, the threads divide a broadcast axis instead.
    for axis in range(3 if split_shared_axes else 0):
        missing = math.ceil(_LEAST_TILES / math.prod(_counts(shape, tile)))
        tile[axis] = max(
            math.ceil(tile[axis] / missing), min(tile[axis], _least_extent(tile, axis))
        )
    tiles = _counts(shape, tile)
    job.shape[:], job.tile[:], job.tiles[:], job.units = shape, tile, tiles, math.prod(tiles)
    job.cos_step[:], job.sin_step[:] = _steps(cos), _steps(sin)
    for i, (x, y, start) in enumerate(moves):
        job.heads[i], channels = x[0][2:]
        job.lead[i] = channels if start is None else start
        job.rest[i] = channels - job.lead[i] - width
        job.x_step[i][:], job.y_step[i][:] = _steps(x), _steps(y)
        job.x_ahead[i], job.y_ahead[i] = _ahead(x), _ahead(y)
    return job


def writes_aligned(job: Job, size: int) -> bool:
    """Whether every run of channels that a job writes keeps its output's alignment."""
    runs = [job.width, *job.lead, *job.rest]
    steps = [step for piece in job.y_step for step in piece[:3]]
    return math.gcd(size * math.gcd(*runs), *steps) % STREAM_ALIGNMENT == 0


def _least_extent(tile: list[int], axis: int) -> int:
    """Below this, preparing a tile's table rows costs more than using them."""
    return math.ceil(_LEAST_TILE_ROWS * tile[axis] / math.prod(tile))


def _counts(shape: list[int], tile: list[int]) -> list[int]:
    return [math.ceil(n / step) for n, step in zip(shape, tile, strict=True)]


def _steps(tensor: Layout) -> list[int]:
    shape, strides, dtype = tensor
    return [step * dtype.itemsize if n > 1 else 0 for n, step in zip(shape, strides, strict=True)]


def _ahead(tensor: Layout) -> int:
    """The distance from a row to one that is used a little later."""
    shape, _, dtype = tensor
    block = shape[3] * dtype.itemsize
    for axis in (2, 1, 0):
        count = math.ceil(_PREFETCH_BYTES / block)
        if shape[axis] > 4 * count:
            return count * _steps(tensor)[axis]
        block *= shape[axis]
    return 0


@helper
def tile_of(job: Any, unit: int) -> Any:
    """A tile's first index, its extent, and the extent of its table rows, on each axis."""
    outer, inner = divmod(unit, job.tiles[2])
    outer, middle = divmod(outer, job.tiles[1])
    a, b, c = outer * job.tile[0], middle * job.tile[1], inner * job.tile[2]
    ni = min(job.tile[0], job.shape[0] - a)
    nj = min(job.tile[1], job.shape[1] - b)
    nk = min(job.tile[2], job.shape[2] - c)
    slot = job.slot_step
    return (
        (a, b, c),
        (ni, nj, nk),
        (ni if slot[0] else 1, nj if slot[1] else 1, nk if slot[2] else 1),
    )


@helper
def offset(step: Any, i: int, j: int, k: int) -> int:
    return i * step[0] + j * step[1] + k * step[2]
