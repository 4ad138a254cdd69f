"""Patch Megatron in processes that Ray, `multiprocessing` or a launcher starts."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from ..errors import ParametersInvalid
from ..import_hook import ImportHook
from . import flags, patch_all
from .options import Options, state

VARIABLE = "MINDSPEED_ROPE_KEYWORDS"
"""Holds the keywords of a worker's `patch_all`, as a JSON object."""

_STARTUP = str(Path(__file__).with_name("startup"))


def environment(**keywords: Any) -> dict[str, str]:
    """Environment variables with which a new Python process runs `patch_all(**keywords)`.

    It does so when it has imported Megatron, and one that never does imports nothing of ours. The
    process must see this package at the same path; elsewhere, use `setup`.
    """
    Options(**keywords)
    paths = [_STARTUP, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {VARIABLE: json.dumps(keywords), "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def setup(args: Any = None, *_: Any) -> None:
    """A start-up hook: run `patch_all`, with the keywords in `VARIABLE`, once Megatron is imported.

    Importing Megatron asks CUDA about its devices, and Ray tells a worker which are its own only
    after the hook has run. slime passes `args` that its driver parsed; our flags in them count.
    """
    state.launched_with = _keywords() | flags.keywords_of(args)
    if "megatron.core" in sys.modules:
        _patch()
    else:
        ImportHook.after_packages(("megatron",), "megatron.core", _patch)


def _patch() -> None:
    """The program's own `patch_all` may have come first, and its other keywords stay."""
    own = vars(state.keywords).items()
    patch_all(**{name: value for name, value in own if value != getattr(Options, name)})


def _keywords() -> dict[str, Any]:
    text = os.environ.get(VARIABLE) or "{}"
    try:
        keywords = json.loads(text)
        Options(**keywords)
    except (ValueError, TypeError) as error:
        raise ParametersInvalid(
            f"{VARIABLE} is {text!r}; it must be a JSON object of patch_all's keywords: {error}"
        ) from None
    return keywords
