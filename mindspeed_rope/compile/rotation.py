"""Replace a matched rotation: find its input, its tables and any norm, and call the operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.rope import HeadNorm, Norm, rotate, rotate_qk
from ..ops.rope.describe import MAX_AXES
from ..runtime.settings import current
from . import nodes, norm_forms, terms, views
from .nodes import Size, known_same, same, same_shape, value
from .norm_forms import FoundNorm
from .rotation_forms import TABLES, Spelling, widened
from .site import Mismatch, Site, Unfit, attempt
from .views import Channels

Shape = tuple[Size, ...]


class Input(NamedTuple):
    """`base.reshape(*leading, width)[..., start : start + size]`."""

    base: Node
    start: Size
    size: Size
    width: Size
    steps: list[Node]
    """The views and casts from `base` to the formula's operands."""


class Heads(NamedTuple):
    """How a norm's rows become the rotation's."""

    norm: FoundNorm
    order: list[int]
    """The rotation's leading axes, in the order that they have in the norm's input."""
    axis: int | None
    """The one whose heads are normalized together."""


def fuse_rotation(site: Site, pattern: str, spelling: Spelling) -> None:
    """The leaves are named as in patterns.py."""
    leaves, rotation = site.leaves, spelling.rotation
    shape = _rotary_shape(site, spelling)
    found = _find_input(site, spelling, leaves.get("tail"))
    if found is None:
        raise Mismatch
    tables = spelling.tables(*map(value, _tables(site)))
    site.claim(pattern)
    table_shape = (*shape[:-1], shape[-1] // (1 + rotation.per_pair))
    if not all(nodes.broadcasts(table.shape, table_shape) for table in tables):
        raise Unfit("its tables do not broadcast to the input")
    if not site.forced and all(known_same(t.numel(), table_shape[-1]) for t in tables):
        raise Unfit("it rotates one position, where calling a kernel costs more than the work")
    if current().rounding == "eager" and not spelling.rounds_products:
        raise Unfit('it does not round as rounding="eager" does')
    if "tail" not in leaves:
        found = _with_tail(site, spelling) or found
    result, rank = value(site.result), len(shape)
    if result.dim() not in (rank, rank + 1) or not same_shape(result.shape[: rank - 1], shape[:-1]):
        raise Unfit("its result has another shape than its input")

    with attempt("qk_norm", site.anchor):
        wider, heads = _with_norm(site, found, shape[:-1], tables)
        if "freqs" not in leaves:
            wider.require_alone([heads.norm.x])
        return _replace(wider, spelling, found, heads)
    if "freqs" not in leaves:  # Inductor generates no code for complex numbers, so fuses none.
        site.require_alone([found.base])
    elif not site.forced and site.device != "npu" and _is_one_pass(site, found, shape):
        raise Unfit("torch's complex product is one pass over memory in this dtype")
    _replace(site, spelling, found, None)


def _is_one_pass(site: Site, found: Input, shape: Shape) -> bool:
    """Whether a complex product has no cast or tail that a kernel could take in."""
    dtypes = {value(found.base).dtype, value(site.result).dtype, site.follow()[0]}
    return len(dtypes) == 1 and same(found.size, shape[-1])


def _tables(site: Site) -> list[Node]:
    return [site.uncast(site.leaves[label]) for label in TABLES if label in site.leaves]


def _is_learned(site: Site) -> bool:
    return value(site.result).requires_grad and any(value(t).requires_grad for t in _tables(site))


def _replace(site: Site, spelling: Spelling, found: Input, heads: Heads | None) -> None:
    result, (dtype, _) = value(site.result), site.follow()
    rank, rotation = len(_rotary_shape(site, spelling)), spelling.rotation
    # The kernel's output is contiguous, so it gets the axes in the order of the result's memory.
    order = [*_memory_order(result, rank - 1), rank - 1]
    base = heads.norm.x if heads else found.base
    working = torch.promote_types(value(base).dtype, dtype)
    if current().rounding == "eager":
        working = torch.promote_types(working, result.dtype)
    cut = None if same(found.size, found.width) else (int(found.start), int(found.size))
    # The kernel that sums the tables' gradients takes an entry a channel.
    widen = rotation.per_pair and _is_learned(site)
    rotation = rotation._replace(per_pair=False) if widen else rotation

    def fused(base: Tensor, like: Tensor, weight: Any, bias: Any, *given: Tensor) -> list[Tensor]:
        x = _rows(base, like.shape[: rank - 1], heads.order if heads else range(rank - 1))
        x = x if cut is None else x.narrow(-1, *cut)
        x, *tables = (
            t[(None,) * (rank - t.dim())].permute(order) for t in (x, *spelling.tables(*given))
        )
        if working != torch.float64:
            tables = [t.float() if t.dtype == torch.float64 else t for t in tables]
        tables = [widened(t, rotation.interleaved) for t in tables] if widen else tables
        if heads:
            norm = Norm(heads.norm.kind, heads.norm.eps, across_heads=heads.axis is not None)
            affine = (None if t is None else t.contiguous() for t in (weight, bias))
            axis = 0 if heads.axis is None else order.index(heads.axis) - rank
            q_norm = HeadNorm(norm, *affine)
            (y,) = rotate_qk(x.to(working), None, tables, rotation, None, q_norm, head_axis=axis)
        else:
            y = rotate(x.to(working), tables, rotation)
        y = y.to(dtype).permute([order.index(axis) for axis in range(rank)])
        if result.dim() > rank:
            y = y.unflatten(-1, (-1, 2) if rotation.interleaved else (2, -1))
        return [y]

    like = site.leaves["a" if "a" in site.leaves else "pairs"]
    affine = (heads.norm.weight, heads.norm.bias) if heads else (None, None)
    site.replace(fused, [base, like, *affine, *_tables(site)])


def _memory_order(tensor: Tensor, axes: int) -> list[int]:
    """The first axes, outermost first. A lone key head goes where the query's heads are."""
    steps = [(-nodes.hint(tensor.stride(a)), known_same(tensor.shape[a], 1)) for a in range(axes)]
    return sorted(range(axes), key=steps.__getitem__)


def _rows(base: Tensor, leading: Sequence[Size], order: Sequence[int]) -> Tensor:
    """`base` with these leading axes, which its elements run through in this order."""
    sizes = [leading[axis] for axis in order]
    if base.dim() != len(sizes) + 1 or not all(map(known_same, base.shape[:-1], sizes)):
        base = base.reshape(*sizes, -1)
    return base.permute(*map(order.index, range(len(order))), len(order))


def _channels(label: str, operand: Tensor, spelling: Spelling) -> Tensor:
    """An operand with all its channels along the last axis."""
    if spelling.pair_axis is None or label == "tail":
        return operand
    members = 2 if label == "pairs" else 1
    if operand.dim() < 2 or not same(operand.shape[spelling.pair_axis], members):
        raise Mismatch
    return operand.flatten(-2) if label == "pairs" else operand.squeeze(spelling.pair_axis)


def _rotary_shape(site: Site, spelling: Spelling) -> Shape:
    """The shape of the channels that rotate, which every operand must agree on."""
    shapes = []
    for label in ("pairs", "a", "b", "x", "turned"):
        if label in site.leaves:
            shape = _channels(label, value(site.leaves[label]), spelling).shape
            if not shape or known_same(shape[-1], 0):
                raise Mismatch
            shapes.append((*shape[:-1], shape[-1] * (2 if label in ("a", "b") else 1)))
    if not all(same_shape(shape, shapes[0]) for shape in shapes):
        raise Mismatch
    return shapes[0]


def _find_input(site: Site, spelling: Spelling, tail: Node | None) -> Input | None:
    """The tensor of which the operands are the right channels, in its narrowest dtype."""
    parts: list[tuple[str, Node]] = [
        (label, site.leaves[label]) for label in ("a", "b", "x", "pairs") if label in site.leaves
    ]
    if tail is not None:
        leading = _rotary_shape(site, spelling)[:-1]
        if not (nodes.is_float(tail) and same_shape(value(tail).shape[:-1], leading)):
            return None
        parts.append(("tail", tail))
    chains = {label: site.ancestry(node) for label, node in parts}
    first = next(iter(chains.values()))
    shared = [n for n in first if nodes.is_plain(n) and all(n in c for c in chains.values())]
    adjacent = spelling.rotation.interleaved or spelling.rotation.mla_order
    for base in sorted(shared, key=lambda node: value(node).itemsize):
        places = {}
        for label, chain in chains.items():
            last = functools.partial(_channels, label, spelling=spelling)
            view = views.replay(value(base), chain[: chain.index(base)][::-1], last)
            if place := views.channels(view, value(base)):
                places[label] = place
        if len(places) == len(chains) and (span := _span(places, adjacent)):
            repeats = [site.ancestry(node) for label in chains for node in site.uses.get(label, ())]
            steps = [
                node for chain in (*chains.values(), *repeats) for node in chain if node > base
            ]
            return Input(base, *span, steps)
    return None


def _span(places: dict[str, Channels], interleaved: bool) -> tuple[Size, Size, Size] | None:
    """The start, size and row width of the one run of channels that the operands make up."""
    if "a" not in places:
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


def _with_tail(site: Site, spelling: Spelling) -> Input | None:
    """Partial rotary: take in a `cat` that puts the unrotated channels back."""
    dtype, last = site.follow(views.keeps_order)
    user = site.next_use(last)
    parts = terms.joined(user, "cat", -1) if user else None
    if not (user and parts and len(parts) == 2 and parts[0] is last):
        return None
    if value(user).dtype != dtype:
        return None
    if not same_shape(value(last).shape, _rotary_shape(site, spelling)):
        return None
    found = _find_input(site, spelling, parts[1])
    if found:
        site.absorb(last, user)
    return found


def _with_norm(
    site: Site, found: Input, leading: Shape, tables: Sequence[Tensor]
) -> tuple[Site, Heads]:
    """The site, extended over the norm of each head or of all heads that gives its input."""
    *between, normed = site.ancestry(found.base)
    site = norm_forms.with_norm(site, normed)
    site.nodes.update(between, found.steps)
    site.claim("qk_norm")
    norm = norm_forms.read_norm(site)
    if _is_learned(site) or len(leading) >= MAX_AXES:
        raise Unfit(f"its kernel takes fixed tables and at most {MAX_AXES} axes")
    rows = value(norm.x)
    view = views.replay(rows, between[::-1], lambda t: t.reshape(*leading, -1))
    if view is None or not (same(found.size, found.width) and same(view.numel(), rows.numel())):
        raise Unfit("only a part of the norm's result is rotated")
    order = _memory_order(view, len(leading))
    in_order = view.permute(*order, len(leading))
    if not views.has_strides(in_order, views.contiguous_strides(in_order.shape)):
        raise Unfit("the channels of the norm are not those of the rotation")
    if same(rows.shape[-1], found.width):
        return site, Heads(norm, order, None)
    for axis in [axis for axis in order if not known_same(leading[axis], 1)][-1:]:
        back = axis - len(leading) - 1
        shared = all(t.dim() < -back or known_same(t.shape[back], 1) for t in tables)
        if shared and same(rows.shape[-1], leading[axis] * found.width):
            return site, Heads(norm, order, axis)
    raise Unfit("the norm spans neither one head nor heads that share their tables")
