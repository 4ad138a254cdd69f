"""Results that are computed later, so that one kernel can do them together with what follows.

`deferral` makes sure that only the functions of this package ever see one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor


class Pending:
    value: Any = None

    def compute(self) -> Any:
        """The result, by the model's own code."""
        raise NotImplementedError


def force(item: Any) -> Any:
    """The result of a `Pending`. Anything else is its own result."""
    if not isinstance(item, Pending):
        return item
    if item.value is None:
        item.value = item.compute()
    return item.value


class Residual(Pending):
    """`x + gate * branch`, which has x's shape and dtype."""

    def __init__(self, x: Tensor, branch: Tensor, gate: Tensor, compute: Any) -> None:
        self.x, self.branch, self.gate, self._compute = x, branch, gate, compute

    def compute(self) -> Tensor:
        return self._compute(self.x, self.branch, self.gate)


class Normalized(Pending):
    """`module(source)`, or `module(source.float())` if `widened`. `x` has the source's layout.

    `norm` has the fields of a `HeadNorm`, and `plan` is a `NormPlan`.
    """

    head_axis = 0
    """If a view has cut the norm's rows into heads, their (negative) axis."""

    def __init__(
        self, module: Any, source: Any, widened: bool, x: Tensor, norm: Any, plan: Any
    ) -> None:
        self.module, self.source, self.widened = module, source, widened
        self.x, self.norm, self.plan = x, norm, plan

    def compute(self) -> Any:
        x = force(self.source)
        return self.module(x.float() if self.widened else x)

    def is_open(self) -> bool:
        """Whether nobody has asked for the result, and could have changed it."""
        return self.value is None


class Viewed(Normalized):
    """A view of a norm's result. `x` is the same view of its input."""

    def __init__(self, of: Normalized, method: str, args: Any, x: Tensor, head_axis: int) -> None:
        self.of, self.method, self.args, self.head_axis = of, method, args, head_axis
        self.source, self.x, self.norm, self.plan = x, x, of.norm, of.plan

    def compute(self) -> Any:
        return getattr(force(self.of), self.method)(*self.args)

    def is_open(self) -> bool:
        return self.value is None and self.of.is_open()


class Joined(Pending):
    """Norms' results, concatenated along a (negative) axis of tokens."""

    def __init__(self, parts: Sequence[Normalized], axis: int) -> None:
        self.parts, self.axis = parts, axis
        self.sizes = [part.x.shape[axis] for part in parts]

    def compute(self) -> Tensor:
        return torch.cat([force(part) for part in self.parts], self.axis)


def is_plain_norm(item: Any) -> TypeGuard[Normalized]:
    """Whether a kernel may still normalize `item.x` in place of this."""
    plain = isinstance(item, Normalized) and type(item.source) is Tensor
    return plain and item.plan.keeps_order and item.is_open()


VIEWS = ("transpose", "unflatten", "view", "reshape")


def view(item: Any, method: str, *args: Any) -> Any:
    """`item.method(*args)`. Still pending if it keeps the norm's rows or cuts them into heads."""
    if type(item) is Tensor:
        return getattr(item, method)(*args)
    if is_plain_norm(item):
        x, head_axis = item.x, item.head_axis
        if method == "transpose":
            first, second = args[0] % x.ndim - x.ndim, args[1] % x.ndim - x.ndim
            if first != -1 and second != -1:
                head_axis = {first: second, second: first}.get(head_axis, head_axis)
                return Viewed(item, method, args, x.transpose(*args), head_axis)
        elif not head_axis and not isinstance(args[0], torch.dtype):
            y, width = (x.unflatten if method == "unflatten" else x.reshape)(*args), x.shape[-1]
            if y.shape[-1:] == (width,):
                return Viewed(item, method, args, y, 0)
            if y.shape[-2:].numel() == width:
                return Viewed(item, method, args, y, -2)
    return getattr(force(item), method)(*args)


def cat(parts: Sequence[Any], dim: int = 0) -> Any:
    """`torch.cat`, which stays pending if all its parts are."""
    if type(parts[0]) is not Tensor and all(
        is_plain_norm(part) and not part.head_axis for part in parts
    ):
        axis = dim - parts[0].x.ndim if dim >= 0 else dim
        kinds = {(p.x.shape[:axis], p.x.shape[axis + 1 :], p.plan.dtype, p.x.device) for p in parts}
        if axis < -1 and len(kinds) == 1:
            return Joined(parts, axis)
    return torch.cat([*map(force, parts)], dim)
