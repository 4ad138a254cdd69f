"""What a function's source shows about variables that share memory, and about changes in place."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from . import syntax

_VIEW_NAMES = """chunk contiguous detach expand flatten float movedim narrow permute reshape split
    squeeze to transpose type_as unbind unflatten unsqueeze view view_as"""
_MAY_BE_VIEWS = frozenset(_VIEW_NAMES.split())


def base(node: Any) -> str | None:
    """The variable whose memory this expression may share."""
    if isinstance(node, ast.Subscript):
        return base(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return base(node.func.value) if node.func.attr in _MAY_BE_VIEWS else None
    return node.id if isinstance(node, ast.Name) else None


def overlapping(names: set[str], body: Sequence[Any]) -> set[str]:
    """These variables, those of which they may be views, and those that may be views of them."""
    views = [
        (source, target)
        for node in syntax.walk(*body)
        for target in syntax.targets(node)
        if (source := base(node.value))
    ]
    found = set(names)
    for links in views, [(target, source) for source, target in views]:
        reached = set(names)
        while further := {end for start, end in links if start in reached} - reached:
            reached |= further
        found |= reached
    return found


def overwritten_arguments(body: Sequence[Any]) -> set[str]:
    """Each `name` in a call `owner.name(x)` after which x is changed in place."""
    callees: dict[str | None, set[str]] = {}  # Variables that share memory share one set.
    found: set[str] = set()

    def visit(node: Any) -> None:
        if isinstance(node, syntax.SCOPES):
            return
        for child in ast.iter_child_nodes(node):
            visit(child)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr.endswith("_"):
                found.update(callees.get(base(node.func.value), ()))
            elif node.args and (name := base(node.args[0])):
                callees.setdefault(name, set()).add(node.func.attr)
        elif isinstance(node, ast.AugAssign):
            found.update(callees.get(base(node.target), ()))
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Subscript):
                    found.update(callees.get(base(target), ()))
            shared = callees.setdefault(name, set()) if (name := base(node.value)) else None
            for name in syntax.targets(node):
                callees[name] = set() if shared is None else shared

    for statement in body:
        visit(statement)
    return found
