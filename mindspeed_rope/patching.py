"""Replace attributes of other packages: all or nothing, repeatably and reversibly."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

_INHERITED = object()


class PatchError(RuntimeError):
    """A patch's target does not exist."""


class PatchState(NamedTuple):
    """One line of `PatchManager.report`."""

    target: str
    reason: str
    state: str


@dataclass
class _Patch:
    target: str
    wrap: Callable[[Any], Any]
    reason: str
    optional: bool
    create: bool
    aliases: bool


@dataclass
class _Binding:
    owner: Any
    name: str
    original: Any
    replacement: Any
    aliases: bool


class PatchManager:
    """A set of patches that are declared first and applied together.

    `subject` returns what is being patched, with its version, for error messages.
    """

    def __init__(self, subject: Callable[[], str]) -> None:
        self._subject = subject
        self._patches: dict[str, _Patch] = {}
        self._bindings: dict[str, _Binding] | None = None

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
    ) -> None:
        """Declare that `target`, as "module:name" or "module:Class.name", becomes `wrap(old)`.

        An absent target is skipped if `optional`, and made from `wrap(None)` with `create`. With
        `aliases`, a module-level callable is also rebound in every other module that holds the
        same object, so import order is irrelevant.
        """
        if target in self._patches:
            raise ValueError(f"{target} already has a patch")
        self._patches[target] = _Patch(target, wrap, reason, optional, create, aliases)

    def apply(self) -> None:
        """Apply every patch, or none if one fails. Does nothing when already applied."""
        if self.applied:
            return
        prepared = {target: self._prepare(patch) for target, patch in self._patches.items()}
        self._bindings = {target: found for target, found in prepared.items() if found}
        try:
            for binding in self._bindings.values():
                setattr(binding.owner, binding.name, binding.replacement)
        except BaseException:
            self.undo()
            raise
        _rebind({id(b.original): b.replacement for b in self._bindings.values() if b.aliases})

    def undo(self) -> None:
        """Restore the originals, also in modules that were imported since `apply`."""
        bindings = list((self._bindings or {}).values())
        self._bindings = None
        for binding in filter(_in_place, bindings):
            if binding.original is _INHERITED:
                delattr(binding.owner, binding.name)
            else:
                setattr(binding.owner, binding.name, binding.original)
        _rebind({id(b.replacement): b.original for b in bindings if b.aliases})

    def report(self) -> list[PatchState]:
        """Each patch, as "applied", "not applied", "absent" or "replaced" by someone else."""
        return [PatchState(p.target, p.reason, self._state(p)) for p in self._patches.values()]

    def _state(self, patch: _Patch) -> str:
        if self._bindings is None:
            return "not applied"
        if patch.target not in self._bindings:
            return "absent"
        return "applied" if _in_place(self._bindings[patch.target]) else "replaced"

    def _prepare(self, patch: _Patch) -> _Binding | None:
        module, _, path = patch.target.partition(":")
        *parents, name = path.split(".")
        try:
            owner = importlib.import_module(module)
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
        inherited = original is _INHERITED
        aliases = patch.aliases and not parents and not inherited and callable(original)
        replacement = patch.wrap(visible if inherited else original)
        return _Binding(owner, name, original, replacement, aliases)


def _in_place(binding: _Binding) -> bool:
    return vars(binding.owner).get(binding.name) is binding.replacement


def _rebind(replacements: dict[int, Any]) -> None:
    """In every loaded module, swap each global whose id is a key for that key's value."""
    if not replacements:
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would make a lazy module load itself.
            names = ModuleType.__getattribute__(module, "__dict__")
            for found in replacements.keys() & map(id, list(names.values())):
                held = [name for name, value in list(names.items()) if id(value) == found]
                names.update(dict.fromkeys(held, replacements[found]))
