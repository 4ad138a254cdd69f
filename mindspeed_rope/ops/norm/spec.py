"""What the norm family computes, and a checked call of it.

    residual = x + gate * branch, rounded to x's dtype              (x, if there is no branch)
    y = (normalized(residual) * weight + bias) * (1 + scale) + shift

Backward computes the residual and its statistics again, so only inputs are saved.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...errors import ParametersInvalid
from ...runtime.operation import Declined, Layout, Output
from ..checks import check_eps, check_float, surely

KINDS = ("layer", "rms")
INPUTS = ("x", "branch", "gate", "weight", "bias", "scale", "shift")
BACKWARD_INPUTS = (*INPUTS, "grad_residual", "grad_y")
MODULATIONS = ("gate", "scale", "shift")
MAX_HIDDEN = 16384
"""The kernels keep a row in registers or on the stack."""


class Options(NamedTuple):
    kind: str
    """One of KINDS, or "none" for the residual alone."""
    eps: float
    shift_like: str
    """It is "x" if shift has x's shape, and "scale" if it is just like a scale per sample."""
    branch_has_x_dtype: bool
    """With these two, backward need not save a tensor only to learn its shape or dtype."""


class BackwardOptions(NamedTuple):
    forward: Options
    wanted: int
    """Bit i asks for the gradient of INPUTS[i]."""


class Strides(NamedTuple):
    """In elements, and 0 along an axis that is broadcast."""

    sample: int
    token: int
    channel: int


class Spec(NamedTuple):
    """All that a kernel may be compiled for."""

    kind: str
    hidden: int
    dtype: torch.dtype
    """Of x, and of both results."""
    dtypes: frozenset[torch.dtype]
    device: torch.device
    present: tuple[str, ...]
    per_token: tuple[str, ...]
    """The modulations that change from token to token."""


class Call(NamedTuple):
    spec: Spec
    eps: float
    batch: int
    tokens: int
    inputs: dict[str, Layout]
    results: dict[str, Output]
    """In order: "residual" and "y", or in a backward pass the gradients, as "dx" and so on."""

    @property
    def device(self) -> torch.device:
        return self.spec.device

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(self.results.values())

    @property
    def empty(self) -> bool:
        return self.batch * self.tokens * self.spec.hidden == 0

    @property
    def check(self) -> None:
        return None

    def summed(self) -> list[str]:
        """The results that are sums over tokens."""
        modulations = [f"d{name}" for name in MODULATIONS if name not in self.spec.per_token]
        return [name for name in self.results if name in ("dweight", "dbias", *modulations)]

    def strides(self, name: str) -> Strides:
        """Of an input or a result, seen as [B,S,H]."""
        if name in self.inputs:
            shape, strides = self.inputs[name].shape, self.inputs[name].strides
        elif name in self.results:
            shape = self.results[name].shape
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        else:
            return Strides(0, 0, 0)
        leading = [n if size > 1 else 0 for size, n in zip(shape[:-1], strides, strict=False)]
        sample, token = (*leading, 0, 0)[:2]
        return Strides(sample, token, strides[-1] if shape[-1] > 1 else 1)


def describe(options: Options, layouts: Sequence[Layout | None]) -> Call:
    if layouts[0] is None:
        raise ParametersInvalid("x is a NoneType; it must be a tensor")
    inputs = _by_name(layouts)
    x = inputs["x"]
    check_inputs(inputs)
    check_eps(options.eps)
    names = ["residual"] * ("branch" in inputs) + ["y"] * (options.kind != "none")
    return _call(options, x, inputs, dict.fromkeys(names, Output(x.shape, x.dtype)))


def describe_backward(options: BackwardOptions, layouts: Sequence[Layout | None]) -> Call:
    """A modulation that the samples share gets an fp32 gradient for each, which autograd sums."""
    inputs = _by_name(layouts)
    x = inputs.get("x") or inputs["grad_residual"]
    check_inputs({"x": x} | inputs)
    results, batch, known = {}, x.shape[0], {"shift": inputs.get("scale", x)} | inputs
    for index, name in enumerate(INPUTS):
        if options.wanted >> index & 1:
            shape, _, dtype, _ = known.get(name, x)
            if name in MODULATIONS and batch != 1 and (len(shape) == 1 or shape[0] == 1):
                shape = (batch, *(shape[1:] or shape))
                dtype = torch.promote_types(dtype, torch.float32)
            results[f"d{name}"] = Output(shape, dtype)
    return _call(options.forward, x, inputs, results)


def _by_name(layouts: Sequence[Layout | None]) -> dict[str, Layout]:
    return {name: found for name, found in zip(BACKWARD_INPUTS, layouts, strict=False) if found}


def _call(
    options: Options, x: Layout, inputs: dict[str, Layout], results: dict[str, Output]
) -> Call:
    batch, tokens, hidden = x.shape
    shapes = {name: inputs[name].shape for name in MODULATIONS if name in inputs}
    per_token = tuple(name for name, shape in shapes.items() if len(shape) == 3 and shape[1] != 1)
    dtypes = frozenset(layout.dtype for layout in inputs.values())
    spec = Spec(options.kind, hidden, x.dtype, dtypes, x.device, tuple(inputs), per_token)
    return Call(spec, options.eps, batch, tokens, inputs, results)


def check_inputs(inputs: dict[str, Layout]) -> None:
    """Tensors do as well as their layouts."""
    x = inputs["x"]
    check_float("x", x)
    if len(x.shape) != 3:
        raise ParametersInvalid(f"x has shape {list(x.shape)}; it must have 3 axes, [B,S,H]")
    for name, layout in inputs.items():
        check_float(name, layout, x)
        shape = tuple(layout.shape)
        if name in MODULATIONS:
            leading = [(shape[axis], x.shape[axis]) for axis in range(min(len(shape) - 1, 2))]
            fits = 0 < len(shape) <= 3 and shape[-1] == x.shape[2]
            if not (fits and all(surely(size == 1) or size == full for size, full in leading)):
                raise ParametersInvalid(
                    f"{name} has shape {list(shape)}; it must be [H], [B,H] or [B,S,H] for x's "
                    f"{list(x.shape)}, where B and S may each be 1"
                )
        elif shape != (wanted := tuple(x.shape[2:] if name in ("weight", "bias") else x.shape)):
            raise ParametersInvalid(f"{name} has shape {list(shape)}; it must be {list(wanted)}")


def check_kernel_limits(spec: Spec) -> None:
    if torch.float64 in spec.dtypes:
        raise Declined(f"it has no {torch.float64} kernel")
    if spec.hidden > MAX_HIDDEN:
        raise Declined(f"its limit is a hidden size of {MAX_HIDDEN}")
