"""Take torch.compile off Megatron's own helpers, and leave it on for everyone else.

Megatron compiles them as it is imported, so its --disable-jit-fuser comes too late. On a CPU they
cost half a minute and need a C++ compiler.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from mindspeed_rope.patching import PatchManager


def register(patches: PatchManager) -> None:
    """Declare a patch for each helper loaded so far, and one for the modules still to come."""
    reason = "Megatron's compiled helpers are made for CUDA"
    patches.register(
        "megatron.core.jit:jit_fuser", lambda _: lambda function: function, reason, aliases=False
    )
    for target, value in _megatron_definitions():
        function = getattr(value, "__func__", value)
        if _is_compiled(function):
            patches.register(target, _uncompiled, reason)


def _megatron_definitions() -> Iterator[tuple[str, object]]:
    """Each function and method of the loaded Megatron modules, by patch target."""
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("megatron."):
            continue
        for name, value in list(vars(module).items()):
            if isinstance(value, FunctionType | type) and value.__module__ == module_name:
                yield f"{module_name}:{name}", value
                if isinstance(value, type):
                    for method, member in vars(value).items():
                        if isinstance(member, FunctionType | staticmethod):
                            yield f"{module_name}:{name}.{method}", member


def _is_compiled(function: object) -> bool:
    marks = getattr(function, "__dict__", {})
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def _uncompiled(compiled: Any) -> Any:
    if isinstance(compiled, staticmethod):
        return staticmethod(_uncompiled(compiled.__func__))
    return compiled.__wrapped__
