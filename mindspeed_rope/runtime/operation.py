"""What an operation is, and what it has in common with the back ends.

A call takes three steps:

1. `describe` checks the tensors' layouts and gives a `Call`. Its `spec` is free of token counts.
2. A back end's `plan_<operation>(spec)` compiles what that spec needs, once. It returns a function
   that binds a `Call` of that spec, with its sizes and strides, and gives a `Launch`.
3. The launch allocates the outputs and runs the kernel. A repeated call takes this step alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
Launch = Callable[..., Tensors]
"""Takes the operation's inputs, None included, and returns new contiguous tensors."""


def as_launch(function: Callable[..., Tensors], first: Any) -> Launch:
    """`function(first, *inputs)`, which is torch code, as a launch.

    Its results may be views, which autograd would not let anyone change in place.
    """
    return lambda *tensors: tuple([result.detach() for result in function(first, *tensors)])


class Declined(Exception):
    """A back end does not serve this spec (from a plan) or these sizes (from its binding)."""


class BuildFailed(Exception):
    """From a launch that compiles on demand: the kernel could not be built, and nothing has run."""


class Layout(NamedTuple):
    """A tensor without its memory. Under a tracer, sizes and strides may be symbolic."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def span(self) -> int:
        """Elements from the first to the last, or 0 if there are none."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return last + 1 if math.prod(self.shape) else 0


class Output(NamedTuple):
    """A new contiguous tensor on the inputs' device."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Call(Protocol):
    """What the runtime needs of a checked call. Each operation adds its sizes and strides."""

    @property
    def spec(self) -> Hashable: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def outputs(self) -> tuple[Output, ...]: ...
    @property
    def empty(self) -> bool:
        """There is nothing to compute, so no back end is asked."""

    @property
    def check(self) -> Callable[[Sequence[Any]], None] | None:
        """A check of the inputs' values, to be run before every launch."""


@dataclass(frozen=True, eq=False)
class Operation:
    """One computation, on a fixed list of optional tensors."""

    name: str
    """Of its operator, `mindspeed_rope::<name>`, and of the back ends' `plan_<name>`."""
    family: str
    """Which of a back end's modules has that function."""
    inputs: tuple[str, ...]
    options: Any
    """A NamedTuple of bool, int, float, str and such tuples. Callers may pass plain tuples."""
    describe: Callable[[Any, Sequence[Any]], Any]
    """From the options and each input's `Layout` or None, a `Call`. Raises for bad input."""
    reference: Callable[..., Tensors]
    """`reference(call, *inputs)`, in differentiable torch code. It is the `torch` back end."""
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    """`backward(options, backend, saved, needs, grads)` gives a gradient or None for each input.

    Without it, autograd differentiates the reference, which is how second derivatives are taken.
    """
    saves: Callable[[Any, tuple[bool, ...]], tuple[int, ...]] | None = None
    """From the options and which inputs need gradients, the inputs that `backward` reads."""
    eager: Callable[..., Tensors] | None = None
    """`eager(options, backend, *inputs)` takes the place of a call under `rounding="eager"`."""
    optional: bool = False
    """Where a back end declines, the reference serves, silently and whatever the settings say."""
