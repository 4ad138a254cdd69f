"""Replace a matched rotation: find its input and its tables, and call the operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.rope import Rotation, rotate
from ..ops.rope.operations import ROPE
from ..ops.rope.spec import Options
from ..runtime.settings import current
from . import nodes, terms, views
from .nodes import Size, known_same, same, same_shape, value
from .site import Mismatch, Site, Unfit
from .views import Channels


class Input(NamedTuple):
    """`base.reshape(*leading, width)[..., start : start + size]`."""

    base: Node
    start: Size
    size: Size
    width: Size


def fuse_rotation(site: Site, interleaved: bool) -> None:
    """The leaves are named as in patterns.py."""
    leaves = site.leaves
    shape = _rotary_shape(site)
    found = _find_input(site, interleaved, leaves.get("tail"))
    if found is None:
        raise Mismatch
    tables = [site.uncast(leaves[label]) for label in ("cos", "sin", "freqs") if label in leaves]
    table_shape = shape if "x" in leaves else (*shape[:-1], shape[-1] // 2)
    if not all(nodes.broadcasts(value(table).shape, table_shape) for table in tables):
        raise Unfit("its tables do not broadcast to the input")
    if not site.forced and all(known_same(value(t).numel(), table_shape[-1]) for t in tables):
        raise Unfit("it rotates one position, where calling a kernel costs more than the work")
    if "tail" not in leaves:
        found = _with_tail(site, interleaved) or found

    like = leaves["pairs" if "pairs" in leaves else "a"]
    result, (dtype, _) = value(site.result), site.follow()
    rank, is_wide = len(shape), "x" in leaves
    if result.dim() not in (rank, rank + 1) or not same_shape(result.shape[: rank - 1], shape[:-1]):
        raise Unfit("its result has another shape than its input")
    # The kernel's output is contiguous, so it gets the axes in the order of the result's memory.
    order = [*sorted(range(rank - 1), key=lambda axis: -nodes.hint(result.stride(axis))), rank - 1]
    working = torch.promote_types(value(found.base).dtype, dtype)
    if current().rounding == "eager":
        working = torch.promote_types(working, result.dtype)
    cut = None if same(found.size, found.width) else (int(found.start), int(found.size))
    rotation = Rotation(interleaved=interleaved)

    def fused(base: Tensor, like: Tensor, *given: Tensor) -> Tensor:
        x = _reshape_rows(base, like.shape[: rank - 1])
        x = x if cut is None else x.narrow(-1, *cut)
        if given[0].is_complex():
            given = torch.view_as_real(given[0].resolve_conj()).unbind(-1)
        x, *both = (t[(None,) * (rank - t.dim())].permute(order) for t in (x, *given))
        if working != torch.float64:
            both = [t.float() if t.dtype == torch.float64 else t for t in both]
        cos, sin = both if is_wide else (_widen(table, interleaved) for table in both)
        x = x.to(working)
        x4, cos4, sin4 = map(_four_axes, (x, cos, sin))
        site.require_kernel(ROPE, Options(rotation), (x4, None, None, cos4, sin4, *[None] * 5))
        y = rotate(x, (cos, sin), rotation).to(dtype)
        y = y.permute([order.index(axis) for axis in range(rank)])
        if result.dim() > rank:
            y = y.unflatten(-1, (-1, 2) if interleaved else (2, -1))
        return y

    site.replace(fused, [found.base, like, *tables])


def _rotary_shape(site: Site) -> tuple[Size, ...]:
    """The shape of the channels that rotate, which every operand must agree on."""
    leaves = {label: value(node) for label, node in site.leaves.items()}
    if any(leaf.dim() == 0 for leaf in leaves.values()):
        raise Mismatch
    half = leaves["pairs"].shape[:-1] if "pairs" in leaves else leaves["a"].shape
    if not half or known_same(half[-1], 0):
        raise Mismatch
    shape = (*half[:-1], 2 * half[-1])
    for label, needed in (("b", half), ("x", shape), ("turned", shape)):
        if label in leaves and not same_shape(leaves[label].shape, needed):
            raise Mismatch
    return shape


def _find_input(site: Site, interleaved: bool, tail: Node | None) -> Input | None:
    """The tensor of which the operands are the right channels, in its narrowest dtype."""
    parts: dict[str, Node] = {
        label: site.leaves[label] for label in ("a", "b", "x", "pairs") if label in site.leaves
    }
    leading = _rotary_shape(site)[:-1]
    if tail is not None:
        if not (nodes.is_float(tail) and same_shape(value(tail).shape[:-1], leading)):
            return None
        parts["tail"] = tail
    chains = {label: site.ancestry(node) for label, node in parts.items()}
    first = next(iter(chains.values()))
    shared = [n for n in first if nodes.is_plain(n) and all(n in c for c in chains.values())]
    for base in sorted(shared, key=lambda node: value(node).itemsize):
        places = {}
        for label, chain in chains.items():
            last: Callable = (lambda t: t.flatten(-2)) if label == "pairs" else (lambda t: t)
            view = views.replay(value(base), chain[: chain.index(base)][::-1], last)
            if place := views.channels(view, value(base)):
                places[label] = place
        if len(places) == len(chains) and (span := _span(places, interleaved)):
            return Input(base, *span)
    return None


def _span(places: dict[str, Channels], interleaved: bool) -> tuple[Size, Size, Size] | None:
    """The start, size and row width of the one run of channels that the operands make up."""
    if "pairs" in places:
        start, _, size, width = places["pairs"]
    elif views.is_pairing(places["a"], places["b"], interleaved):
        start, size, width = places["a"].start, 2 * places["a"].count, places["a"].width
    else:
        return None
    for label, offset in (("pairs", 0), ("x", 0), ("tail", size)):
        place = places.get(label)
        if place and not (same(place.start, start + offset) and same(place.step, 1)):
            return None
    size = size + places["tail"].count if "tail" in places else size
    return (start, size, width) if nodes.hint(start + size) <= nodes.hint(width) else None


def _with_tail(site: Site, interleaved: bool) -> Input | None:
    """Partial rotary: take in a `cat` that puts the unrotated channels back."""
    dtype, last = site.follow()
    user = site.next_use(last)
    parts = terms.joined(user, "cat", -1) if user else None
    if not (user and parts and len(parts) == 2 and parts[0] is last):
        return None
    if value(user).dtype != dtype or not same_shape(value(last).shape, _rotary_shape(site)):
        return None
    found = _find_input(site, interleaved, parts[1])
    if found:
        site.absorb(last, user)
    return found


def _reshape_rows(base: Tensor, leading: torch.Size) -> Tensor:
    if base.dim() == len(leading) + 1 and all(map(known_same, base.shape[:-1], leading)):
        return base
    return base.reshape(*leading, -1)


def _widen(table: Tensor, interleaved: bool) -> Tensor:
    """From one entry a pair to one a channel.

    Inductor stores a stack once for all its users, but would repeat an `expand` for each.
    """
    # Autocast on CPU refuses to stack the 16-bit dtype that is not its own.
    table = table.to(torch.promote_types(table.dtype, torch.float32))
    return torch.stack((table, table), -1 if interleaved else -2).flatten(-2)


def _four_axes(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())].flatten(0, -4)
