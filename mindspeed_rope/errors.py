"""The error for bad input, shared by every layer, and the commands' answer to Ctrl-C."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator


class ParametersInvalid(ValueError):
    """An argument, flag or file is unusable. The message names it, what came and what is needed."""


def report_interrupt(program: str) -> int:
    """Say in one line that Ctrl-C has ended `program`, and return its exit status."""
    print(f"{program}: interrupted", file=sys.stderr)
    return 128 + signal.SIGINT


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """Our command imports the package, and so torch, before its `main` can catch Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt:
        as_module = sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] == __package__
        if as_module or os.path.basename(sys.argv[0]) == "mindspeed-rope":
            sys.exit(report_interrupt("mindspeed-rope"))
        raise
