"""Cosine and sine in device code.

`tl.sin` keeps a table in local memory for large angles, which long contexts reach, and the
hardware's approximation is wrong there. A reduction in float64 has neither fault, and no branch.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .launcher import widen

_QUARTERS_PER_RADIAN = constexpr(2 / math.pi)
# Adding this to a float64 rounds it to a whole number, which lands in the low bits.
_ROUNDER = constexpr(1.5 * 2.0**52)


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
def cos_sin(angle: tensor) -> tl.tuple:
    """In fp32, within 1.5e-7 of the true values up to 1e8 radians, and exact at 0."""
    if angle.dtype != tl.float64:
        angle = widen(angle)
    quarters = angle.to(tl.float64) * _QUARTERS_PER_RADIAN
    nearest = quarters + _ROUNDER
    f = (quarters - (nearest - _ROUNDER)).to(tl.float32)
    cos, sin = _series(f * f, 0), _series(f * f, 1) * f
    quadrant = nearest.to(tl.int64, bitcast=True).to(tl.int32)
    upright = (quadrant & 1) == 0
    sign = tl.where((quadrant & 2) == 0, 1.0, -1.0)
    return tl.where(upright, cos, sin * -1.0) * sign, tl.where(upright, sin, cos) * sign
