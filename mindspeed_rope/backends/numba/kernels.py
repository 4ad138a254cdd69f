"""The CPU kernels of the rotation and of its tables' gradients."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np

from ..call import Rotation
from . import channels
from .jobs import JOB, SLOT_BYTES, offset, tile_of
from .runtime import claim, compile_kernel, helper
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

_LINE = 64


@helper
def _move(target: int, source: int, step: int, count: int, size: int) -> None:
    """Copy `count` values of `size` bytes, which lie `step` apart, next to each other."""
    done = 0
    if step == size:
        while done + 32 <= count * size:
            copy(target + done, source + done, 32)
            done += 32
    for channel in range(done // size, count):
        copy(target + channel * size, source + channel * step, size)


@helper
def _dense(source: int, step: int, count: int, size: int, buffer: int) -> int:
    """The address of these values as adjacent ones: `source`, or their copy in `buffer`."""
    if step == size:
        return source
    _move(buffer, source, step, count, size)
    return buffer


@helper
def _plain_nan(vector: Any) -> Any:
    """Only the plain NaN is sure to survive SPLIT's rounding."""
    return where(vector == vector, vector, np.nan)


def _storage(form: str) -> tuple[str, int]:
    """The format in which kernels handle x, and the size of one value."""
    return SPLIT if form == "bfloat16" else form, 4 if form == "float32" else 2


@functools.cache
def rotation_kernel(
    x_form: str, table_forms: tuple[str, ...], width: int, rotation: Rotation
) -> Any:
    """The kernel for one rotary width and set of options. The scales come with the job."""
    form, size = _storage(x_form)
    own, partner, cos_lanes, sin_lanes, signs = channels.terms(width, form, rotation)
    firsts, seconds = channels.pairs(width, rotation.interleaved)
    unpaired = channels.inverse(firsts + seconds)
    from_angles, cos_form, sin_form = len(table_forms) == 1, table_forms[0], table_forms[-1]
    eager, clear_zero_signs = rotation.eager, rotation.eager and rotation.adjoint
    rotary_bytes, sin_slot = width * size, 4 * width

    def rotate(address: Any) -> None:
        job = numba.carray(address, 1, JOB)[0]
        slots, buffer = scratch(SLOT_BYTES), scratch(rotary_bytes)

        def prepare(slot: int, cos_at: int, sin_at: int) -> None:
            """Store a table row's factors of each output lane."""
            if from_angles:
                angles = load(cos_at, cos_form, width)
                first, second = take(angles, firsts), take(angles, seconds)
                cos1, sin1 = cos2, sin2 = cos_sin(_plain_nan(first))
                if not every(first == second):
                    cos2, sin2 = cos_sin(_plain_nan(second))
                cos, sin = take(join(cos1, cos2), unpaired), take(join(sin1, sin2), unpaired)
            else:
                cos = _plain_nan(load(cos_at, cos_form, width))
                sin = _plain_nan(load(sin_at, sin_form, width))
            store(slot, "float32", take(cos, cos_lanes) * job.cos_scale)
            sin = take(sin, sin_lanes) * (constant(signs) * job.sin_scale)
            store(slot + sin_slot, "float32", sin)

        def turn(target: int, source: int, slot: int) -> None:
            x, cos = load(source, form, width), load(slot, "float32", width)
            turned = take(x, partner) * load(slot + sin_slot, "float32", width)
            if eager:
                y = rounded(take(x, own) * cos, form) + rounded(turned, form)
            else:
                y = fma(take(x, own), cos, turned)
            store(target, form, y + 0.0 if clear_zero_signs else y)

        def heads(piece: int, x: int, y: int, slot: int, count: int) -> None:
            x_step, y_step, slot_step = job.x_step[piece, 2], job.y_step[piece, 2], job.slot_step[2]
            x_ahead, y_ahead = job.x_ahead[piece], job.y_ahead[piece]
            step, lead, rest = job.x_step[piece, 3], job.lead[piece], job.rest[piece]
            if step == size and lead == 0 and rest == 0:
                for k in range(count):
                    for line in range(0, rotary_bytes, _LINE):
                        prefetch(x + k * x_step + x_ahead + line)
                        prefetch(y + k * y_step + y_ahead + line)
                    turn(y + k * y_step, x + k * x_step, slot + k * slot_step)
                return
            for k in range(count):
                source, target = x + k * x_step, y + k * y_step
                for line in range(0, (lead + width + rest) * size, _LINE):
                    prefetch(source + x_ahead + line)
                    prefetch(target + y_ahead + line)
                _move(target, source, step, lead, size)
                if rest < 0:
                    continue
                source, target = source + lead * step, target + lead * size
                turn(target, _dense(source, step, width, size, buffer), slot + k * slot_step)
                source, target = source + width * step, target + rotary_bytes
                _move(target, source, step, rest, size)
                if clear_zero_signs:  # See `formula.rotate`.
                    for at in range(target, target + rest * size, size):
                        store(at, x_form, load(at, x_form, 1) + 0.0)

        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                (a, b, c), extent, table_extent = tile_of(job, unit)
                for i in range(table_extent[0]):
                    row = load_index(job.rows + 8 * (a + i)) if job.rows else a + i
                    for j in range(table_extent[1]):
                        for k in range(table_extent[2]):
                            prepare(
                                slots + offset(job.slot_step, i, j, k),
                                job.cos + offset(job.cos_step, row, b + j, c + k),
                                job.sin + offset(job.sin_step, row, b + j, c + k),
                            )
                for i in range(extent[0]):
                    for j in range(extent[1]):
                        for piece in range(job.pieces):
                            heads(
                                piece,
                                job.x[piece] + offset(job.x_step[piece], a + i, b + j, c),
                                job.y[piece] + offset(job.y_step[piece], a + i, b + j, c),
                                slots + offset(job.slot_step, i, j, 0),
                                min(extent[2], job.heads[piece] - c),
                            )

    return compile_kernel(rotate, (x_form, table_forms, width, rotation))


@functools.cache
def table_grads_kernel(x_form: str, width: int, rotation: Rotation) -> Any:
    """Reads x and, as y, the gradient; writes float32 cos and sin, each unless its address is 0.

    One thread sums each table row, in a fixed order, so the result is deterministic.
    """
    form, size = _storage(x_form)
    own, partner, cos_lanes, sin_lanes, signs = channels.terms(width, form, rotation)
    cos_order, sin_order = channels.inverse(cos_lanes), channels.inverse(sin_lanes)
    zeros, rotary_bytes, sin_slot = (0,) * width, width * size, 4 * width

    def table_grads(address: Any) -> None:
        job = numba.carray(address, 1, JOB)[0]
        slots, x_buffer, buffer = scratch(SLOT_BYTES), scratch(rotary_bytes), scratch(rotary_bytes)
        x_step, y_step = job.x_step[0], job.y_step[0]

        def add(slot: int, x_at: int, grad_at: int) -> None:
            for line in range(0, rotary_bytes, _LINE):
                prefetch(x_at + job.x_ahead[0] + line)
                prefetch(grad_at + job.y_ahead[0] + line)
            x = load(_dense(x_at, x_step[3], width, size, x_buffer), form, width)
            grad = load(_dense(grad_at, y_step[3], width, size, buffer), form, width)
            store(slot, "float32", fma(grad, take(x, own), load(slot, "float32", width)))
            slot += sin_slot
            store(slot, "float32", fma(grad, take(x, partner), load(slot, "float32", width)))

        def finish(slot: int, i: int, j: int, k: int) -> None:
            if job.cos:
                cos = take(load(slot, "float32", width), cos_order)
                store(job.cos + offset(job.cos_step, i, j, k), "float32", cos)
            if job.sin:
                sin = take(load(slot + sin_slot, "float32", width) * constant(signs), sin_order)
                store(job.sin + offset(job.sin_step, i, j, k), "float32", sin)

        while True:
            start, stop = claim(address, job)
            if start == stop:
                return
            for unit in range(start, stop):
                (a, b, c), extent, table_extent = tile_of(job, unit)
                for half in range(2 * table_extent[0] * table_extent[1] * table_extent[2]):
                    store(slots + half * sin_slot, "float32", constant(zeros))
                for i in range(extent[0]):
                    for j in range(extent[1]):
                        for k in range(extent[2]):
                            add(
                                slots + offset(job.slot_step, i, j, k),
                                job.x[0] + offset(x_step, a + i, b + j, c + k),
                                job.y[0] + offset(y_step, a + i, b + j, c + k),
                            )
                for i in range(table_extent[0]):
                    for j in range(table_extent[1]):
                        for k in range(table_extent[2]):
                            finish(slots + offset(job.slot_step, i, j, k), a + i, b + j, c + k)

    return compile_kernel(table_grads, (x_form, width, rotation))
