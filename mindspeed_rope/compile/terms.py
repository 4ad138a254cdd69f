"""The language of the patterns: formulas that expand to expressions of Inductor's matcher.

Inductor's own passes run after autograd, where backward is a graph of its own and every view has
been spelled anew. These expressions match Dynamo's graph, so one definition serves training too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch._inductor.pattern_matcher import FailedMatch, Match, MatchContext, PatternExpr, is_match
from torch.fx import Node, map_arg

from . import nodes, views
from .nodes import arguments, name, source, value

Reader = Callable[[Node], list[Any] | None]
"""The operands of a node, or None if it is another operation."""

_BUFFERS = {f"{kind}{like}" for kind in ("empty", "zeros") for like in ("", "_like")}
_BUFFERS |= {"new_empty", "new_zeros"}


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


def call(called: str, *required: str, commutes: bool = False, **optional: Any) -> Callable:
    """A function that makes terms for the operation of this name and these parameters."""

    def read(node: Node) -> list[Any] | None:
        return arguments(node, *required, **optional) if name(node) == called else None

    return lambda *operands: Call(read, operands, commutes)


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
        both = assignments(node)
        if not both:
            return None
        out = value(source(node))
        places = [
            views.channels(views.replay(out, [], lambda t, w=write: t[_index(w)]), out)
            for write in both
        ]
        for order in ((0, 1), (1, 0)):
            a, b = (places[i] for i in order)
            whole = a and b and nodes.same(a.start, 0) and nodes.same(2 * a.count, out.shape[-1])
            if a and b and whole and views.is_pairing(a, b, interleaved):
                return [both[i].args[2] for i in order]
        return None

    return Call(read, (first, second))


def assignments(node: Node) -> list[Node]:
    """The first two uses of a new tensor, if they assign to slices and `node` is the second."""
    out = source(node)
    if name(node) != "setitem" or name(out) not in _BUFFERS or not nodes.is_plain(out):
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
        match.nodes.extend(assignments(node) or [node])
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
