"""Replace attributes of other packages: all or nothing, repeatably and reversibly."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .import_hook import ImportHook

_INHERITED = object()


class PatchError(RuntimeError):
    """A patch's target does not exist."""


class PatchState(NamedTuple):
    """One line of `PatchManager.report`."""

    target: str
    reason: str
    state: str
    by: str = ""
    """The other package's function, where the state is "wrapped" or "replaced"."""


@dataclass
class _Patch:
    target: str
    wrap: Callable[[Any], Any]
    reason: str
    optional: bool
    create: bool
    aliases: bool
    beneath: bool
    lazy: bool

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


@dataclass
class _Binding:
    owner: Any
    name: str
    original: Any
    replacement: Any
    aliases: bool

    @property
    def current(self) -> Any:
        return vars(self.owner).get(self.name, _INHERITED)


class PatchManager:
    """A set of patches that are declared first and applied together.

    `subject` returns what is being patched, with its version, for error messages.
    """

    def __init__(self, subject: Callable[[], str]) -> None:
        self._subject = subject
        self._patches: dict[str, _Patch] = {}
        self._bindings: dict[str, _Binding] | None = None
        self._waiting: list[_Patch] = []
        self._listeners: list[Callable[[bool], None]] = []
        self._hook = ImportHook(self._awaits, self._catch_up)

    @property
    def applied(self) -> bool:
        return self._bindings is not None

    def register(
        self,
        target: str,
        wrap: Callable[[Any], Any],
        reason: str,
        *,
        optional: bool = False,
        create: bool = False,
        aliases: bool = True,
        beneath: bool = False,
        lazy: bool = False,
    ) -> None:
        """Declare that `target`, as "module:name" or "module:Class.name", becomes `wrap(old)`.

        An absent target is skipped if `optional`, and made from `wrap(None)` with `create`. With
        `aliases`, a module-level callable is also rebound in every other module that holds the
        same object, so import order is irrelevant.

        A wrapper that may bypass `old` must be `beneath`. It then wraps the function that the
        module itself defines. Another package's replacement stays on top and calls the wrapper,
        just as if it had come later.

        A `lazy` patch is optional, and waits until someone else imports its module.
        """
        if target in self._patches:
            raise ValueError(f"{target} already has a patch")
        self._patches[target] = _Patch(
            target, wrap, reason, optional or lazy, create, aliases, beneath, lazy
        )

    def listen(self, listener: Callable[[bool], None]) -> None:
        """Call `listener(True)` after the patches are applied, and with False after `undo`."""
        self._listeners.append(listener)

    def apply(self) -> None:
        """Apply every patch, or none if one fails. Does nothing when already applied."""
        if self.applied:
            return
        patches = self._patches.values()
        self._bindings, self._waiting = {}, [patch for patch in patches if patch.lazy]
        try:
            self._bind([patch for patch in patches if not patch.lazy])
            self._catch_up(*sys.modules)
            for listener in self._listeners:
                listener(True)
        except BaseException:
            self.undo()
            raise
        if self._waiting:
            self._hook.install()

    def undo(self) -> None:
        """Restore the originals, also in modules that were imported since `apply`."""
        bindings = list((self._bindings or {}).values())
        self._bindings, self._waiting = None, []
        self._hook.remove()
        for binding in bindings:
            if binding.current is not binding.replacement:
                if binding.original is not _INHERITED:
                    _rebind_closures(binding.current, binding.replacement, binding.original)
            elif binding.original is _INHERITED:
                delattr(binding.owner, binding.name)
            else:
                setattr(binding.owner, binding.name, binding.original)
        _rebind_globals(
            {
                id(b.replacement): b.original
                for b in bindings
                if b.aliases and b.replacement is not b.original
            }
        )
        for listener in self._listeners:
            listener(False)

    def report(self) -> list[PatchState]:
        """Each patch, with its state.

        That is "applied", "not applied", "not needed", "absent", "waiting" for its module's import,
        "wrapped" by another package's function that holds ours, or "replaced" by one that does not.
        """
        return [PatchState(p.target, p.reason, *self._state(p)) for p in self._patches.values()]

    def _state(self, patch: _Patch) -> tuple[str, str]:
        if self._bindings is None:
            return "not applied", ""
        if patch.target not in self._bindings:
            return "waiting" if patch in self._waiting else "absent", ""
        binding = self._bindings[patch.target]
        if binding.current is binding.replacement:
            return "not needed" if binding.replacement is binding.original else "applied", ""
        holds_ours = any(held is binding.replacement for held in _reachable(binding.current))
        return "wrapped" if holds_ours else "replaced", name_of(binding.current)

    def _awaits(self, module: str) -> bool:
        return any(patch.module == module for patch in self._waiting)

    def _catch_up(self, *modules: str) -> None:
        ready = [patch for patch in self._waiting if patch.module in modules]
        self._waiting = [patch for patch in self._waiting if patch not in ready]
        self._bind(ready)

    def _bind(self, patches: list[_Patch]) -> None:
        assert self._bindings is not None
        prepared = {patch.target: self._prepare(patch) for patch in patches}
        bindings = {target: binding for target, binding in prepared.items() if binding}
        self._bindings |= bindings
        for binding in bindings.values():
            if binding.current is binding.original:
                setattr(binding.owner, binding.name, binding.replacement)
            else:
                _rebind_closures(binding.current, binding.original, binding.replacement)
        shared = [binding for binding in bindings.values() if binding.aliases]
        _rebind_globals({id(b.original): b.replacement for b in shared if b.original is not None})
        for binding in shared:
            if binding.original is None:
                _rebind_none(binding)

    def _prepare(self, patch: _Patch) -> _Binding | None:
        *parents, name = patch.target.partition(":")[2].split(".")
        try:
            owner = sys.modules.get(patch.module) or importlib.import_module(patch.module)
            for parent in parents:
                owner = getattr(owner, parent)
            visible = getattr(owner, name, None) if patch.create else getattr(owner, name)
        except (ImportError, AttributeError) as error:
            if patch.optional:
                return None
            raise PatchError(
                f"cannot patch {patch.target} in {self._subject()}: {error}"
            ) from error
        # The owner's own dictionary keeps descriptors such as staticmethod intact.
        original = vars(owner).get(name, _INHERITED)
        if original is _INHERITED:
            return _Binding(
                owner, name, original, patch.wrap(_inherited(owner, name, visible)), False
            )
        if patch.beneath and callable(original):
            original = _own_function(owner, name)
            if original is None:  # Nobody can call it any more, so there is nothing to wrap.
                return _Binding(owner, name, _INHERITED, object(), False)
        replacement = patch.wrap(original)
        aliases = patch.aliases and not parents and callable(replacement)
        aliases = aliases and (original is None or callable(original))
        return _Binding(owner, name, original, replacement, aliases)


def home_of(function: Any) -> str | None:
    """The module whose source defines a plain function. `functools.wraps` cannot disguise it."""
    return function.__globals__.get("__name__") if type(function) is FunctionType else None


def name_of(function: Any) -> str:
    """A function's full name. One of our wrappers goes by the name of what it wraps."""
    home = home_of(function)
    if home and home.startswith(f"{__package__}.") and hasattr(function, "__wrapped__"):
        return name_of(function.__wrapped__)
    return f"{home}.{function.__code__.co_name}" if home else repr(function)


def _inherited(owner: Any, name: str, visible: Any) -> Any:
    """A base class's method, looked up at each call, so that a later patch to it is not skipped."""
    if type(inspect.getattr_static(owner, name, None)) is not FunctionType:
        return visible

    @functools.wraps(visible)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    return method


def _own_function(module: ModuleType, name: str) -> Any:
    """What `module` defines as `name`, wherever that is held since others replaced it."""

    def candidates() -> Iterator[Any]:
        yield vars(module)[name]
        yield from _reachable(vars(module)[name])
        yield from (names.get(name) for names in _namespaces())

    def is_own(function: Any) -> bool:
        home = home_of(function)
        if home == module.__name__:
            return function.__name__ == name
        # A decorator from the module's own package is part of the definition.
        related = home is not None and home.split(".")[0] == module.__name__.split(".")[0]
        return related and is_own(getattr(function, "__wrapped__", None))

    return next(filter(is_own, candidates()), None)


def _reachable(function: Any) -> list[FunctionType]:
    """`function`, and the functions that it can call through closures and globals."""
    found = [function] if type(function) is FunctionType else []
    for caller in found:
        held = [value for _, value in _cells(caller)]
        held += map(caller.__globals__.get, caller.__code__.co_names)
        found += {value for value in held if type(value) is FunctionType}.difference(found)
    return found


def _cells(function: FunctionType) -> Iterator[tuple[CellType, Any]]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is unset.
            yield cell, cell.cell_contents


def _rebind_closures(wrapper: Any, old: Any, new: Any) -> None:
    """Make another package's `wrapper`, which closed over `old`, call `new`."""
    for function in _reachable(wrapper) if callable(old) else ():
        for cell, value in _cells(function):
            if value is old and function is not new:
                cell.cell_contents = new


def _namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would make a lazy module load itself.
            yield ModuleType.__getattribute__(module, "__dict__")


def _rebind_globals(replacements: dict[int, Any]) -> None:
    """In every loaded module, swap each global whose id is a key for that key's value."""
    for names in _namespaces() if replacements else ():
        for found in replacements.keys() & map(id, list(names.values())):
            held = [name for name, value in list(names.items()) if id(value) == found]
            names.update(dict.fromkeys(held, replacements[found]))


def _rebind_none(binding: _Binding) -> None:
    """None has no identity, so follow its name into modules that import the owner's functions."""
    for names in _namespaces():
        if names.get(binding.name, _INHERITED) is None and any(
            type(value) is FunctionType and value.__module__ == binding.owner.__name__
            for value in list(names.values())
        ):
            names[binding.name] = binding.replacement
