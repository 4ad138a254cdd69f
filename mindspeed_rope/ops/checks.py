"""Argument checks that several entry points share. `name` is the caller's word for a value."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..errors import ParametersInvalid
from ..runtime.operation import Layout

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def surely(condition: bool | torch.SymBool) -> bool:
    """A comparison of sizes. One that a tracer cannot decide, as they depend on data, is false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes  # Slow to import, and loaded by any tracer.

    return getattr(symbolic_shapes, "guard_or_false", bool)(condition)  # Since torch 2.8.


def check_float(name: str, value: object, like: Tensor | Layout | None = None) -> None:
    """`value` is a float tensor, or the layout of one, on the device of `like`."""
    if not isinstance(value, (Tensor, Layout)):
        raise ParametersInvalid(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in _FLOATS:
        raise ParametersInvalid(
            f"{name} has dtype {value.dtype}; it must be float16, bfloat16, float32 or float64"
        )
    if like is not None:
        check_device(name, value, like)


def check_eps(eps: Any) -> None:
    if not isinstance(eps, (float, int, torch.SymFloat, Real)) or eps < 0 or eps != eps:
        raise ParametersInvalid(f"eps is {eps!r}; it must be a number, 0 or more")


def check_device(name: str, value: Tensor | Layout, like: Tensor | Layout) -> None:
    if value.device != like.device:
        raise ParametersInvalid(
            f"{name} is on device {value.device}; it must be on {like.device} with the input"
        )


def check_broadcast(name: str, have: Sequence[int], want: Sequence[int], skip: int = 0) -> None:
    """But for its last axis and its first `skip`, the shape `have` broadcasts to `want`."""
    if not 0 < len(have) <= len(want):
        raise ParametersInvalid(
            f"{name} has shape {list(have)}; it must have 1 to {len(want)} axes, to broadcast to "
            f"the input's {list(want)}"
        )
    for axis in range(skip - len(have), -1):
        if not (surely(have[axis] == 1) or have[axis] == want[axis]):
            raise ParametersInvalid(
                f"{name} has shape {list(have)}, which does not broadcast to the input's "
                f"{list(want)}: its axis {len(have) + axis} must be {want[axis]} or 1"
            )
