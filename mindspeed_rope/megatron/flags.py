"""Our flags in Megatron's own parser."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..errors import ParametersInvalid
from ..patching import PatchManager
from . import releases, yarn
from .options import DESTS, YARN_OPTIONS, Options, flag, state

_ROTARY = ("rope", "yarn", "mrope")

# Megatron's defaults tell what the user typed from what merely stands there.
_megatron_defaults: dict[str, Any] = {}


def register(patches: PatchManager) -> None:
    if not releases.has_trainer():
        return
    for target, wrap, reason in (
        ("arguments:add_megatron_arguments", _wrap_add_arguments, "add the flags"),
        ("arguments:validate_args", _wrap_validate, "check and apply the flags"),
        ("checkpointing:load_args_from_checkpoint", _wrap_load_args, "restore the YaRN flags"),
    ):
        patches.register(f"megatron.training.{target}", wrap, reason)


def _wrap_add_arguments(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def add_megatron_arguments(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        result = stock(parser, *args, **kwargs)
        _megatron_defaults.update({action.dest: action.default for action in parser._actions})
        group = parser.add_argument_group("mindspeed_rope")
        for field in dataclasses.fields(Options):
            default = getattr(state.keywords, field.name)
            group.add_argument(flag(field.name), default=default, **field.metadata["parser"])
        return result

    return add_megatron_arguments


def _wrap_validate(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def validate_args(args: argparse.Namespace, *rest: Any, **kwargs: Any) -> Any:
        given = {name: getattr(args, dest) for name, dest in DESTS.items() if hasattr(args, dest)}
        options = dataclasses.replace(state.keywords, **given)
        result = stock(args, *rest, **kwargs)
        for name in ("use_fused_rotary_pos_emb", "use_fused_mla_rope", "rope_scaling_type"):
            if getattr(options, name) and args.position_embedding_type not in _ROTARY:
                raise ParametersInvalid(
                    f"--position-embedding-type is {args.position_embedding_type}; {flag(name)} "
                    f"needs a rotary one: {', '.join(_ROTARY)}"
                )
        if options.use_fused_mla_rope and not args.multi_latent_attention:
            raise ParametersInvalid("--use-fused-mla-rope needs --multi-latent-attention")
        state.set_flags(options)
        if options.rope_scaling_type:
            yarn.fill_arguments(args, _megatron_defaults)
        return result

    return validate_args


def _wrap_load_args(stock: Callable[..., Any]) -> Callable[..., Any]:
    """With `--use-checkpoint-args`, YaRN is part of the model, like its rotary base."""

    @functools.wraps(stock)
    def load_args_from_checkpoint(args: argparse.Namespace, *rest: Any, **kwargs: Any) -> Any:
        result = stock(args, *rest, **kwargs)
        saved = result[1] if isinstance(result, tuple) else None
        if getattr(saved, "rope_scaling_type", None) and not getattr(args, "rope_scaling_type", 0):
            for name in YARN_OPTIONS:
                setattr(args, name, getattr(saved, name, getattr(Options, name)))
        return result

    return load_args_from_checkpoint
