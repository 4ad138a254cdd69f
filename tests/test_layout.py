"""The package's layers, and what importing it costs."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import mindspeed_rope

ROOT = Path(mindspeed_rope.__file__).parent
LAYERS = [
    *("__main__", "cli", "doctor", "bench", "pretrain", "samples", "portable", "__init__"),
    *("megatron", "models", "compile", "patching", "import_hook"),
    *("backends", "ops", "runtime", "errors"),
]


def imports(path):
    """The full name of everything that a file imports, anywhere in it."""
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_imports_point_down_only():
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(path):
            top, layer, *_ = *name.split("."), ""
            if top == "mindspeed_rope":
                layer = layer if layer in LAYERS else "__init__"
                assert LAYERS.index(layer) >= LAYERS.index(own), f"{path} imports {name}"
            if LAYERS.index(own) > LAYERS.index("megatron"):
                assert "megatron" not in name.split(".")[:2], f"{path} imports {name}"
            if own in ("patching", "import_hook") and "import_hook" not in name:
                assert top in sys.stdlib_module_names, f"{path} imports {name}"


def test_importing_loads_no_megatron_and_no_kernel_library():
    code = "import sys, mindspeed_rope; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "mindspeed_rope.ops.rope.api" in loaded
    assert not {"megatron", "numba", "triton", "apex", "torch._inductor"} & set(loaded)
