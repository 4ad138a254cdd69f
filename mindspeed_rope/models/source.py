"""From a function to its syntax tree, and back to a function with the same globals and closure."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from . import syntax


class Unfusable(Exception):
    """The message is the reason why something is left as it is."""


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function which is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def undecorated(function: Any) -> FunctionType:
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        raise Unfusable("it is not a Python function")
    return inner


def parse(function: FunctionType) -> ast.FunctionDef:
    """The function's definition, with its file's line numbers."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    try:
        block = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
        indented = block[0].isspace()
        tree: Any = ast.parse("if 1:\n" * indented + block).body[0]
    except (IndexError, SyntaxError):
        raise Unfusable("its source is not available") from None
    tree = tree.body[0] if indented else tree
    if not isinstance(tree, ast.FunctionDef):
        raise Unfusable("its source is not a plain function definition")
    return ast.increment_lineno(tree, code.co_firstlineno - 1 - indented)


def resolve(function: FunctionType, tree: ast.FunctionDef, node: Any) -> tuple[Any, bool]:
    """What a name in the function stands for, or None, and whether the function defines it."""
    code, scope = function.__code__, function.__globals__
    if isinstance(node, ast.Attribute):
        module = resolve(function, tree, node.value)[0]
        return vars(module).get(node.attr) if isinstance(module, ModuleType) else None, False
    if not isinstance(node, ast.Name) or node.id in (*code.co_cellvars, *code.co_freevars):
        return None, False
    if node.id not in code.co_varnames:
        return scope.get(node.id), False

    parts = list(syntax.walk(*tree.body))
    for part in parts:
        for alias in part.names if isinstance(part, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == node.id:
                name = resolve_name("." * part.level + (part.module or ""), scope["__package__"])
                return getattr(sys.modules.get(name), alias.name, None), False
    found = [part for part in parts if isinstance(part, ast.FunctionDef) and part.name == node.id]
    rebound = any(syntax.is_name(part, node.id) and type(part.ctx) is ast.Store for part in parts)
    if len(found) != 1 or rebound or node.id in inspect.signature(function).parameters:
        return None, False
    local = next(inner for inner in nested_code(code) if inner.co_name == node.id)
    if found[0].decorator_list or found[0].args.defaults or local.co_freevars:
        return None, False
    return FunctionType(local, scope), True


@functools.lru_cache(maxsize=8)
def _compiled_file(text: str) -> frozenset[CodeType]:
    try:
        return frozenset(nested_code(compile(text, "<source>", "exec", dont_inherit=True)))
    except SyntaxError:
        return frozenset()


def build(function: FunctionType, tree: ast.FunctionDef, helpers: Mapping[str, Any]) -> Any:
    """`function` with `tree` as its body, which reads `helpers` as closure variables."""
    code = function.__code__
    if code not in _compiled_file("".join(linecache.getlines(code.co_filename))):
        raise Unfusable("its source file is not the code that is loaded")
    for node in ast.walk(tree):
        name = getattr(node, "attr", None) or getattr(node, "id", "")
        if name.startswith("__") and not name.endswith("__"):
            raise Unfusable(f"it uses the class-private name {name}")

    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in helpers.items()}
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    tree.name, tree.decorator_list, outer.body[0].body = "<fused>", [], [tree]
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", flags, True)
    new = next(found for found in nested_code(module) if found.co_name == tree.name)
    closure = tuple(cells[name] for name in new.co_freevars)
    return _like(function, new.replace(co_name=code.co_name), closure)


def redecorate(decorated: Any, inner: FunctionType) -> Any:
    """Copies of the wrappers around `undecorated(decorated)`, which call `inner` in its place."""
    if not hasattr(decorated, "__wrapped__"):
        return inner
    wrapped, cells = decorated.__wrapped__, getattr(decorated, "__closure__", None) or ()
    kept = [cell == CellType() or cell.cell_contents is not wrapped for cell in cells]
    if not isinstance(decorated, FunctionType) or all(kept):
        raise Unfusable("its decorator does not hold it in a closure")
    replaced = CellType(redecorate(wrapped, inner))
    closure = tuple(cell if keep else replaced for cell, keep in zip(cells, kept, strict=True))
    return _like(decorated, decorated.__code__, closure)


def _like(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
