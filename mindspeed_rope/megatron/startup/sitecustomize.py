"""Run by Python as it starts, in processes that have `workers.environment()`.

Every child process inherits that, so this imports neither the package nor torch until Megatron has.
"""

import importlib.machinery
import importlib.util
import runpy
import sys
import warnings
from pathlib import Path

_HERE = Path(__file__).parent


def _patch() -> None:
    if importlib.util.find_spec("mindspeed_rope") is None:
        warnings.warn(f"mindspeed_rope is not installed for {sys.executable}", stacklevel=1)
    else:
        importlib.import_module("mindspeed_rope.megatron.workers").setup()


def _run_the_next_sitecustomize() -> None:
    """This file hides the one that Python would have run."""
    others = [entry for entry in sys.path if Path(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_hook = runpy.run_path(str(_HERE.parents[1] / "import_hook.py"))["ImportHook"]
_hook.after_packages(("megatron",), "megatron.core", _patch)
_run_the_next_sitecustomize()
