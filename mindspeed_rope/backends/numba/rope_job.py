"""The RoPE job, and the one kernel that walks it.

Three axes of tokens are cut into tiles. A tile spans the axes along which the tables are broadcast,
so each table row is prepared once, in a slot, and then used from the first-level cache. The vector
work is done by small functions whose addresses the job holds, so that a new variant compiles fast.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int32, int64, njit

from .addresses import as_record, call, copy, count_up, load_scalar, out_of_line, prefetch, scratch
from .launcher import JOB_HEADER, Kernel, claim, compile_kernel, helper

MAX_ROTARY_DIM = 512
"""The rotary slice is one vector, so wider ones would take long to compile."""
SLOT_BYTES = 16 << 10
"""Stack space for a tile's table rows, at 8 bytes a channel."""
ROW_BYTES = 4 * MAX_ROTARY_DIM

PREPARE_SIGNATURE = "void(int64, int64, int64, int64)"
"""The addresses of the job, a slot, and its row of cos and of sin."""
MOVE_SIGNATURE = f"void({', '.join(['int64'] * 8)})"
"""The addresses of the piece, its first source, target and saved rows, and their slot; the tile's
extent along k; and the addresses of the norms' parameters and of their sums in the workspace."""

POSITION_KINDS, (BROADCAST, IDS, PACKED) = ("broadcast", "ids", "packed"), range(3)
TABLE_ORDERS, (SEQUENCE, BATCH, BY_LENGTH) = ("sequence", "batch", "by_length"), range(3)
CONVERT, CLEAR, FINISH = range(3)
"""What the function `use_workspace` is asked to do; see `rope_norm`."""


def _fields(names: str, kind: Any = ctypes.c_int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Axes(ctypes.Structure):
    _fields_ = _fields("i j k")


class Operand(ctypes.Structure):
    """Strides in bytes. `tensor` is where in the job its address is; prefetches look `ahead`."""

    _fields_ = _fields("tensor offset i j k channel item_size group row ahead")


class Piece(ctypes.Structure):
    """`groups` runs of `rows` rows. With 0 rows, a run follows the tile's tokens along k.

    A row copies `lead` channels, rotates the next ones and has `rest` more. Its source is the sum
    of `summed` heads that lie `summed_stride` apart. A norm's `weight` is an offset in the
    workspace, and its `bias` one from there.
    """

    _fields_ = [
        *_fields("function groups rows slot_stride lead rest summed summed_stride"),
        *_fields("backward streaming layer weight bias"),
        *_fields("eps inverse_size", ctypes.c_float),
        *_fields("source target saved", Operand),
    ]


class Parameter(ctypes.Structure):
    """A weight or bias, plus `addend`. One that is absent has no `tensor`, `grad` or `form`."""

    _fields_ = [
        *_fields("tensor grad form item_size offset size channels split"),
        ("addend", ctypes.c_float),
    ]


class Job(ctypes.Structure):
    """`row` is the stride of the tables' rows that positions choose, and of `cu_seqlens`."""

    _fields_ = [
        *JOB_HEADER,
        *_fields("prepare backward width columns piece_count"),
        *_fields("use_workspace workspace unit_bytes parameter_bytes parameter_count finished"),
        *_fields("position_kind table_order table_rows sequences cp_size cp_rank"),
        *_fields("cos_scale sin_scale", ctypes.c_float),
        *_fields("shape tile tiles slot_stride", Axes),
        *_fields("cos sin positions", Operand),
        ("pieces", Piece * 4),
        ("parameters", Parameter * 4),
        ("addresses", ctypes.c_int64 * 24),
    ]


PIECE, _PIECES, _PIECE_BYTES = np.dtype(Piece), Job.pieces.offset, ctypes.sizeof(Piece)
_WHOLE_JOB: Any = np.dtype(Job)
JOB = _WHOLE_JOB[list(_WHOLE_JOB.names[:-3])]
"""Without its arrays, which kernels reach by address."""
_PARAMETER, _PARAMETER_BYTES = np.dtype(Parameter), ctypes.sizeof(Parameter)
_PARAMETERS, _FINISHED = Job.parameters.offset, Job.finished.offset


class Strides(NamedTuple):
    group: int
    row: int
    channel: int
    ahead: int


@helper
def strides(operand: Any) -> Strides:
    """A copy in registers. LLVM would reload the job's fields after every store."""
    return Strides(operand.group, operand.row, operand.channel, operand.ahead)


@helper
def parameter_of(job: int, index: int) -> Any:
    return as_record(job + _PARAMETERS + index * _PARAMETER_BYTES, _PARAMETER)


@helper
def fetch(address: int, length: int) -> None:
    for line in range(0, length, 64):
        prefetch(address + line)


@njit(forceinline=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def gather(target: int, source: int, stride: int, count: int, item_size: int) -> None:
    """Copy `count` values, which lie `stride` apart, next to each other."""
    out_of_line()
    while count > 0:
        if item_size == 2:
            copy(target, source, 2)
        else:
            copy(target, source, 4)
        target, source, count = target + item_size, source + stride, count - 1


@helper
def dense(source: int, stride: int, count: int, item_size: int, buffer: int) -> int:
    """The address of these values as adjacent ones: `source`, or their copy in `buffer`."""
    if stride == item_size:
        return source
    gather(buffer, source, stride, int64(count), int64(item_size))
    return buffer


@helper
def _locate(job: int, operand: Any, i: int, j: int, k: int) -> int:
    start = load_scalar(job + operand.tensor, int64) + operand.offset
    return start + i * operand.i + j * operand.j + k * operand.k


@helper
def _integer(address: int, item_size: int) -> int:
    return load_scalar(address, int32) if item_size == 4 else load_scalar(address, int64)


@helper
def _packed_row(job: Any, offsets: int, token: int) -> int:
    """As `positions.packed_rows`. The search stays inside `cu_seqlens` whatever that holds."""
    stride, size, cp_size = job.positions.row, job.positions.item_size, job.cp_size
    low, high = 0, job.sequences
    while high - low > 1:
        middle = (low + high) >> 1
        if _integer(offsets + middle * stride, size) < (token + 1) * cp_size:
            low = middle
        else:
            high = middle
    start = _integer(offsets + low * stride, size)
    row = token - start
    if cp_size > 1:
        row = token - start // cp_size
        chunk = (_integer(offsets + high * stride, size) // cp_size - start // cp_size) >> 1
        row += chunk * (job.cp_rank if row < chunk else 2 * cp_size - 2 - job.cp_rank)
    whole = _integer(offsets + job.sequences * stride, size) == job.table_rows
    return row + start * ((job.table_order == BATCH) | ((job.table_order == BY_LENGTH) & whole))


@helper
def _prepare(address: int, slot: int, i: int, j: int, k: int) -> None:
    """Fill a slot from token (i, j, k)'s table row."""
    job, row = as_record(address, JOB), 0
    positions, cos, sin = job.positions, job.cos, job.sin
    if job.position_kind != BROADCAST:
        at = _locate(address, positions, i, j, k)
        if job.position_kind == IDS:
            row = _integer(at, positions.item_size)
        else:  # The strides count tokens.
            offsets = load_scalar(address + positions.tensor, int64)
            row = _packed_row(job, offsets, at - offsets)
        row = max(min(row, job.table_rows - 1), 0)
    cos_at = _locate(address, cos, i, j, k) + row * cos.row
    sin_at = _locate(address, sin, i, j, k) + row * sin.row
    cos_at = dense(cos_at, cos.channel, job.columns, cos.item_size, scratch(ROW_BYTES))
    sin_at = dense(sin_at, sin.channel, job.columns, sin.item_size, scratch(ROW_BYTES))
    call(job.prepare, (address, slot, cos_at, sin_at))


@helper
def _run_tile(address: int, number: int, parameters: int, sums: int) -> None:
    job, slots = as_record(address, JOB), scratch(SLOT_BYTES)
    tile, stride = job.tile, job.slot_stride
    outer = number // job.tiles.k
    first_i, first_j = outer // job.tiles.j * tile.i, outer % job.tiles.j * tile.j
    k = number % job.tiles.k * tile.k
    count_i, count_j = min(tile.i, job.shape.i - first_i), min(tile.j, job.shape.j - first_j)
    count_k = min(tile.k, job.shape.k - k)
    # The slots follow one axis at most.
    di, dj, dk = stride.i > 0, stride.j > 0, stride.k > 0
    for n in range(max(di * count_i + dj * count_j + dk * count_k, 1) if job.prepare else 0):
        _prepare(address, slots + 8 * job.width * n, first_i + n * di, first_j + n * dj, k + n * dk)
    for i in range(first_i, first_i + count_i):
        for j in range(first_j, first_j + count_j):
            slot = slots + (i - first_i) * stride.i + (j - first_j) * stride.j
            for index in range(job.piece_count):
                at = address + _PIECES + index * _PIECE_BYTES
                piece = as_record(at, PIECE)
                source = _locate(address, piece.source, i, j, k)
                target = _locate(address, piece.target, i, j, k)
                saved = _locate(address, piece.saved, i, j, k)
                call(piece.function, (at, source, target, saved, slot, count_k, parameters, sums))


@functools.cache
def job_kernel() -> Kernel:
    def run_job(address: int) -> None:
        job = as_record(address, JOB)
        workspace = load_scalar(address + job.workspace, int64) if job.use_workspace else 0
        summing, tiles = job.use_workspace and job.backward, job.tiles.i * job.tiles.j * job.tiles.k
        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            parameters = workspace + start * job.unit_bytes
            if job.use_workspace:
                call(job.use_workspace, (address, parameters, CONVERT))
            for unit in range(start, stop):
                row = workspace + unit * job.unit_bytes
                if summing:
                    call(job.use_workspace, (address, row, CLEAR))
                for tile in range(tiles * unit // job.units, tiles * (unit + 1) // job.units):
                    _run_tile(address, tile, parameters, row + job.parameter_bytes)
            if summing and count_up(address + _FINISHED) == job.shares - 1:
                call(job.use_workspace, (address, workspace, FINISH))

    return compile_kernel(run_job, (), "void(int64)")
