"""Turn a call into a job for the CPU kernels."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ..call import Call, Rotation
from . import kernels, runtime
from .runtime import FORMATS

MAX_ROTARY_DIM = 512
MAX_HEAD_SIZE = 16384

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def decline(call: Call) -> str | None:
    x, tables, _, _ = call
    if not x.is_cpu:
        return f"it runs on CPU, and x is on {x.device.type}"
    for tensor in (x, *tables):
        if tensor.dtype not in FORMATS:
            return f"it has no {tensor.dtype} kernel"
    if tables[0].shape[3] > MAX_ROTARY_DIM or x.shape[3] > MAX_HEAD_SIZE:
        return f"its limits are {MAX_ROTARY_DIM} rotary channels in a head of {MAX_HEAD_SIZE}"
    return None


def rotate(call: Call) -> Tensor:
    x, tables, rows, rotation = call
    tables = [t if t.stride(3) == 1 else t.contiguous() for t in tables]
    y = runtime.empty(x.shape, x)
    kernel, template = _plan_rotation(rotation, *map(_layout, (x, y, *tables)))
    job = kernels.Job.from_buffer_copy(template)
    job.x, job.y = x.data_ptr(), y.data_ptr()
    job.cos, job.sin = tables[0].data_ptr(), tables[-1].data_ptr()
    if rows is not None:
        job.rows = rows.data_ptr()
    runtime.run(kernel, job, y.nbytes)
    return y


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


@functools.lru_cache(maxsize=256)
def _plan_rotation(
    rotation: Rotation, x: _Layout, y: _Layout, *tables: _Layout
) -> tuple[object, kernels.Job]:
    job = _tiled_job(x, y, tables[0], tables[-1])
    job.cos_scale, job.sin_scale = rotation.cos_scale, rotation.sin_scale
    options = rotation._replace(cos_scale=1.0, sin_scale=1.0)
    forms = tuple(FORMATS[dtype] for _, _, dtype in tables)
    return kernels.rotation_kernel(FORMATS[x[2]], forms, x[0][3], tables[0][0][3], options), job


def _tiled_job(x: _Layout, y: _Layout, cos: _Layout, sin: _Layout) -> kernels.Job:
    """A job with everything but its addresses and scales."""
    job = kernels.Job()
    shape, slot = x[0][:3], 8 * cos[0][3]
    varying = [axis for axis in range(3) if cos[0][axis] > 1 or sin[0][axis] > 1]
    tile = [1 if axis in varying else n for axis, n in enumerate(shape)]
    if varying:
        # A run of table rows, so that heads outside that axis (BNSD) still read long stretches.
        last = varying[-1]
        tile[last] = min(shape[last], kernels.SLOT_BYTES // slot)
        job.slot_step[last] = slot
    tiles = [math.ceil(n / step) for n, step in zip(shape, tile, strict=True)]
    job.shape[:], job.tile[:], job.tiles[:], job.units = shape, tile, tiles, math.prod(tiles)
    job.x_step[:], job.y_step[:], job.cos_step[:], job.sin_step[:] = map(_steps, (x, y, cos, sin))
    return job


def _steps(layout: _Layout) -> list[int]:
    shape, strides, dtype = layout
    return [step * dtype.itemsize if n > 1 else 0 for n, step in zip(shape, strides, strict=True)]
