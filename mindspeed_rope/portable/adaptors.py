"""Ascend's own adaptations of Megatron. Where a job has one, portable mode stands aside."""

from __future__ import annotations

import ast
import importlib
import sys
from pathlib import Path

# Importing one of these modules patches torch and Megatron.
_ADAPTORS = {
    "mindspeed_llm": "MindSpeed-LLM",
    "mindspeed.megatron_adaptor": "MindSpeed",
    "megatron_adaptor": "MegatronAdaptor",
}


def loaded() -> str | None:
    """The name of the adaptor that this process has imported, if any."""
    return next((name for module, name in _ADAPTORS.items() if sys.modules.get(module)), None)


def import_those_of(script: Path) -> None:
    """Import the adaptors that `script` always imports. They must come before Megatron does."""
    for statement in ast.parse(script.read_bytes(), script).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            package = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                for module in _ADAPTORS:
                    if f"{package}{alias.name}.".startswith(f"{module}."):
                        importlib.import_module(module)
