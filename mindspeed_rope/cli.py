"""The `mindspeed-rope` command."""

from __future__ import annotations

import argparse
import importlib
import sys

from .errors import ParametersInvalid
from .patching import PatchError

_COMMANDS = {
    "pretrain": ("pretrain.command", "train a GPT with Megatron's trainer"),
    "run": ("pretrain.run", "patch Megatron, then run an unmodified script"),
    "doctor": ("doctor", "check the patches and kernels on this machine"),
    "bench": ("bench", "time the kernels beside their peers"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="mindspeed-rope", description="Fused rotary position embedding for Megatron."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Each command parses its own arguments, most of which may be Megatron's.
    command = parser.parse_args(argv[:1]).command
    try:
        return importlib.import_module(f"{__package__}.{_COMMANDS[command][0]}").main(argv[1:])
    except (ParametersInvalid, PatchError) as error:
        print(f"mindspeed-rope {command}: error: {error}", file=sys.stderr)
        return 2
