"""Find out which elements a chain of views selects, however it is spelled.

The chain is run again on a contiguous fake tensor. The offset and strides that come out name the
elements exactly, so chunk, split, slices, unbind and einops need no cases of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node, map_arg

from . import nodes
from .nodes import Size, known_same, name, same, source, value

RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "rearrange"}
_VIEWS = RESHAPES | {
    *("getitem", "narrow", "select", "chunk", "split", "tensor_split", "unbind"),
    *("squeeze", "unsqueeze", "transpose", "swapaxes", "swapdims", "movedim", "permute"),
}


class Channels(NamedTuple):
    """`base.reshape(*leading, width)[..., start::step][..., :count]`."""

    start: Size
    step: Size
    count: Size  # type: ignore[assignment]
    width: Size


def is_view(node: Any) -> bool:
    """Whether the node only selects or rearranges the elements of its first argument."""
    if name(node) not in _VIEWS or not isinstance(source(node), Node):
        return False
    if name(node) == "view":  # It can also reinterpret the bits.
        plain = nodes.is_plain(node) and not node.kwargs
        return plain and value(node).dtype == value(source(node)).dtype
    others = [value(other) for other in node.all_input_nodes if other is not source(node)]
    if name(node) == "getitem" and not isinstance(value(source(node)), Tensor):
        return is_view(source(node)) and isinstance(node.args[1], int)
    return name(node).endswith("_as") or not any(isinstance(v, Tensor) for v in others)


def keeps_all(node: Any) -> bool:
    """Whether the node rearranges all the elements of its first argument."""
    plain = is_view(node) and nodes.is_plain(node) and nodes.is_plain(source(node))
    return plain and same(value(node).numel(), value(source(node)).numel())


def keeps_order(node: Any) -> bool:
    """Whether the node is a reshape of its first argument."""
    found = replay(value(source(node)), [node]) if keeps_all(node) else None
    return found is not None and has_strides(found, contiguous_strides(found.shape))


def replay(base: Tensor, chain: Sequence[Node], last: Callable = lambda t: t) -> Tensor | None:
    """`last` of the chain's view of a contiguous tensor like `base`, or None if it is a copy."""
    found = probe = base.new_empty(base.shape)
    for node in chain:
        if nodes.is_cast(node):
            continue
        args, kwargs = map_arg(node.args[1:], value), map_arg(node.kwargs, value)
        # What was a view with the real strides may be none with these, and must not raise.
        target = {"view": "reshape", "view_as": "reshape_as"}.get(name(node), node.target)
        found = (getattr(Tensor, target) if isinstance(target, str) else target)(
            found, *args, **kwargs
        )
    found = last(found)
    return found if found.untyped_storage() is probe.untyped_storage() else None


def channels(view: Tensor | None, base: Tensor) -> Channels | None:
    """What a result of `replay` is, if it takes the same channels of each row of `base`."""
    if view is None or view.dim() == 0:
        return None
    leading, count = view.shape[:-1], view.shape[-1]
    rows = math.prod(leading)
    if known_same(rows, 0):
        return None
    aligned = base.dim() == view.dim() and all(map(known_same, base.shape[:-1], leading))
    width = base.shape[-1] if aligned else base.numel() // rows
    step = 1 if known_same(count, 1) else view.stride(-1)
    strides = (*contiguous_strides((*leading, width))[:-1], step)
    if not (has_strides(view, strides) and same(rows * width, base.numel())):
        return None
    return Channels(view.storage_offset(), step, count, width)


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def has_strides(tensor: Tensor, strides: Sequence[Size]) -> bool:
    """Whether the tensor has these strides on every axis where they matter."""
    axes = [
        (have, want)
        for size, have, want in zip(tensor.shape, tensor.stride(), strides, strict=True)
        if not known_same(size, 1)
    ]
    # Hints first, so that a mismatch on one axis leaves no guard on another.
    return all(nodes.hint(a) == nodes.hint(b) for a, b in axes) and all(same(*p) for p in axes)


def is_pairing(a: Channels, b: Channels, interleaved: bool) -> bool:
    """Whether `a` and `b` are the halves, or the even and odd channels, of one run of channels."""
    step, gap = (2, 1) if interleaved else (1, a.count)
    steps = known_same(a.count, 1) or (same(a.step, step) and same(b.step, step))
    return steps and same(a.count, b.count) and same(a.start + gap, b.start)
