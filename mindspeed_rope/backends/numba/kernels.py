"""The CPU kernels: the rotation, and the gradients of its tables.

Both walk x's three leading axes in tiles. A tile spans the axes along which the tables are
broadcast, so each table row is prepared once and then used from the first-level cache.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numba
import numpy as np

from ..call import Rotation
from . import channels
from .runtime import JOB_HEADER, claim, compile_kernel, helper
from .simd import (
    SPLIT,
    constant,
    copy,
    every,
    fma,
    join,
    load,
    load_index,
    prefetch,
    rounded,
    scratch,
    store,
    take,
    where,
)
from .sincos import cos_sin

SLOT_BYTES = 16 << 10
"""Stack space for a tile's table rows, at 8 bytes a channel."""


class Job(ctypes.Structure):
    """Addresses, and steps in bytes. The table gradients read y and write cos and sin."""

    _fields_ = [  # noqa: RUF012
        *JOB_HEADER,
        *((name, ctypes.c_int64) for name in ("x", "y", "cos", "sin", "rows")),
        *((name, ctypes.c_int64 * 3) for name in ("shape", "tile", "tiles", "slot_step")),
        *((f"{name}_step", ctypes.c_int64 * 4) for name in ("x", "y", "cos", "sin")),
        *((name, ctypes.c_double) for name in ("cos_scale", "sin_scale")),
    ]


_JOB = np.dtype(Job)


@helper
def _tile(job: Any, unit: int) -> Any:
    """A tile's first index and its extent on each axis."""
    outer, inner = divmod(unit, job.tiles[2])
    outer, middle = divmod(outer, job.tiles[1])
    a, b, c = outer * job.tile[0], middle * job.tile[1], inner * job.tile[2]
    extent = (
        min(job.tile[0], job.shape[0] - a),
        min(job.tile[1], job.shape[1] - b),
        min(job.tile[2], job.shape[2] - c),
    )
    return (a, b, c), extent


@helper
def _table_extent(job: Any, extent: Any) -> Any:
    steps = job.slot_step
    return extent[0] if steps[0] else 1, extent[1] if steps[1] else 1, extent[2] if steps[2] else 1


@helper
def _offset(step: Any, i: int, j: int, k: int) -> int:
    return i * step[0] + j * step[1] + k * step[2]


@helper
def _dense(row: int, step: int, count: int, size: int, buffer: int) -> int:
    """The address of a row whose channels are adjacent: `row`, or its copy in `buffer`."""
    if step == size:
        return row
    for channel in range(count):
        copy(buffer + channel * size, row + channel * step, size)
    return buffer


def _storage(form: str) -> tuple[str, int]:
    """The format in which kernels handle x, and the size of one value."""
    return SPLIT if form == "bfloat16" else form, 4 if form == "float32" else 2


@functools.cache
def rotation_kernel(
    x_form: str, table_forms: tuple[str, ...], head: int, width: int, rotation: Rotation
) -> Any:
    """The kernel for one head size, rotary width and set of options. Scales come with the job."""
    form, size = _storage(x_form)
    own, partner, cos_lanes, sin_lanes, signs = channels.terms(width, form, rotation)
    firsts, seconds = channels.pairs(width, rotation.interleaved)
    unpaired = channels.inverse(firsts + seconds)
    from_angles, cos_form, sin_form = len(table_forms) == 1, table_forms[0], table_forms[-1]
    eager, clear_zero_signs = rotation.eager, rotation.eager and rotation.adjoint
    row_bytes, rotary_bytes, sin_slot = head * size, width * size, 4 * width

    def rotate(address: Any) -> None:
        job = numba.carray(address, 1, _JOB)[0]
        slots, buffer = scratch(SLOT_BYTES), scratch(row_bytes)
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                (a, b, c), extent = _tile(job, unit)
                ni, nj, nk = _table_extent(job, extent)
                for i in range(ni):
                    row = load_index(job.rows + 8 * (a + i)) if job.rows else a + i
                    for j in range(nj):
                        for k in range(nk):
                            at = job.cos + _offset(job.cos_step, row, b + j, c + k)
                            cos = load(at, cos_form, width)
                            if from_angles:
                                first, second = take(cos, firsts), take(cos, seconds)
                                cos1, sin1 = cos_sin(first)
                                cos2, sin2 = cos1, sin1
                                if not every(first == second):
                                    cos2, sin2 = cos_sin(second)
                                cos = take(join(cos1, cos2), unpaired)
                                sin = take(join(sin1, sin2), unpaired)
                            else:
                                at = job.sin + _offset(job.sin_step, row, b + j, c + k)
                                sin = load(at, sin_form, width)
                            cos = take(cos, cos_lanes) * job.cos_scale
                            sin = take(sin, sin_lanes) * (constant(signs) * job.sin_scale)
                            # Only the plain NaN is sure to survive SPLIT's rounding.
                            slot = slots + _offset(job.slot_step, i, j, k)
                            store(slot, "float32", where(cos == cos, cos, np.nan))
                            store(slot + sin_slot, "float32", where(sin == sin, sin, np.nan))
                x_step, y_step, slot_step = job.x_step[2], job.y_step[2], job.slot_step[2]
                channel_step = job.x_step[3]
                for i in range(extent[0]):
                    for j in range(extent[1]):
                        x_row = job.x + _offset(job.x_step, a + i, b + j, c)
                        y_row = job.y + _offset(job.y_step, a + i, b + j, c)
                        slot = slots + _offset(job.slot_step, i, j, 0)
                        for _ in range(extent[2]):
                            source = _dense(x_row, channel_step, head, size, buffer)
                            x = load(source, form, width)
                            cos = load(slot, "float32", width)
                            turned = take(x, partner) * load(slot + sin_slot, "float32", width)
                            if eager:
                                y = rounded(take(x, own) * cos, form) + rounded(turned, form)
                            else:
                                y = fma(take(x, own), cos, turned)
                            store(y_row, form, y + 0.0 if clear_zero_signs else y)
                            if clear_zero_signs:
                                for tail in range(rotary_bytes, row_bytes, size):
                                    store(
                                        y_row + tail, x_form, load(source + tail, x_form, 1) + 0.0
                                    )
                            else:
                                tail = row_bytes - rotary_bytes
                                copy(y_row + rotary_bytes, source + rotary_bytes, tail)
                            x_row, y_row, slot = x_row + x_step, y_row + y_step, slot + slot_step

    return compile_kernel(rotate, (x_form, table_forms, head, width, rotation))
