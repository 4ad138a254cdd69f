"""The patterns: how each is written, what replaces it, and on which devices that pays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import rotation_forms as spellings
from .nodes import is_float, is_plain, same, value
from .norm import fuse_modulated, fuse_residual, fuse_residual_norm
from .norm_forms import GATED_SUMS, LAYER_NORMS, NORMS, RMS_NORMS, addcmul
from .rotation import fuse_rotation
from .site import Site
from .terms import Call, Leaf, Reshaped, adds_to_halves, call, cat, stack, writes

Fuse = Callable[[Site, str], None]


class Pattern(NamedTuple):
    name: str
    devices: tuple[str, ...]
    """Where it is on by default. On CUDA, a match must also pass `Site.require_alone`."""
    forms: dict[Call, Fuse]
    """Each formula, and the function that checks and replaces a match of it."""


def _rotation(spelling: spellings.Spelling) -> Fuse:
    return partial(fuse_rotation, spelling=spelling)


def _modulated(norms: tuple[Call, ...], *forms: Call) -> dict[Call, Fuse]:
    return dict.fromkeys(forms, partial(fuse_modulated, forms=norms))


def _is_column(argument: object) -> bool:
    return is_float(argument) and value(argument).dim() > 0 and same(value(argument).shape[-1], 2)


_OWN_KERNELS = ("cpu", "cuda")
# The NPU's operators do a lone rotation or an AdaLayerNorm. A larger region is several calls there.
_ALL = (*_OWN_KERNELS, "npu")

# Each pair of x's channels is (a, b). `tail` is the channels that partial rotary leaves alone.
x, a, b, pairs, tail, cos, sin = map(Leaf, ("x", "a", "b", "pairs", "tail", "cos", "sin"))
new_a, new_b = a * cos - b * sin, a * sin + b * cos

HALF = Pattern(
    "half",
    _ALL,
    {
        x * cos + cat(-b, a) * sin: _rotation(spellings.HALVES),
        x * cos + Reshaped("turned", stack(-b, a, dim=-2)) * sin: _rotation(spellings.HALVES),
        cat(new_a, new_b): _rotation(spellings.HALVES_BY_PAIR),
        cat(new_a, new_b, tail): _rotation(spellings.HALVES_BY_PAIR),
        stack(new_a, new_b, dim=-2): _rotation(spellings.HALVES_BY_PAIR),
    },
)

INTERLEAVED = Pattern(
    "interleaved",
    _ALL,
    {
        x * cos + Reshaped("turned", stack(-b, a, dim=-1)) * sin: _rotation(spellings.ADJACENT),
        stack(new_a, new_b, dim=-1): _rotation(spellings.ADJACENT_BY_PAIR),
        cat(new_a, new_b): _rotation(spellings.ADJACENT_TO_HALVES),
    },
)

as_real, as_complex = call("view_as_real", "input"), call("view_as_complex", "input")
freqs = Leaf("freqs", lambda t: is_plain(t) and value(t).is_complex())

COMPLEX = Pattern(
    "complex", _ALL, {as_real(as_complex(pairs) * freqs): _rotation(spellings.COMPLEX_PAIRS)}
)

STRIDED_WRITES = Pattern(
    "strided_writes",
    _ALL,
    {
        writes(new_a, new_b, interleaved=True): _rotation(spellings.ADJACENT_BY_PAIR),
        writes(new_a, new_b, interleaved=False): _rotation(spellings.HALVES_BY_PAIR),
        adds_to_halves(pairs * cos, (-sin, b), (sin, a)): _rotation(spellings.STACKED_HALVES),
    },
)

left, right = Leaf("left", _is_column), Leaf("right", _is_column)

MATRIX = Pattern("matrix", _ALL, {left * a + right * b: _rotation(spellings.MATRICES)})

# A rotation looks for the norm before it, so this has no formula of its own.
QK_NORM = Pattern("qk_norm", _OWN_KERNELS, {})

one = Leaf("one", lambda number: isinstance(number, (int, float)) and number == 1)
normed, shift, gain = Leaf("normed"), Leaf("shift"), Reshaped("gain", one + Leaf("scale"))
shifted = normed * gain + shift, addcmul(shift, normed, gain), addcmul(shift, gain, normed)

ADALAYERNORM = Pattern("adalayernorm", _ALL, _modulated(LAYER_NORMS, *shifted))
ADARMSNORM = Pattern("adarmsnorm", _OWN_KERNELS, _modulated(RMS_NORMS, *shifted, normed * gain))

# A modulated norm looks for the sum before it too. These formulas are for the other norms.
RESIDUAL_NORM = Pattern("residual_norm", _OWN_KERNELS, dict.fromkeys(NORMS, fuse_residual_norm))
# Inductor's one elementwise loop for this already runs at the speed of memory.
GATED_RESIDUAL = Pattern("gated_residual", (), dict.fromkeys(GATED_SUMS, fuse_residual))

PATTERNS = (
    *(STRIDED_WRITES, HALF, INTERLEAVED, COMPLEX, MATRIX, QK_NORM),
    *(ADALAYERNORM, ADARMSNORM, RESIDUAL_NORM, GATED_RESIDUAL),
)
"""In the order in which they are applied. Writes go first, since no match can span one."""
