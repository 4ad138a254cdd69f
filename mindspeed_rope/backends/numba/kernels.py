"""The CPU kernels of the rotation and of its tables' gradients."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np

from ..call import Rotation
from . import channels
from .addresses import copy, load_index, prefetch, scratch
from .formats import SPLIT, load, put, rounded, store
from .jobs import JOB, SLOT_BYTES, offset, tile_of
from .launcher import claim, compile_kernel, helper
from .simd import constant, every, fma, join, take, where
from .sincos import cos_sin

_LINE = 64
_CHUNK = 16
"""Angles taken at a time: more would spill out of the registers."""


@helper
def _gather(target: int, source: int, step: int, count: int, size: int) -> None:
    """Copy `count` values of `size` bytes, which lie `step` apart, next to each other."""
    for channel in range(count):
        copy(target + channel * size, source + channel * step, size)


@helper
def _dense(source: int, step: int, count: int, size: int, buffer: int) -> int:
    """The address of these values as adjacent ones: `source`, or their copy in `buffer`."""
    if step == size:
        return source
    _gather(buffer, source, step, count, size)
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
    x_form: str, table_forms: tuple[str, ...], width: int, rotation: Rotation, streaming: bool
) -> Any:
    """The kernel for one rotary width and set of options. The scales come with the job."""
    form, size = _storage(x_form)
    own, partner, cos_lanes, sin_lanes, signs = channels.terms(width, form, rotation)
    firsts, seconds = channels.pairs(width, rotation.interleaved)
    from_angles, cos_form, sin_form = len(table_forms) == 1, table_forms[0], table_forms[-1]
    ordered_firsts, ordered_seconds = channels.pairs_by_use(firsts, seconds, cos_lanes)
    if from_angles:  # Angles are shuffled into the output's order, so that cos and sin need not be.
        place = channels.inverse(ordered_firsts + ordered_seconds)
        cos_lanes, sin_lanes = (tuple(place[k] for k in ks) for ks in (cos_lanes, sin_lanes))
    pairs, padding = width // 2, (0,) * (-(width // 2) % _CHUNK)
    ordered_firsts, ordered_seconds = ordered_firsts + padding, ordered_seconds + padding
    wave_bytes = 4 * len(ordered_firsts)
    all_wave_bytes = 4 * wave_bytes
    eager, clear_zero_signs = rotation.eager, rotation.eager and rotation.adjoint
    rotary_bytes, sin_slot = width * size, 4 * width

    def rotate(address: Any) -> None:
        job = numba.carray(address, 1, JOB)[0]
        slots, buffer = scratch(SLOT_BYTES), scratch(rotary_bytes)
        pair_waves, cos_scale, sin_scale = scratch(all_wave_bytes), job.cos_scale, job.sin_scale

        def waves(target: int, angles: Any) -> None:
            """Store the scaled cos, and after it the sin, of one channel of each pair."""
            store(target, "float32", angles)
            # With a constant bound, LLVM would unroll this loop and spill after all.
            for at in range(target, target + 2 * job.width, 4 * _CHUNK):
                cos, sin = cos_sin(_plain_nan(load(at, "float32", _CHUNK)), cos_scale, sin_scale)
                store(at, "float32", cos)
                store(at + wave_bytes, "float32", sin)

        def prepare(slot: int, cos_at: int, sin_at: int) -> None:
            """Store a table row's factors of each output lane."""
            if from_angles:
                angles, first, second = load(cos_at, cos_form, width), pair_waves, pair_waves
                waves(first, take(angles, ordered_firsts))
                if not every(take(angles, firsts) == take(angles, seconds)):
                    second = first + 2 * wave_bytes
                    waves(second, take(load(cos_at, cos_form, width), ordered_seconds))
                cos = join(load(first, "float32", pairs), load(second, "float32", pairs))
                first, second = first + wave_bytes, second + wave_bytes
                sin = join(load(first, "float32", pairs), load(second, "float32", pairs))
            else:
                cos = _plain_nan(load(cos_at, cos_form, width)) * cos_scale
                sin = _plain_nan(load(sin_at, sin_form, width)) * sin_scale
            store(slot, "float32", take(cos, cos_lanes))
            store(slot + sin_slot, "float32", take(sin, sin_lanes) * constant(signs))

        def turn(target: int, source: int, slot: int) -> None:
            x, cos = load(source, form, width), load(slot, "float32", width)
            turned = take(x, partner) * load(slot + sin_slot, "float32", width)
            if eager:
                y = rounded(take(x, own) * cos, form) + rounded(turned, form)
            else:
                y = fma(take(x, own), cos, turned)
            put(target, form, y + 0.0 if clear_zero_signs else y, streaming)

        def move(target: int, source: int, step: int, count: int) -> None:
            done = count * size // 32 * 32 if step == size else 0
            for at in range(0, done, 32):
                put(target + at, "float32", load(source + at, "float32", 8), streaming)
            _gather(target + done, source + done, step, count - done // size, size)

        def fetch(source: int, target: int, length: int) -> None:
            for line in range(0, length, _LINE):
                prefetch(source + line)
                if not streaming:
                    prefetch(target + line)

        def heads(piece: int, x: int, y: int, slot: int, count: int) -> None:
            x_step, y_step, slot_step = job.x_step[piece, 2], job.y_step[piece, 2], job.slot_step[2]
            x_ahead, y_ahead = job.x_ahead[piece], job.y_ahead[piece]
            step, lead, rest = job.x_step[piece, 3], job.lead[piece], job.rest[piece]
            if step == size and lead == 0 and rest == 0:
                for k in range(count):
                    fetch(x + k * x_step + x_ahead, y + k * y_step + y_ahead, rotary_bytes)
                    turn(y + k * y_step, x + k * x_step, slot + k * slot_step)
                return
            for k in range(count):
                source, target = x + k * x_step, y + k * y_step
                fetch(source + x_ahead, target + y_ahead, (lead + width + rest) * size)
                move(target, source, step, lead)
                if rest < 0:
                    continue
                source, target = source + lead * step, target + lead * size
                turn(target, _dense(source, step, width, size, buffer), slot + k * slot_step)
                source, target = source + width * step, target + rotary_bytes
                move(target, source, step, rest)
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

    return compile_kernel(rotate, (x_form, table_forms, width, rotation, streaming))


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
