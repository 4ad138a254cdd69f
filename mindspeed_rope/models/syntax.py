"""The spellings of the regions, as syntax trees."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def walk(*nodes: Any) -> Iterator[Any]:
    """The nodes and all below them in the order of the source, but not inside inner functions."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from walk(*ast.iter_child_nodes(node))


def reads(name: str, *nodes: Any) -> list[Any]:
    """Where a variable's value is needed."""
    found = []
    for node in walk(*nodes):
        if isinstance(node, ast.AugAssign):
            found += [node.target] * is_name(node.target, name)
        elif is_name(node, name) and not isinstance(node.ctx, ast.Store):
            found.append(node)
    return found


def is_name(node: Any, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def targets(statement: Any) -> list[str]:
    """The variables to which an assignment gives new values."""
    found = statement.targets if isinstance(statement, ast.Assign) else []
    return [n.id for n in walk(*found) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def receiver(node: Any, method: str, arguments: int) -> Any:
    """x, if the node is `x.method(...)` with that many plain arguments."""
    if is_plain_call(node) and len(node.args) == arguments:
        return node.func.value if getattr(node.func, "attr", None) == method else None
    return None


def is_plain_call(node: Any) -> bool:
    """A call with neither keywords nor stars."""
    if not isinstance(node, ast.Call) or node.keywords:
        return False
    return not any(isinstance(argument, ast.Starred) for argument in node.args)


def operands(node: Any, operator: type[ast.operator]) -> tuple[Any, Any] | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, operator):
        return node.left, node.right
    return None


def modulation(node: Any) -> tuple[Any, Any, Any] | None:
    """x, scale and shift, if the node is `x * (1 + scale) + shift`."""
    product, shift = operands(node, ast.Add) or (None, None)
    x, factor = operands(product, ast.Mult) or (None, None)
    index = getattr(factor, "slice", None)
    terms = operands(factor.value if isinstance(factor, ast.Subscript) else factor, ast.Add)
    for one, scale in (terms, terms[::-1]) if terms else ():
        if isinstance(one, ast.Constant) and one.value == 1:
            return x, ast.Subscript(scale, index, ast.Load()) if index else scale, shift
    return None


def gated_residual(node: Any) -> tuple[Any, Any, Any] | None:
    """x, a and b, if the node is `x + a * b`. A factor's name only says that it is worth trying."""
    x, product = operands(node, ast.Add) or (None, None)
    factors = operands(product, ast.Mult)
    if factors and isinstance(receiver(x, "float", 0) or x, ast.Name):
        names = (n.id for n in walk(product) if isinstance(n, ast.Name))
        return (x, *factors) if any("gate" in name for name in names) else None
    return None


def repeated_call(first: Any, second: Any) -> Any:
    """The first call of `a = f(g, x, ...)` and `b = f(g, y, ...)`, if the second does not need a.

    x and y are variables, and the calls are otherwise the same and hold no other call.
    """
    shapes = []
    for statement in first, second:
        call = getattr(statement, "value", None)
        if len(targets(statement)) != 1 or not isinstance(call, ast.Call) or len(call.args) < 2:
            return None
        rest = [call.func, call.args[0], *call.args[2:], *call.keywords]
        names = call.func, call.args[1], *statement.targets
        if not all(isinstance(node, ast.Name) for node in names):
            return None
        if any(isinstance(node, ast.Call) for node in walk(*rest)):
            return None
        shapes.append(list(map(ast.dump, rest)))
    independent = not reads(first.targets[0].id, second.value)
    return first.value if independent and shapes[0] == shapes[1] else None


def join_gated_residuals(body: list[Any]) -> None:
    """Make one statement of `t = gate * branch` and `y = x + t`, where t is not needed again."""
    for index in reversed(range(len(body) - 1)):
        first, second = body[index : index + 2]
        if not (isinstance(first, ast.Assign) and isinstance(second, ast.Assign)):
            continue
        name = getattr(first.targets[0], "id", "") if len(first.targets) == 1 else ""
        x, last = operands(second.value, ast.Add) or (None, None)
        if x is None or not is_name(last, name) or reads(name, x, *second.targets):
            continue
        joined = ast.copy_location(ast.BinOp(x, ast.Add(), first.value), second.value)
        later = body[index + 2 :]
        captured = any(
            is_name(n, name) for s in walk(*body) if isinstance(s, SCOPES) for n in ast.walk(s)
        )
        if (
            gated_residual(joined)
            and not captured
            and (name in targets(second) or not reads(name, *later))
        ):
            second.value = joined
            del body[index]
