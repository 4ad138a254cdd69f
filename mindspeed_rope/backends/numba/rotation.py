"""Turn calls into jobs for the CPU kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import formula
from ..call import Assembly, Call, Rotation
from ..memory import empty
from . import jobs, kernels, launcher
from .formats import STREAM_ALIGNMENT
from .jobs import Job, Layout, Move, layout
from .launcher import FORMATS

MAX_ROTARY_DIM = 512
"""A row is one vector, so wider ones would take long to compile."""

# An output this large leaves the caches anyway. Writing past them saves reading it first, which
# was a quarter of the time, even with the next operation's reads counted.
_STREAMED_BYTES = 10 << 20

# A running fp32 sum of more terms loses digits that torch's pairwise one keeps.
_MAX_SUMMED_ROWS = 4096


def decline(call: Call | Assembly) -> str | None:
    x, tables = call.x, call.tables
    if not x.is_cpu:
        return f"it runs on CPU, and x is on {x.device.type}"
    for tensor in (x, *tables):
        if tensor.dtype not in FORMATS:
            return f"it has no {tensor.dtype} kernel"
    if tables[0].shape[3] > MAX_ROTARY_DIM:
        return f"it rotates at most {MAX_ROTARY_DIM} channels"
    return None


decline_assembly = decline


def rotate(call: Call) -> Tensor:
    x, tables, rows, rotation = call
    y = empty(x.shape, x)
    _run(((x, y, 0),), tables, rows, rotation)
    return y


def assemble(assembly: Assembly) -> None:
    _run(*assembly)


def _run(
    pieces: Sequence[tuple[Tensor, Tensor, int | None]],
    tables: Sequence[Tensor],
    rows: Tensor | None,
    rotation: Rotation,
) -> None:
    tables = [table if table.stride(3) == 1 else table.contiguous() for table in tables]
    moves = tuple([(layout(x), layout(y), start) for x, y, start in pieces])
    targets = [y.data_ptr() for _, y, _ in pieces]
    aligned = math.gcd(*targets) % STREAM_ALIGNMENT == 0
    kernel, template, size = _plan(rotation, aligned, moves, *map(layout, tables))
    job = Job.from_buffer_copy(template)
    job.cos, job.sin = tables[0].data_ptr(), tables[-1].data_ptr()
    if rows is not None:
        job.rows = rows.data_ptr()
    for i, target in enumerate(targets):
        job.x[i], job.y[i] = pieces[i][0].data_ptr(), target
    launcher.run(kernel, job, size)


@functools.lru_cache(maxsize=256)
def _plan(
    rotation: Rotation, aligned: bool, moves: tuple[Move, ...], *tables: Layout
) -> tuple[Any, Job, int]:
    job = jobs.describe(moves, tables[0], tables[-1], split_shared_axes=True)
    job.cos_scale, job.sin_scale = rotation.cos_scale, rotation.sin_scale
    dtype = moves[0][0][2]
    size = sum(x[0].numel() for x, _, _ in moves) * dtype.itemsize
    # Eager rounding's adjoint reads back what it has copied.
    streaming = size >= _STREAMED_BYTES and aligned and not (rotation.eager and rotation.adjoint)
    kernel = kernels.rotation_kernel(
        FORMATS[dtype],
        tuple(FORMATS[table[2]] for table in tables),
        tables[0][0][3],
        rotation._replace(cos_scale=1.0, sin_scale=1.0),
        streaming and jobs.writes_aligned(job, dtype.itemsize),
    )
    return kernel, job, size


def table_grads(call: Call, grad: Tensor, wanted: tuple[bool, bool]) -> list[Tensor | None]:
    x, tables, _, rotation = call
    shape = [max(sizes) for sizes in zip(tables[0].shape, tables[1].shape, strict=True)]
    if math.prod(x.shape[:3]) > _MAX_SUMMED_ROWS * math.prod(shape[:3]):
        return formula.table_grads(call, grad, wanted)
    sums = [empty(shape, x, torch.float32) if want else None for want in wanted]
    out = next(layout(table) for table in sums if table is not None)
    job = jobs.describe([(layout(x), layout(grad), 0)], out, out, split_shared_axes=False)
    job.x[0], job.y[0] = x.data_ptr(), grad.data_ptr()
    job.cos, job.sin = (0 if table is None else table.data_ptr() for table in sums)
    launcher.run(kernels.table_grads_kernel(FORMATS[x.dtype], shape[3], rotation), job, x.nbytes)
    return [
        None if found is None else found.sum_to_size(table.shape)
        for found, table in zip(sums, tables, strict=True)
    ]
