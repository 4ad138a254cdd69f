"""Start Megatron's trainer with defaults that this host can run."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from mindspeed_rope.patching import PatchManager
from mindspeed_rope.portable import adaptors


def register(patches: PatchManager, defaults: Mapping[str, object]) -> None:
    """Declare the trainer's patches. `defaults` are keyed like the attributes of its `args`."""
    patches.register(
        "megatron.training.arguments:parse_args",
        functools.partial(_with_defaults, defaults),
        "its defaults assume CUDA, Transformer Engine and apex",
        optional=True,
    )
    patches.register(
        "megatron.core.datasets.utils:compile_helpers",
        _for_this_python,
        "a wheel has the built dataset helper and no Makefile",
    )


def _with_defaults(
    defaults: Mapping[str, object], parse_args: Callable[..., Namespace]
) -> Callable[..., Namespace]:
    @functools.wraps(parse_args)
    def parse(extra_args_provider: Any = None, *args: Any, **kwargs: Any) -> Namespace:
        # As parser defaults they lose to any typed flag, and to the script's own defaults.
        def provider(parser: ArgumentParser) -> ArgumentParser:
            if not adaptors.loaded():  # One that came after `enable()` has what these do without.
                parser.set_defaults(**defaults)
            return extra_args_provider(parser) if extra_args_provider else parser

        parsed = parse_args(provider, *args, **kwargs)
        if parsed.world_size == 1:  # It needs no launcher, and no other rank looks for its port.
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
            os.environ.setdefault("MASTER_PORT", "0")
        return parsed

    return parse


def _for_this_python(compile_helpers: Callable[[], None]) -> Callable[[], None]:
    makefile = Path(compile_helpers.__code__.co_filename).with_name("Makefile")

    @functools.wraps(compile_helpers)
    def compile_if_checkout() -> None:
        if not makefile.exists():
            return
        # The Makefile asks the PATH's python3 and python3-config, which need not be this Python:
        # a virtual environment has no python3-config of its own.
        this_python = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
            "MAKEFLAGS": f"LIBEXT={sysconfig.get_config_var('EXT_SUFFIX')}",
        }
        with mock.patch.dict(os.environ, this_python):
            compile_helpers()

    return compile_if_checkout
