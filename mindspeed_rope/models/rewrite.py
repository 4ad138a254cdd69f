"""Replace the rotations, modulations and gated residuals in a function's source by fused calls."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from . import regions, source, syntax
from .deferral import Deferral
from .norms import ProvenNorm
from .pending import force
from .rotation_proof import UNKNOWN, prove_some_call
from .rotations import Rotary
from .source import Unfusable

ROPE, QK_NORM = "RoPE", "QK norm"
MODULATION, RESIDUAL = "norm with modulation", "gated residual"

_SOUNDS_LIKE_ROPE = re.compile(r"[\w.]*apply\w*(rot|rope)\w*", re.IGNORECASE)
"""Decides only whether a call that is not fused is worth reporting."""


class Region(NamedTuple):
    kind: str
    rotary: Rotary | None = None
    norm: str | None = None
    """The name of the child that it takes in, or "" for the module itself."""


class Rewritten(NamedTuple):
    function: Any
    """None if there is nothing to fuse."""
    fused: list[Region]
    left: dict[str, str]
    """Reasons, by the name of the function that is left."""
    pending_arguments: tuple[int, ...] = ()


class Callee(NamedTuple):
    """Stands in for a method, or for an object's `__call__`, such as an attention processor's."""

    original: Any
    fused: Callable[..., Any]

    def __call__(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is MethodType and callee.__func__ is self.original:
            return self.fused(callee.__self__, *args, **kwargs)
        if type(callee).__call__ is self.original:
            return self.fused(callee, *args, **kwargs)
        return callee(*map(force, args), **kwargs)


def rewrite(
    function: Any, owner: Any, norms: Mapping[str, ProvenNorm], callers: tuple[Any, ...] = ()
) -> Rewritten:
    """`function` is a method of `owner`. `norms` are the module's children that are norms."""
    inner = source.undecorated(function)
    tree = source.parse(inner)
    rewriter = _Rewriter(inner, tree, owner, norms, (*callers, function))
    rewriter.takes_pending = bool(callers) and inner is function
    deferral = rewriter.deferral
    syntax.join_gated_residuals(tree.body)
    for deferral.index, statement in enumerate(tree.body):
        rewriter.visit(statement)
    if not deferral.helpers:
        return Rewritten(None, [], rewriter.left)
    deferral.finish()
    _pair_rotations(tree, deferral.helpers)
    fused = source.redecorate(function, source.build(inner, tree, deferral.helpers))
    pending = tuple(inner.__code__.co_varnames.index(name) - 1 for name in deferral.parameters)
    return Rewritten(fused, rewriter.fused, rewriter.left, pending)


def _pair_rotations(tree: ast.FunctionDef, helpers: Mapping[str, Any]) -> None:
    """Make one call of `q = rotate(q, tables)` and `k = rotate(k, tables)`."""
    for parent in (tree, *syntax.walk(*tree.body)):
        if parent is tree or isinstance(parent, ast.If):
            for body in parent.body, getattr(parent, "orelse", []):
                for index in reversed(range(len(body) - 1)):
                    call = syntax.repeated_call(*body[index : index + 2])
                    if call and isinstance(helpers.get(call.func.id), Rotary):
                        first: Any = body[index]
                        second: Any = body.pop(index + 1)
                        call.func = ast.Attribute(call.func, "twice", ast.Load())
                        call.args.insert(2, second.value.args[1])
                        first.targets = [ast.Tuple(first.targets + second.targets, ast.Store())]


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self,
        function: FunctionType,
        tree: ast.FunctionDef,
        owner: Any,
        norms: Mapping[str, ProvenNorm],
        callers: tuple[Any, ...],
    ) -> None:
        self.function, self.tree, self.owner = function, tree, owner
        self.norms, self.callers, self.takes_pending = norms, callers, False
        self.deferral = Deferral(function, tree, norms)
        self.fused: list[Region] = []
        self.left: dict[str, str] = {}
        self._overwritten: list[str] = []
        self._sites: dict[Any, Any] = {}

    def visit(self, node: Any) -> Any:
        if isinstance(node, syntax.SCOPES):
            return node
        if isinstance(node, ast.stmt):
            self._overwritten = syntax.targets(node)
        rounded = syntax.receiver(node, "type_as", 1)
        like = node.args if rounded and isinstance(node.args[0], ast.Name) else []
        region = rounded if like else node
        if found := self._modulation(region, like) or self._residual(region, like):
            return found
        self.generic_visit(node)
        if isinstance(node, ast.Call):
            return self._method(node) or self._rotation(node) or node
        return node

    def _modulation(self, node: Any, like: list[Any]) -> ast.AST | None:
        x, *terms = syntax.modulation(node) or (node,)
        if not terms and not (like and getattr(getattr(x, "func", x), "attr", "") in self.norms):
            return None
        x, names = self.deferral.norm(x, self._overwritten)
        if names:
            self.fused += [Region(MODULATION, norm=name) for name in names if terms]
        elif not (self.takes_pending and self.deferral.parameter(x)):
            return None
        for argument in like:
            self.deferral.accept(argument)
        return self.deferral.call(regions.modulate, node, x, ast.Tuple(terms, ast.Load()), *like)

    def _residual(self, node: Any, like: list[Any]) -> ast.AST | None:
        if not (operands := syntax.gated_residual(node)):
            return None
        narrow = [syntax.receiver(operand, "float", 0) if like else None for operand in operands]
        flags: Any = tuple(map(bool, narrow)) if any(narrow) else ()
        given = [self.visit(x or operand) for x, operand in zip(narrow, operands, strict=True)]
        pending = self.deferral.call(regions.residual, node, *given, ast.Constant(flags), *like)
        forced = self.deferral.call(force, node, pending)
        self.deferral.residuals[forced] = pending
        self.fused.append(Region(RESIDUAL))
        return forced

    def _method(self, node: Any) -> ast.AST | None:
        """Follow `self.name(...)` into a method or an attention processor."""
        code, name = self.function.__code__, getattr(node.func, "attr", "")
        receiver = getattr(node.func, "value", None)
        if not code.co_argcount or not syntax.is_name(receiver, code.co_varnames[0]):
            return None
        owner, function = self.owner, inspect.getattr_static(self.owner, name, None)
        if not isinstance(function, FunctionType):
            owner = getattr(owner, "_modules", {}).get(name, function)
            function = type(owner).__call__
        if not isinstance(function, FunctionType) or function in self.callers or is_torch(function):
            return None
        if name not in self._sites:
            try:
                self._sites[name] = rewrite(function, owner, self.norms, self.callers)
            except Unfusable as reason:
                self._sites[name] = Rewritten(None, [], {name: str(reason)})
        callee = self._sites[name]
        fused = list(callee.fused)
        self.left |= callee.left
        for index in callee.pending_arguments:
            if 0 <= index < len(node.args) and syntax.is_plain_call(node):
                node.args[index], names = self.deferral.norm(node.args[index], self._overwritten)
                fused += [Region(MODULATION, norm=norm) for norm in names]
        if not fused:
            return None
        self.fused += fused
        site = Callee(function, callee.function)
        return self.deferral.call(site, node, node.func, *node.args, keywords=node.keywords)

    def _rotation(self, node: Any) -> ast.AST | None:
        if not node.args or len(node.args) + len(node.keywords) < 2:
            return None
        function, is_local = source.resolve(self.function, self.tree, node.func)
        name = ast.unparse(node.func)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        values = []
        for argument in arguments:  # A star is taken to give cos and sin.
            values += [_literal(argument)] * (2 if isinstance(argument, ast.Starred) else 1)
        keywords = tuple(keyword.arg for keyword in node.keywords)
        if (key := (name, *values, keywords)) not in self._sites:
            try:
                if function is None:
                    raise Unfusable("it is not a function that depends on its arguments alone")
                site = self._sites[key] = Rotary(function, name, is_local)
                prove_some_call(function, values, keywords, "view_as_complex" in site.purity.used)
            except Unfusable as reason:
                self._sites[key] = None
                if _SOUNDS_LIKE_ROPE.fullmatch(name):
                    self.left[name] = str(reason)
        if self._sites[key] is None:
            return None
        self.fused.append(Region(ROPE, self._sites[key]))
        for index, argument in enumerate(node.args[:2]):
            node.args[index], names = self.deferral.norm(argument, self._overwritten)
            self.fused += [Region(QK_NORM, self._sites[key], norm) for norm in names]
        return self.deferral.call(
            self._sites[key], node, node.func, *node.args, keywords=node.keywords
        )


def is_torch(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").split(".")[0] == torch.__name__


def _literal(node: Any) -> Any:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return UNKNOWN
    return value if isinstance(value, (int, str, type(None))) else UNKNOWN
