"""The `mindspeed-rope` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable
from importlib import metadata

from .errors import ParametersInvalid, report_interrupt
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
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Each command parses its own arguments, most of which may be Megatron's.
    command = parser.parse_args(argv[:1]).command
    module = f"{__package__}.{_COMMANDS[command][0]}"
    return exit_status(
        f"mindspeed-rope {command}", lambda: importlib.import_module(module).main(argv[1:])
    )


def exit_status(program: str, command: Callable[[], int | None]) -> int:
    """Run `command`. Bad input and Ctrl-C are one line on standard error, not a traceback."""
    try:
        return command() or 0
    except (ParametersInvalid, PatchError) as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return report_interrupt(program)


def _version() -> str:
    try:
        return metadata.version("mindspeed-rope")
    except metadata.PackageNotFoundError:
        return "(a source tree that is not installed)"
