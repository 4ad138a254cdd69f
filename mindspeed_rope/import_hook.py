"""Call back when a module has been imported.

This file needs only the standard library, so that a worker's start-up can load it by its path.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """Calls `imported(name)` after the body of each module that `wanted(name)` has run.

    That is before the importer binds any of the module's names. Meanwhile, `depth` counts the
    wanted modules whose bodies are still running.
    """

    def __init__(self, wanted: Callable[[str], bool], imported: Callable[[str], None]) -> None:
        self.wanted, self.imported = wanted, imported
        self.depth = 0

    @classmethod
    def after_packages(
        cls, packages: tuple[str, ...], needed: str, callback: Callable[[], None]
    ) -> ImportHook:
        """Call back once, when `needed` is imported and no module of `packages` is half run."""

        def imported(name: str) -> None:
            if hook in sys.meta_path and not hook.depth and needed in sys.modules:
                hook.remove()
                callback()

        hook = cls(lambda name: name.partition(".")[0] in packages, imported)
        hook.install()
        return hook

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        # A new list, because an import may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self not in sys.meta_path or not self.wanted(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:  # A namespace package has no body.
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until its body runs."""

    def __init__(self, loader: Any, hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._hook.depth += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.depth -= 1
        self._hook.imported(module.__spec__.name)
