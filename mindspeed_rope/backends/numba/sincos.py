"""Cosine and sine of a vector of angles.

Kernels take them from the angles on every call. That costs less than reading two prepared tables
and proving that they are not stale.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import float32, float64, int32
from numpy.polynomial import Chebyshev, Polynomial

from .launcher import helper
from .simd import convert, fma, where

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
