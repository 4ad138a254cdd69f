"""Kernels and vendor calls, each loaded on first use.

A back end is a module with `decline(call)`, which gives the reason why it cannot serve a call or
None, and `rotate(call)`. It may add `table_grads(call, grad, wanted)`, and `assemble(assembly)`
with `decline_assembly(assembly)`. If its library is missing, importing it raises.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

_MODULES = {"torch": "formula", "numba": "numba", "triton": "triton", "apex": "apex", "npu": "npu"}
NAMES = tuple(_MODULES)

_ORDER = {"cpu": ("numba", "torch"), "cuda": ("triton", "apex", "torch"), "npu": ("npu", "torch")}


def order(device_type: str) -> tuple[str, ...]:
    """The back ends that `auto` tries on a device, best first."""
    return _ORDER.get(device_type, ("torch",))


@functools.cache
def load(name: str) -> ModuleType | str:
    """The back end's module, or the reason why it cannot be used here."""
    try:
        return importlib.import_module(f"{__name__}.{_MODULES[name]}")
    except (ImportError, OSError, RuntimeError) as error:  # Vendor libraries raise all three.
        return f"it cannot be loaded: {error}"
