"""Cosine and sine in device code.

`tl.sin` keeps a table in local memory for large angles, which long contexts reach, and the
hardware's approximation is wrong there. Both ways here first reduce the angle, with no branch.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra import libdevice

from .launcher import INTERPRETED, widen

_QUARTERS_PER_RADIAN = constexpr(2 / math.pi)
# Adding this to a float64 rounds it to a whole number, which lands in the low bits.
_ROUNDER = constexpr(1.5 * 2.0**52)
# 2π as the sum of two fp32 values.
_TAU_HIGH, _TAU_LOW = constexpr(6.2831854820251465), constexpr(-1.7484556025237907e-07)


@triton.constexpr_function
def _taylor(power: int) -> float:
    """The coefficient of f**power in cos or sin of f quarter turns."""
    return (-1) ** (power // 2) * (math.pi / 2) ** power / math.factorial(power)


@triton.jit
def _series(square: tensor, LOWEST: constexpr) -> tensor:
    total = square * _taylor(LOWEST + 8) + _taylor(LOWEST + 6)
    for term in tl.static_range(2, -1, -1):
        total = total * square + _taylor(LOWEST + 2 * term)
    return total


@triton.jit
def cos_sin(angle: tensor, FAST: constexpr) -> tl.tuple:
    """In fp32. `FAST` is for NVIDIA's GPUs, and for results that are rounded to 16 bits."""
    if angle.dtype == tl.float64:
        cos, sin = _precise(angle)
    else:
        cos, sin = _fast(widen(angle)) if FAST else _precise(widen(angle))
    return cos, sin


@triton.jit
def _fast(angle: tensor) -> tl.tuple:
    """The hardware's own, within 8e-7 of the true values up to 1e7 radians and 1.4e-6 up to 1e8."""
    periods = angle * (1 / _TAU_HIGH)
    if INTERPRETED:  # It lacks libdevice, and its fma rounds twice.
        whole = tl.floor(periods.to(tl.float64) + 0.5)
        rest = ((angle - whole * _TAU_HIGH).to(tl.float32) - whole * _TAU_LOW).to(tl.float32)
        cos, sin = tl.cos(rest), tl.sin(rest)
    else:
        whole = libdevice.rint(periods)
        rest = tl.fma(whole, -_TAU_LOW, tl.fma(whole, -_TAU_HIGH, angle))
        cos, sin = libdevice.fast_cosf(rest), libdevice.fast_sinf(rest)
    return cos, sin


@triton.jit
def _precise(angle: tensor) -> tl.tuple:
    """Reduced in float64: within 1.5e-7 of the true values up to 1e8 radians, and exact at 0."""
    quarters = angle.to(tl.float64) * _QUARTERS_PER_RADIAN
    nearest = quarters + _ROUNDER
    f = (quarters - (nearest - _ROUNDER)).to(tl.float32)
    cos, sin = _series(f * f, 0), _series(f * f, 1) * f
    quadrant = nearest.to(tl.int64, bitcast=True).to(tl.int32)
    upright = (quadrant & 1) == 0
    sign = tl.where((quadrant & 2) == 0, 1.0, -1.0)
    return tl.where(upright, cos, sin * -1.0) * sign, tl.where(upright, sin, cos) * sign
