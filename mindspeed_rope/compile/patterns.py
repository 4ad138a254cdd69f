"""The patterns: how each is written, what replaces it, and on which devices that pays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .nodes import is_float, is_plain, value
from .norm import fuse_norm
from .rotation import fuse_rotation
from .site import Site
from .terms import Call, Leaf, Reshaped, call, cat, stack, writes


class Pattern(NamedTuple):
    name: str
    devices: tuple[str, ...]
    """Where it is on by default."""
    forms: dict[Call, Callable[[Site], None]]
    """Each formula, and the function that checks and replaces a match of it."""


# On CUDA, Inductor fuses real arithmetic into its neighbours (a QK norm, a residual sum) at the
# speed of memory, and an operator of ours would put a pass over the tensor between them.
_NOT_CUDA = ("cpu", "npu")

# Each pair of x's channels is (a, b). `tail` is the channels that partial rotary leaves alone.
x, a, b, tail, cos, sin = map(Leaf, ("x", "a", "b", "tail", "cos", "sin"))
new_a, new_b = a * cos - b * sin, a * sin + b * cos
halves = partial(fuse_rotation, interleaved=False)
adjacent = partial(fuse_rotation, interleaved=True)

HALF = Pattern(
    "half",
    _NOT_CUDA,
    {
        x * cos + cat(-b, a) * sin: halves,
        x * cos + Reshaped("turned", stack(-b, a, dim=-2)) * sin: halves,
        cat(new_a, new_b): halves,
        cat(new_a, new_b, tail): halves,
        stack(new_a, new_b, dim=-2): halves,
    },
)

INTERLEAVED = Pattern(
    "interleaved",
    _NOT_CUDA,
    {
        x * cos + Reshaped("turned", stack(-b, a, dim=-1)) * sin: adjacent,
        stack(new_a, new_b, dim=-1): adjacent,
    },
)

as_real, as_complex = call("view_as_real", "input"), call("view_as_complex", "input")
freqs = Leaf("freqs", lambda t: is_plain(t) and value(t).is_complex())

COMPLEX = Pattern(
    "complex",
    ("cpu", "cuda", "npu"),
    {as_real(as_complex(Leaf("pairs")) * freqs): adjacent},
)

STRIDED_WRITES = Pattern(
    "strided_writes",
    _NOT_CUDA,
    {
        writes(new_a, new_b, interleaved=True): adjacent,
        writes(new_a, new_b, interleaved=False): halves,
    },
)

layer_norm = call("layer_norm", "input", "normalized_shape", weight=None, bias=None, eps=1e-5)
addcmul = call("addcmul", "input", "tensor1", "tensor2")
weight, bias = (Leaf(label, lambda t: t is None or is_float(t)) for label in ("weight", "bias"))
axes, eps = (Leaf(label, lambda t: not is_plain(t)) for label in ("axes", "eps"))
one = Leaf("one", lambda number: isinstance(number, (int, float)) and number == 1)
normed, shift = layer_norm(x, axes, weight, bias, eps), Leaf("shift")
gain = Reshaped("gain", one + Leaf("scale"))

ADALAYERNORM = Pattern(
    "adalayernorm",
    _NOT_CUDA,
    {
        normed * gain + shift: fuse_norm,
        addcmul(shift, normed, gain): fuse_norm,
        addcmul(shift, gain, normed): fuse_norm,
    },
)

PATTERNS = (HALF, INTERLEAVED, COMPLEX, STRIDED_WRITES, ADALAYERNORM)
