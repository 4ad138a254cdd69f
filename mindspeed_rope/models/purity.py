"""Check from its bytecode that a function is plain tensor arithmetic.

Only such a function is probed. It has no side effects, cuts no gradient, and reads nothing but its
arguments, so what it computes on a random probe is what it always computes.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import torch

from .source import Unfusable, nested_code

SMALL = 4
"""No number in the function may be larger, so all sizes beyond this one are alike to it."""

_LAYOUT = """Tensor bfloat16 cat chunk clone concat contiguous device dim double dtype empty_like
    expand flatten float float16 float32 float64 movedim ndim permute promote_types repeat
    repeat_interleave reshape shape size split squeeze stack to transpose type type_as unbind
    unflatten unsqueeze view view_as"""
LAYOUT_NAMES = frozenset(_LAYOUT.split())
"""Attributes of torch and of tensors that only move, convert or describe values."""
_ERRORS = AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError
_BUILTINS = {
    f.__name__ for f in (*_ERRORS, enumerate, int, isinstance, len, list, range, tuple, zip)
}
_NPU_GLOBALS = ("is_torch_npu_available", "torch_npu")  # diffusers' RMSNorm.
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
_PLAIN = (bool, int, float, str, tuple, torch.dtype, type(None))


class Purity:
    """What a pure function depends on. Raises `Unfusable` for any other function.

    It may use torch's attributes and functions in `names`, and the weight, bias, plain attributes
    and pure methods of `owner`.
    """

    def __init__(self, function: Any, names: frozenset[str], owner: Any = None) -> None:
        self.used: set[str] = set()
        self.settings: list[str] = []
        """The attributes of `owner` that it reads."""
        self._names, self._owner = names, owner
        self._seen: list[FunctionType] = []
        self._bindings: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._check_function(function)

    def holds(self) -> bool:
        """Whether nobody has since replaced something that the function calls."""
        for get, name, value in self._bindings:  # noqa: SIM110 (a generator takes twice as long)
            if get(name) is not value:
                return False
        return True

    def _check_function(self, function: Any) -> None:
        if type(function).__qualname__ == "_create_func_module.<locals>.Func":
            function = self._behind_hub_wrapper(function)
        if not isinstance(function, FunctionType):
            raise Unfusable("it is not a Python function")
        if function in self._seen:
            return
        self._seen.append(function)
        if function.__code__.co_freevars:
            raise Unfusable("it reads variables of an enclosing function")
        self._check_constant((function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        for code in nested_code(function.__code__):
            for step in dis.get_instructions(code):
                if step.opname in _STORES:
                    raise Unfusable(f"it assigns to {step.argval}")
                if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                    self._check_constant(step.argval)
                elif step.opname == "LOAD_GLOBAL":
                    self._check_global(step.argval, function.__globals__)
                elif step.opcode in dis.hasname:
                    self._check_attribute(step.argval)

    def _behind_hub_wrapper(self, wrapper: Any) -> Any:
        """The `kernels` package wraps a function in a module, for `kernelize` to replace."""
        found = inspect.getclosurevars(type(wrapper).forward)
        self._bindings.append((vars(wrapper).get, "forward", None))
        choices = [value for value in found.globals.values() if isinstance(value, ContextVar)]
        self._bindings += [(choice.get, None, None) for choice in choices]
        return found.nonlocals.get("func")

    def _check_constant(self, value: Any) -> None:
        value = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        if isinstance(value, (tuple, frozenset)):
            for item in value:
                self._check_constant(item)
        elif isinstance(value, (int, float)) and abs(value) > SMALL:
            raise Unfusable(f"it holds the number {value}, which a probe may not reach")

    def _check_global(self, name: str, scope: dict[str, Any]) -> None:
        if name not in scope and name in _BUILTINS:
            return
        value = scope.get(name)
        is_torch = isinstance(value, ModuleType) and value.__name__.split(".")[0] == "torch"
        if is_torch or value is torch.Tensor or name in _NPU_GLOBALS:
            return
        self._bindings.append((scope.get, name, value))
        package = (getattr(value, "__module__", None) or "").split(".")[0]
        if package == "torch" and getattr(value, "__name__", None) in self._names:
            return
        if not callable(value) or isinstance(value, type):
            raise Unfusable(f"it uses {name}")
        try:
            self._check_function(value)
        except Unfusable as reason:
            raise Unfusable(f"it calls {name}, and {reason}") from None

    def _check_attribute(self, name: str) -> None:
        if name in self.used:
            return
        self.used.add(name)
        own, cls = getattr(self._owner, "__dict__", {}), type(self._owner)
        method = getattr(cls, name, None)
        is_state = any(name in own.get(kind, ()) for kind in ("_parameters", "_buffers"))
        is_owners = name in own or is_state or method not in (None, vars(torch.nn.Module).get(name))
        if name in own and isinstance(own[name], _PLAIN):
            self.settings.append(name)
        elif name not in self._names or (is_owners and name not in ("weight", "bias")):
            if name in own or not isinstance(method, FunctionType):
                raise Unfusable(f"it uses {name}")
            self._bindings.append((lambda name: getattr(cls, name), name, method))
            self.settings.append(name)  # An instance may get a method of its own.
            self._check_function(method)
