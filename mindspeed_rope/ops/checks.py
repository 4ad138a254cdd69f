"""Argument checks that several entry points share. `name` is the caller's word for a value."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import ParametersInvalid

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def check_float(name: str, value: object, like: Tensor | None = None) -> None:
    """`value` is a float tensor, on the device of `like`."""
    if not isinstance(value, Tensor):
        raise ParametersInvalid(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in _FLOATS:
        raise ParametersInvalid(
            f"{name} has dtype {value.dtype}; it must be float16, bfloat16, float32 or float64"
        )
    if like is not None and value.device != like.device:
        raise ParametersInvalid(
            f"{name} is on device {value.device}; it must be on {like.device} with the input"
        )


def check_table(name: str, table: Tensor, x: Tensor, *, packed: bool = False) -> None:
    """A table has an even width that fits x's heads, and broadcasts to x's other axes.

    For `packed` input, the table's first axis is indexed and may have any length.
    """
    have, want = table.shape, x.shape
    if not 0 < len(have) <= len(want):
        raise ParametersInvalid(
            f"{name} has shape {list(have)}; it must have 1 to {len(want)} axes, to broadcast to "
            f"the input's {list(want)}"
        )
    if have[-1] % 2 or have[-1] > want[-1]:
        raise ParametersInvalid(
            f"{name} has width {have[-1]}; it must be even and at most the head size, {want[-1]}"
        )
    for axis in range(packed - len(have), -1):
        if have[axis] != want[axis] and have[axis] != 1:
            raise ParametersInvalid(
                f"{name} has shape {list(have)}, which does not broadcast to the input's "
                f"{list(want)}: its axis {len(have) + axis} must be {want[axis]} or 1"
            )
