"""Import the real frameworks from scripts/install_frameworks.sh, without their dependencies."""

import importlib.machinery
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

FOLDER = Path(sys.prefix, "frameworks")

# Adapters, hubs, configuration files and quantisation: none has a part in RoPE.
_ABSENT = {
    "peft",
    "modelscope",
    "einops",
    "omegaconf",
    "hydra",
    "accelerate",
    "modelopt",
    "datasets",
}
# Their __init__ imports every model and every dependency. Their modules are the real ones.
_HOLLOW = {
    *("verl", "verl.models.mcore", "verl.models.mcore.qwen2_5_vl"),
    *("mbridge", "mbridge.models", "mbridge.models.qwen2_5_vl"),
    *("megatron.bridge", "megatron.bridge.models", "megatron.bridge.training"),
    *("megatron.bridge.models.common", "megatron.bridge.models.qwen_vl"),
    "megatron.bridge.models.qwen_vl.modelling_qwen3_vl",
}


class _Stub(types.ModuleType):
    __version__ = "0.20.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        setattr(self, name, _Class(name, (), {}) if is_class else MagicMock())
        return vars(self)[name]


class _Class(type):
    def __getattr__(cls, name):
        if name.startswith("__") or cls.__module__ != __name__:
            raise AttributeError(name)
        return MagicMock()


class _Finder:
    absent = _ABSENT

    def find_spec(self, name, path, target=None):
        if name not in _HOLLOW and name.partition(".")[0] not in self.absent:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name in _HOLLOW:
            spec.submodule_search_locations.append(str(FOLDER.joinpath(*name.split("."))))
        return spec

    def create_module(self, spec):
        return None if spec.name in _HOLLOW else _Stub(spec.name)

    def exec_module(self, module):
        pass


def make_importable():
    """Call this after Megatron's import, which would take the stubs for the real packages."""
    import transformers.utils
    from megatron.core.extensions import transformer_engine as layers

    # The frameworks subclass and test for Transformer Engine's layers. The tests build none.
    for name in vars(layers):
        if name.startswith("TE") and not isinstance(getattr(layers, name), type):
            setattr(layers, name, type(name, (), {}))
    for package in ("peft", "accelerate", "datasets"):  # It remembers the answers.
        getattr(transformers.utils, f"is_{package}_available")()
    sys.path.append(str(FOLDER))
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder())


def import_mcore_bridge():
    """It imports Transformer Engine, but Megatron has already found that missing."""
    _Finder.absent = _ABSENT | {"transformer_engine"}
    return importlib.import_module("mcore_bridge")
