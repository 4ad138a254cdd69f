"""The language of the patterns: formulas that expand to expressions of Inductor's matcher.

Inductor's own passes run after autograd, where backward is a graph of its own and every view has
been spelled anew. These expressions match Dynamo's graph, so one definition serves training too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._inductor.pattern_matcher import FailedMatch, Match, MatchContext, PatternExpr, is_match
from torch.fx import Node, map_arg

from . import nodes, views
from .nodes import arguments, name, source, value

Reader = Callable[[Node], list[Any] | None]
"""The operands of a node, or None if it is another operation."""


class Term:
    def expressions(self) -> Iterator[PatternExpr]:
        """One for each order of the operands of + and *, since the matcher does not backtrack."""
        raise NotImplementedError

    def __add__(self, other: Term) -> Call:
        return call("add", "input", "other", commutes=True)(self, other)

    def __mul__(self, other: Term) -> Call:
        return call("mul", "input", "other", commutes=True)(self, other)

    def __sub__(self, other: Term) -> Call:
        return call("sub", "input", "other")(self, other)

    def __neg__(self) -> Call:
        return call("neg", "input")(self)


@dataclass(frozen=True)
class Leaf(Term):
    """Any argument that passes `test`. A match's `args` hold (label, argument) for each use."""

    label: str
    test: Callable[[Any], bool] = nodes.is_float

    def expressions(self) -> Iterator[PatternExpr]:
        yield _LeafExpr(self)


@dataclass(frozen=True)
class Call(Term):
    read: Reader
    operands: tuple[Term, ...]
    commutes: bool = False

    def expressions(self) -> Iterator[PatternExpr]:
        for chosen in itertools.product(*(term.expressions() for term in self.operands)):
            yield _CallExpr(self.read, chosen)
            if self.commutes:
                yield _CallExpr(self.read, chosen[::-1])


@dataclass(frozen=True)
class Reshaped(Term):
    """`term` after any number of reshapes, the last of which is recorded under `label`."""

    label: str
    term: Term

    def expressions(self) -> Iterator[PatternExpr]:
        return (_ReshapedExpr(self.label, inner) for inner in self.term.expressions())


def matches(term: Call, node: Node) -> Iterator[Match]:
    """A match that ends at this node, for each order of the term's operands that gives one."""
    for expression in _expressions(term) if term.read(node) else ():
        if is_match(match := expression.match(node)):
            yield match


@functools.cache
def _expressions(term: Call) -> list[PatternExpr]:
    return list(term.expressions())


def result_of(node: Node) -> Node:
    """The tensor that a formula has made when it ends at this node, which may write into it."""
    if _accumulations(node):
        return source(source(node))
    return source(node) if name(node) == "setitem" else node


def call(called: str, *required: str, commutes: bool = False, **optional: Any) -> Callable:
    """A function that makes terms for the operation of this name and these parameters."""

    def read(node: Node) -> list[Any] | None:
        return arguments(node, *required, **optional) if name(node) == called else None

    return lambda *operands: Call(read, operands, commutes)


def power(base: Term, exponent: float, function: str) -> Call:
    """`base ** exponent`, `function(base)`, or for a square also `base * base`."""

    def read(node: Node) -> list[Any] | None:
        if name(node) == function:
            return arguments(node, "input")
        if name(node) == "pow" and (found := arguments(node, "input", "exponent")):
            return (
                found[:1] if isinstance(found[1], (int, float)) and found[1] == exponent else None
            )
        if name(node) == "mul" and exponent == 2 and (found := arguments(node, "input", "other")):
            return found[:1] if found[0] is found[1] else None
        return None

    return Call(read, (base,))


def mean(term: Term) -> Call:
    """The mean along the last axis, which is kept."""

    def read(node: Node) -> list[Any] | None:
        found = arguments(node, "input", "dim", keepdim=False) if name(node) == "mean" else None
        if not (found and found[2] is True and nodes.is_plain(node)):
            return None
        axes = list(found[1]) if isinstance(found[1], (list, tuple)) else [found[1]]
        return found[:1] if axes in ([-1], [value(node).dim() - 1]) else None

    return Call(read, (term,))


def cat(*parts: Term) -> Call:
    """Concatenation along the last axis."""
    return Call(lambda node: joined(node, "cat", -1), parts)


def stack(*parts: Term, dim: int) -> Call:
    return Call(lambda node: joined(node, "stack", dim), parts)


def joined(node: Node, called: str, axis: int) -> list[Any] | None:
    """The tensors that a cat or a stack joins along this axis, counted from the end."""
    if name(node) != called or not nodes.is_plain(node):
        return None
    parts, dim = arguments(node, "tensors", dim=0) or (None, None)
    if not isinstance(parts, (list, tuple)) or dim not in (axis, value(node).dim() + axis):
        return None
    return list(parts)


def writes(first: Term, second: Term, *, interleaved: bool) -> Call:
    """A new tensor filled by two assignments, to its halves or to its even and odd channels."""

    def read(node: Node) -> list[Any] | None:
        both = _assignments(node)
        if not both:
            return None
        out = value(source(node))
        parts = [views.replay(out, [], lambda t, w=write: t[_index(w)]) for write in both]
        order = _order_of_parts(out, out.shape[-1], parts, interleaved) if out.dim() else ()
        return [both[i].args[2] for i in order] or None

    return Call(read, (first, second))


def adds_to_halves(start: Term, first: tuple[Term, Term], second: tuple[Term, Term]) -> Call:
    """`start`, which is [..., 2, n], after an `addcmul_` of two factors into each [..., 1, n]."""

    def read(node: Node) -> list[Any] | None:
        steps = _accumulations(node)
        if not steps:
            return None
        out, slices, both = source(steps[0]), steps[:2], steps[2:]
        parts = [views.replay(value(out), [part], lambda t: t.squeeze(-2)) for part in slices]
        order = _order_of_parts(value(out), 2 * value(out).shape[-1], parts, interleaved=False)
        return [out, *(both[i] for i in order)] if order else None

    def factors(node: Node) -> list[Any] | None:
        found = arguments(node, "input", "tensor1", "tensor2")
        return found and found[1:]

    return Call(read, (start, *(Call(factors, pair, commutes=True) for pair in (first, second))))


def _order_of_parts(
    out: Tensor, width: nodes.Size, parts: list[Tensor | None], interleaved: bool
) -> tuple[int, ...]:
    """Which of two views of `out` holds each pair's a and which its b, or () if they do not."""
    places = [views.channels(part, out) for part in parts]
    for order in ((0, 1), (1, 0)):
        a, b = (places[i] for i in order)
        whole = a and nodes.same(a.start, 0) and nodes.same(2 * a.count, width)
        if a and b and whole and views.is_pairing(a, b, interleaved):
            return order
    return ()


def _accumulations(node: Node) -> list[Node]:
    """Two slices of a tensor and then the `addcmul_` into each, if `node` is the later of those."""
    if name(node) != "addcmul_" or not views.is_view(source(node)):
        return []
    out = source(source(node))
    slices = sorted(nodes.readers(out))[:2] if nodes.is_plain(out) and value(out).dim() > 1 else []
    both = [user for part in slices for user in part.users]
    if len(slices) != 2 or [source(write) for write in both] != slices or max(both) is not node:
        return []
    lone = all(name(write) == "addcmul_" and not write.users for write in both)
    sliced = all(views.is_view(part) and source(part) is out for part in slices)
    return slices + both if lone and sliced else []


def _assignments(node: Node) -> list[Node]:
    """The first two uses of a new tensor, if they assign to slices and `node` is the second."""
    out = source(node)
    if name(node) != "setitem" or name(out) not in nodes.BUFFERS or not nodes.is_plain(out):
        return []
    both = sorted(nodes.readers(out))[:2]
    for write in both:
        if name(write) != "setitem" or source(write) is not out or not _is_slicing(write):
            return []
    return both if len(both) == 2 and both[1] is node else []


def _is_slicing(write: Node) -> bool:
    index = write.args[1]
    parts = index if isinstance(index, tuple) else (index,)
    bounds = [other for other in write.all_input_nodes if other not in write.args[::2]]
    sliced = all(part is ... or isinstance(part, slice) for part in parts)
    return sliced and not any(map(nodes.is_plain, bounds))


def _index(write: Node) -> Any:
    return map_arg(write.args[1], value)


class _LeafExpr(PatternExpr):
    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf

    def _match(self, node: Any, ctx: MatchContext) -> Match | FailedMatch:
        if not self.leaf.test(node):
            return FailedMatch("not a {}", self.leaf.label)
        return Match(ctx, self, args=[(self.leaf.label, node)])


class _CallExpr(PatternExpr):
    """An operation, and any casts of its result."""

    def __init__(self, read: Reader, operands: tuple[PatternExpr, ...]) -> None:
        self.read, self.operands = read, operands

    def _match(self, node: Any, ctx: MatchContext) -> Match | FailedMatch:
        match = Match(ctx, self)
        while self not in ctx.outputs and nodes.is_cast(node):
            match.nodes.append(node)
            node = source(node)
        found = self.read(node) if isinstance(node, Node) else None
        if found is None or len(found) != len(self.operands):
            return FailedMatch("another operation")
        for pattern, operand in zip(self.operands, found, strict=True):
            inner = ctx.match(pattern, operand)
            if not is_match(inner):
                return inner
            match.extend(inner)
        match.nodes.extend(_assignments(node) or _accumulations(node) or [node])
        return match


class _ReshapedExpr(PatternExpr):
    def __init__(self, label: str, inner: PatternExpr) -> None:
        self.label, self.inner = label, inner

    def _match(self, node: Any, ctx: MatchContext) -> Match | FailedMatch:
        outer, steps = node, []
        while nodes.is_cast(node) or views.is_view(node):
            steps.append(node)
            node = source(node)
        match = ctx.match(self.inner, node)
        if not is_match(match):
            return match
        if not all(nodes.is_cast(step) or views.keeps_order(step) for step in steps):
            return FailedMatch("not a reshape")
        match.nodes.extend(steps)
        match.args.append((self.label, outer))
        return match
