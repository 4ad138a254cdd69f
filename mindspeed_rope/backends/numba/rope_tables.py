"""Turn a table row into the fp32 factors of each lane, in every order of the rotation.

Kernels take cos and sin from the angles on every call. That costs less than reading two prepared
tables and proving that they are not stale.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numba import float32, float64, int32
from numpy.polynomial import Chebyshev, Polynomial

from .addresses import as_record, scratch
from .formats import SPLIT, load, store
from .launcher import Kernel, compile_kernel, helper
from .rope_job import JOB, PREPARE_SIGNATURE
from .simd import constant, convert, every, fma, join, take, where

Lanes = tuple[int, ...]

_ANGLE_BLOCK = 16
"""Angles taken at a time: more would spill out of the registers."""

# Adding this to a float64 rounds it to a whole number, which lands in the low bits.
_ROUNDER = 1.5 * 2.0**52


def _series(function: Any) -> tuple[float, ...]:
    """Coefficients in f² of a cubic that follows `function(f)` for |f| <= 1/2."""
    fit = Chebyshev.interpolate(lambda squares: function(np.sqrt(squares)), 3, [0, 0.25])
    return tuple(float(c) for c in fit.convert(kind=Polynomial).coef)


# f counts quarter turns. In these forms, an angle of 0 gives exactly (1, 0).
_SIN = _series(lambda f: np.sin(f * math.pi / 2) / f)
_COS = _series(lambda f: (np.cos(f * math.pi / 2) - 1) / f**2)


@helper
def cos_sin(angles: Any, cos_scale: float, sin_scale: float) -> tuple[Any, Any]:
    """Within 1.5e-7 of the true values up to 1e8 radians: the reduction is done in float64."""
    quarters = convert(angles, float64) * (2 / math.pi)
    nearest = quarters + _ROUNDER
    f = convert(quarters - (nearest - _ROUNDER), float32)
    square = f * f
    sin = fma(fma(fma(square, _SIN[3], _SIN[2]), square, _SIN[1]), square, _SIN[0]) * f
    cos = fma(fma(fma(square, _COS[3], _COS[2]), square, _COS[1]), square, _COS[0])
    cos = fma(cos, square, 1.0)
    quadrant = convert(nearest, int32)
    upright = (quadrant & 1) == 0
    ahead = (quadrant & 2) == 0
    return (
        where(upright, cos, sin * -1.0) * where(ahead, cos_scale, -cos_scale),
        where(upright, sin, cos) * where(ahead, sin_scale, -sin_scale),
    )


@helper
def plain_nan(vector: Any) -> Any:
    """Only the plain NaN is sure to survive SPLIT's rounding."""
    return where(vector == vector, vector, np.nan)


class RotarySlice(NamedTuple):
    """How a kernel reads and writes the rotated channels."""

    form: str
    width: int
    interleaved: bool
    gathered: bool
    """The input's even channels come first in the tables' order, and then its odd ones."""
    scattered: bool
    """So do the output's."""

    def pairs(self) -> tuple[Lanes, Lanes]:
        """The first and the second table channel of each pair."""
        channels, half = tuple(range(self.width)), self.width // 2
        if self.interleaved:
            return channels[::2], channels[1::2]
        return channels[:half], channels[half:]

    def channels(self, reordered: bool) -> Lanes:
        """The table channel of each lane of a loaded or stored vector."""
        channel = inverse(lane_order(SPLIT if reordered else "", self.width))
        return tuple(channel[at] for at in lane_order(self.form, self.width))

    def operands(self, reordered: bool) -> tuple[Lanes, Lanes]:
        """For each output lane, the lanes of a vector that hold its own value and its partner."""
        firsts, seconds = self.pairs()
        partner = dict(zip(firsts + seconds, seconds + firsts, strict=True))
        lane, outputs = inverse(self.channels(reordered)), self.channels(self.scattered)
        return tuple(lane[k] for k in outputs), tuple(lane[partner[k]] for k in outputs)

    def signs(self) -> Lanes:
        """The sign of each output lane's partner in R(x)."""
        firsts = set(self.pairs()[0])
        return tuple(-1 if k in firsts else 1 for k in self.channels(self.scattered))


def lane_order(form: str, width: int) -> Lanes:
    """The place in memory of each lane of a vector."""
    plain = tuple(range(width))
    return plain[::2] + plain[1::2] if form.startswith(SPLIT) else plain


def inverse(lanes: Iterable[int]) -> Lanes:
    """The permutation that undoes `lanes`."""
    return tuple(place for place, _ in sorted(enumerate(lanes), key=lambda item: item[1]))


@functools.cache
def table_kernel(rotary: RotarySlice, table_forms: tuple[str, ...], per_pair: bool) -> Kernel:
    """Fills a slot with cos and signed sin, so that `y = own·cos + partner·sin` in either pass."""
    width, pairs, outputs = rotary.width, rotary.width // 2, rotary.channels(rotary.scattered)
    from_angles, cos_form, sin_form = len(table_forms) == 1, table_forms[0], table_forms[-1]
    signs, swap = rotary.signs(), rotary.operands(rotary.scattered)[1]
    columns, sin_offset = pairs if per_pair else width, 4 * width
    column = (
        tuple(k % pairs for k in inverse(sum(rotary.pairs(), ()))) if per_pair else range(width)
    )
    lanes = tuple(column[k] for k in outputs)
    # Angles are shuffled into the output's order, which mostly leaves none to do for cos and sin.
    leading = [j for j in range(width) if signs[j] < 0]
    places = inverse(leading + [swap[j] for j in leading])
    padding = (0,) * (-pairs % _ANGLE_BLOCK)
    firsts = tuple(lanes[j] for j in leading) + padding
    seconds = tuple(lanes[swap[j]] for j in leading) + padding
    run_bytes = 4 * len(firsts)
    buffer_bytes = 4 * run_bytes

    def prepare(address: int, slot: int, cos_at: int, sin_at: int) -> None:
        job = as_record(address, JOB)
        if from_angles:
            angles, first = load(cos_at, cos_form, columns), scratch(buffer_bytes)
            one, other = take(angles, firsts), take(angles, seconds)
            store(first, "float32", one)
            second = first
            if not every(one == other):
                second = first + run_bytes
                store(second, "float32", other)
            at = first
            while at < second + 2 * job.width:  # With a constant bound, LLVM unrolls and spills.
                block = plain_nan(load(at, "float32", _ANGLE_BLOCK))
                cosines, sines = cos_sin(block, job.cos_scale, job.sin_scale)
                store(at, "float32", cosines)
                store(at + 2 * run_bytes, "float32", sines)
                at += 4 * _ANGLE_BLOCK
            cos = take(join(load(first, "float32", pairs), load(second, "float32", pairs)), places)
            first, second = first + 2 * run_bytes, second + 2 * run_bytes
            sin = take(join(load(first, "float32", pairs), load(second, "float32", pairs)), places)
        else:
            cos = take(plain_nan(load(cos_at, cos_form, columns)) * job.cos_scale, lanes)
            sin = take(plain_nan(load(sin_at, sin_form, columns)) * job.sin_scale, lanes)
        store(slot, "float32", cos)
        sin = sin * constant(signs)
        if job.backward:  # The transpose takes the partner's entry of sin, with the partner's sign.
            store(slot + sin_offset, "float32", take(sin, swap))
        else:
            store(slot + sin_offset, "float32", sin)

    return compile_kernel(prepare, (rotary, table_forms, per_pair), PREPARE_SIGNATURE)
