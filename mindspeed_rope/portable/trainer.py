"""Start Megatron's trainer with defaults that this host can run."""

from __future__ import annotations

import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mindspeed_rope.patching import PatchManager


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
        _only_with_makefile,
        "a wheel has the built dataset helper and no Makefile",
    )


def _with_defaults(
    defaults: Mapping[str, object], parse_args: Callable[..., Namespace]
) -> Callable[..., Namespace]:
    @functools.wraps(parse_args)
    def parse(extra_args_provider: Any = None, *args: Any, **kwargs: Any) -> Namespace:
        # As parser defaults they lose to any typed flag, and to the script's own defaults.
        def provider(parser: ArgumentParser) -> ArgumentParser:
            parser.set_defaults(**defaults)
            return extra_args_provider(parser) if extra_args_provider else parser

        return parse_args(provider, *args, **kwargs)

    return parse


def _only_with_makefile(compile_helpers: Callable[[], None]) -> Callable[[], None]:
    makefile = Path(compile_helpers.__code__.co_filename).with_name("Makefile")

    @functools.wraps(compile_helpers)
    def compile_if_checkout() -> None:
        if makefile.exists():
            compile_helpers()

    return compile_if_checkout
