"""Make a norm's or a residual's result `Pending` until the kernel that consumes it.

A result is deferred only across plain statements that change no tensor in place, and which do not
pass its inputs to other code. Every other read of its variable forces it, and so does the end of
those statements.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch

from . import aliasing, pending, syntax
from .norms import ProvenNorm

_PREFIX = "_mindspeed_rope_"
_STATEMENTS = (ast.Assign, ast.Assert, ast.Expr, ast.FunctionDef, ast.If, ast.Raise, ast.Return)


class Deferral:
    """Edits one function's tree. `norms` are the module's children that may be deferred."""

    def __init__(
        self, function: FunctionType, tree: ast.FunctionDef, norms: Mapping[str, ProvenNorm]
    ) -> None:
        self.function, self.body, self.norms = function, tree.body, norms
        self.helpers: dict[str, Any] = {}
        self.index = 0
        """The top-level statement that is being rewritten."""
        self.parameters: set[str] = set()
        """Those that the function's caller may leave pending."""
        self.residuals: dict[ast.AST, ast.AST] = {}
        """For each call that forces a residual at once, the call that leaves it pending."""
        self._deferred: dict[ast.AST, list[str]] = {}
        self._ends: dict[tuple[int, str], None] = {}
        self._accepted: set[ast.AST] = set()

    def call(self, helper: Any, at: ast.AST, *args: Any, keywords: Any = ()) -> ast.Call:
        """A call of one of this package's functions, on the line of `at`."""
        name = next((name for name, known in self.helpers.items() if known == helper), None)
        self.helpers[name := name or f"{_PREFIX}{len(self.helpers)}"] = helper
        node = ast.Call(ast.Name(name, ast.Load()), list(args), list(keywords))
        return ast.copy_location(node, at)

    def accept(self, node: ast.AST) -> None:
        """Let this read of a variable pass a pending result on."""
        self._accepted.add(node)

    def norm(self, node: Any, overwritten: list[str]) -> tuple[Any, list[str]]:
        """The expression, now pending if it is a norm's result, and the names of those norms.

        `overwritten` are the variables that the expression's statement assigns to.
        """
        if node in self._deferred:
            return node, self._deferred[node]
        if isinstance(node, ast.Name):
            needed_again = node.id not in overwritten and self._is_read_after(node)
            return node, [] if needed_again else self._variable(node, self.norm)
        new, names = self._deferred_call(node, overwritten)
        if names:
            self._deferred[new] = names
        return (new, names) if names else (node, [])

    def parameter(self, node: Any) -> bool:
        """Take a parameter that is read only here as one that may be pending."""
        code, name = self.function.__code__, getattr(node, "id", "")
        mentions = [found for found in syntax.walk(*self.body) if syntax.is_name(found, name)]
        if name not in code.co_varnames[: code.co_argcount] or mentions != [node]:
            return False
        if not self._can_wait(name, 0, set()):
            return False
        self.parameters.add(name)
        return True

    def _deferred_call(self, node: Any, overwritten: list[str]) -> tuple[Any, list[str]]:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            return node, []
        owner, name = node.func.value, node.func.attr
        if name in self.norms and syntax.receiver(node, name, 1):
            narrow = syntax.receiver(node.args[0], "float", 0)
            x = narrow or node.args[0]
            if isinstance(x, ast.Name):
                self._variable(x, self._residual)
            widened = ast.Constant(narrow is not None)
            return self.call(self.norms[name].defer, node, node.func, x, widened), [name]
        if name in pending.VIEWS and node.args and not node.keywords:
            x, names = self.norm(owner, overwritten)
            if names:
                return self.call(pending.view, node, x, ast.Constant(name), *node.args), names
        elif name == "cat" and self.function.__globals__.get(getattr(owner, "id", "")) is torch:
            parts: Any = node.args[0] if node.args else None
            if isinstance(parts, (ast.List, ast.Tuple)) and all(
                k.arg == "dim" for k in node.keywords
            ):
                found = [self.norm(part, overwritten) for part in parts.elts]
                parts.elts = [part for part, _ in found]
                if names := [name for _, names in found for name in names]:
                    return self.call(pending.cat, node, *node.args, keywords=node.keywords), names
        return node, []

    def _residual(self, node: Any, overwritten: list[str]) -> tuple[Any, list[str]]:
        return (self.residuals[node], ["residual"]) if node in self.residuals else (node, [])

    def _variable(self, read: ast.Name, defer: Any) -> list[str]:
        """Apply `defer` to the assignments that may have given the variable its value."""
        name, names = read.id, list[str]()
        assignments = [
            (index, node)
            for index, statement in enumerate(self.body[: self.index + 1])
            for node in syntax.walk(statement)
            if name in syntax.targets(node) and node.end_lineno < read.lineno
        ]
        for index, node in reversed(assignments):
            single = len(node.targets) == 1 and isinstance(node.targets[0], ast.Name)
            inputs = aliasing.overlapping(self._inputs(node.value), self.body[: self.index + 1])
            if single and self._can_wait(name, index, inputs - {name}):
                node.value, found = defer(node.value, [name])
                names = found + names
            if node is self.body[index]:  # It is in no branch, so it hides all earlier ones.
                break
        if names:
            self._ends[self.index, name] = None
            self.accept(read)
        return names

    def _inputs(self, node: Any) -> set[str]:
        """The variables whose tensors a deferred expression would read late."""
        node = self.residuals.get(node, node)
        parts: list[Any]
        if isinstance(node, ast.Name):
            return {node.id}
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name = node.func.attr
            parts = node.args[:1] if name in self.norms or name == "cat" else [node.func.value]
        else:
            parts = list(ast.iter_child_nodes(node))
        return {name for part in parts for name in self._inputs(part)}

    def _can_wait(self, name: str, start: int, inputs: set[str]) -> bool:
        code = self.function.__code__
        if name not in code.co_varnames or name in code.co_cellvars or "locals" in code.co_names:
            return False
        for node in syntax.walk(*self.body[start : self.index + 1]):
            if isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS):
                return False
            if isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.ctx, ast.Store):
                return False
            if isinstance(node, ast.Call) and self._may_change(node, inputs):
                return False
        return True

    def _may_change(self, call: ast.Call, inputs: set[str]) -> bool:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if name.endswith("_") or any(k.arg in ("out", "inplace") for k in call.keywords):
            return True
        if name.startswith(_PREFIX) or name in (*self.norms, *pending.VIEWS, "cat", "type_as"):
            return False
        passed = [*call.args, *(keyword.value for keyword in call.keywords)]
        return any(aliasing.base(x) in inputs for x in passed)

    def _is_read_after(self, read: ast.Name) -> bool:
        return any(other.lineno > read.lineno for other in syntax.reads(read.id, *self.body))

    def finish(self) -> None:
        """Force what is pending wherever it is not expected."""
        names = {name for _, name in self._ends}
        force = functools.partial(self.call, pending.force)
        for parent in list(syntax.walk(*self.body)):
            for field, value in (
                ast.iter_fields(parent) if not isinstance(parent, syntax.SCOPES) else ()
            ):
                children = [
                    force(x, x) if self._must_force(x, names) else x
                    for x in (value if isinstance(value, list) else [value])
                ]
                setattr(parent, field, children if isinstance(value, list) else children[0])
        needed = [(i, name) for i, name in self._ends if syntax.reads(name, *self.body[i + 1 :])]
        for index, name in sorted(needed, reverse=True):
            # The variable may have been set in a branch that was not taken.
            end: Any = ast.parse(f"try: {name} = {name}\nexcept NameError: pass").body[0]
            for node in ast.walk(end):
                ast.copy_location(node, self.body[index])
            end.body[0].value = force(end, end.body[0].value)
            self.body.insert(index + 1, end)

    def _must_force(self, node: Any, names: set[str]) -> bool:
        read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        return read and node.id in names and node not in self._accepted
