"""Which back ends exist, and their order on each device. Each is imported on first use."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

MODULES: dict[str, dict[str, str]] = {
    "torch": {},
    "numba": {"rope": "numba.rope", "norm": "numba.norm"},
    "triton": {"rope": "triton.rope", "norm": "triton.norm"},
    "apex": {"rope": "vendor.apex"},
    "npu": {"rope": "vendor.npu", "norm": "vendor.npu_norm"},
}
"""Each back end's module for each family of operations. `torch` is the operations' reference."""
NAMES = tuple(MODULES)

ORDER = {"cpu": ("numba", "torch"), "cuda": ("triton", "apex", "torch"), "npu": ("npu", "torch")}


def candidates(backend: str, family: str, device_type: str) -> tuple[str, ...]:
    """The back ends to try for a setting, best first.

    Naming one that lacks a whole family, as apex lacks norms, leaves that family to `auto`.
    """
    if backend == "torch" or family in MODULES.get(backend, ()):
        return (backend,)
    order = ORDER.get(device_type, ("torch",))
    return tuple(name for name in order if name == "torch" or family in MODULES[name])


@functools.cache
def load(name: str, family: str = "rope") -> ModuleType | str:
    """A kernel back end's module, or the reason why it cannot be used here."""
    try:
        return importlib.import_module(f"mindspeed_rope.backends.{MODULES[name][family]}")
    except Exception as error:  # Vendor libraries raise types of their own.
        return f"it cannot be loaded: {error}"
