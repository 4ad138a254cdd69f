"""`mindspeed-rope run SCRIPT ARGS...`: patch Megatron, then run an unmodified script or module."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path

import mindspeed_rope
from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.megatron import options, workers
from mindspeed_rope.pretrain.launch import launched
from mindspeed_rope.pretrain.request import Parser, flag_names


def main(argv: list[str]) -> int:
    """Run the program as `python` would. Its exceptions and exit pass through."""
    keywords = vars(_parser().parse_args(argv))
    is_module, command = keywords.pop("is_module"), keywords.pop("command")
    if not command:
        raise ParametersInvalid("give a SCRIPT, or -m MODULE")
    program = command[0]
    inherited = workers.environment(**keywords)

    # Before Megatron is imported, so that a checkout's script gets that checkout's Megatron.
    if is_module:
        sys.path.insert(0, os.getcwd())
        source = _source_of(program)
    else:
        source = Path(program)
        if not source.is_file():
            raise ParametersInvalid(f"there is no script {source}")
        sys.path.insert(0, str(source.resolve().parent))
    sys.argv = command
    os.environ.update(inherited)
    flags = {name.replace("_", "-") for name in flag_names(argv)}  # As ms-swift spells them.
    with launched(flags, source):
        options.state.launched_with = keywords
        mindspeed_rope.patch_all()
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="mindspeed-rope run",
        usage="%(prog)s [FLAGS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a Megatron program, unmodified, with fused RoPE. The flags are for "
        "programs without Megatron's parser, and reach the Python processes that it starts.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "command",
        metavar="SCRIPT ARGS",
        nargs=argparse.REMAINDER,
        help="such as Megatron-LM's pretrain_gpt.py, and its arguments",
    )
    for field in dataclasses.fields(options.Options):
        how = {"dest": field.name, "default": argparse.SUPPRESS, **field.metadata["parser"]}
        parser.add_argument(options.flag(field.name), **how)
    return parser


def _source_of(module: str) -> Path | None:
    """The file that `python -m` would run, found without importing the packages above it."""
    top, *parts = module.split(".")
    spec = importlib.util.find_spec(top) if top else None
    while spec and (parts or spec.submodule_search_locations is not None):
        name = parts.pop(0) if parts else "__main__"
        spec = _find_in(spec.submodule_search_locations or (), name)
    if spec is None:
        raise ParametersInvalid(f"there is no module {module} to run")
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _find_in(folders: Iterable[str], name: str) -> ModuleSpec | None:
    """A module in `folders`, or else a namespace package of all the subfolders of that name."""
    portions: list[str] = []
    for finder in filter(None, map(pkgutil.get_importer, folders)):
        spec = finder.find_spec(name)
        if spec and spec.loader:
            return spec
        portions += (spec and spec.submodule_search_locations) or ()
    namespace = ModuleSpec(name, None)
    namespace.submodule_search_locations = portions
    return namespace if portions else None
