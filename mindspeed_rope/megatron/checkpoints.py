"""A checkpoint's YaRN is part of its model, so a job that loads it starts from that YaRN."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import importlib
import io
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ..errors import ParametersInvalid
from ..patching import PatchManager
from . import releases, spellings, yarn
from .options import Options, flag, say, state
from .yarn import Yarn

_CHECKPOINTING = "megatron.training.checkpointing"
_GLOBAL_VARS = "megatron.training.global_vars"


def register(patches: PatchManager) -> None:
    target = f"{_CHECKPOINTING}:check_checkpoint_args"
    patches.register(target, _wrap_check, "refuse to resume a YaRN checkpoint without its YaRN")


def saved_arguments(args: argparse.Namespace) -> argparse.Namespace | None:
    """Those of the checkpoint that this job will load, if it can be read this early."""
    checkpointing, load = importlib.import_module(_CHECKPOINTING), torch.load

    def load_lazily(file: Any, *rest: Any, **kwargs: Any) -> Any:
        """The `torch` format keeps the arguments in one file with all weights."""
        kwargs["mmap"] = isinstance(file, str)
        return load(file, *rest, **kwargs)

    for name in ("load", "pretrained_checkpoint"):
        if not getattr(args, name, None):
            continue
        scratch = copy.copy(args)
        scratch.exit_on_missing_checkpoint = False
        # Megatron reports an unreadable checkpoint when it loads it; then `_wrap_check` runs too.
        with (
            contextlib.suppress(Exception, SystemExit),
            contextlib.redirect_stdout(io.StringIO()),
            mock.patch.object(torch, "load", load_lazily),
            # MindSpeed-LLM's loader reads the global arguments, which are not set yet.
            mock.patch(f"{_GLOBAL_VARS}._GLOBAL_ARGS", scratch),
        ):
            result = checkpointing.load_args_from_checkpoint(scratch, load_arg=name)
            if isinstance(result, tuple):
                return result[1]
    return None


def yarn_of(args: argparse.Namespace) -> Yarn | None:
    """The YaRN of a job's or a checkpoint's arguments: ours, MindSpeed-LLM's or Megatron's own."""
    kind = spellings.model_kind(args)
    if getattr(args, "rope_scaling_type", None) == "yarn":
        names = {option: option for option in yarn.NAMES}
        if hasattr(args, "longrope_freqs_type"):
            return _of_mindspeed_llm(args)
    elif kind in ("yarn", "mla yarn"):
        names = {option: spelling.mla for option, spelling in yarn.NAMES.items()}
        if kind == "yarn":
            names |= {o: n.other for o, n in yarn.NAMES.items() if hasattr(args, n.other)}
    else:
        return None
    length = releases.default_mla_length(args) if kind == "mla yarn" else 4096
    defaults = vars(Options()) | {spellings.LENGTH: length}
    values = {option: getattr(args, name, None) for option, name in names.items()}
    numbers = [defaults[option] if value is None else value for option, value in values.items()]
    found = Yarn._make([*numbers, kind != "yarn" or getattr(args, yarn.ROUNDS, None) is not False])
    return None if found.factor == 1 else found


def _of_mindspeed_llm(args: argparse.Namespace) -> Yarn | None:
    """MindSpeed-LLM reads the factor for MLA alone, and otherwise divides the two lengths."""
    length = getattr(args, spellings.LENGTH)
    mla = getattr(args, "multi_latent_attention", False)
    factor = length and (args.rope_scaling_factor if mla else args.max_position_embeddings / length)
    if factor in (None, 1):
        return None
    return Yarn(
        factor,
        length,
        getattr(args, "beta_fast", Options.rope_scaling_beta_fast),
        getattr(args, "beta_slow", Options.rope_scaling_beta_slow),
        args.rope_scaling_mscale,
        args.rope_scaling_mscale_all_dim,
    )


def report(args: argparse.Namespace, saved: argparse.Namespace, restored: bool) -> None:
    """Say in one line that the job's YaRN came from the checkpoint, or that it differs."""
    theirs, ours = yarn_of(saved), yarn_of(args)
    state.checkpoint_yarn = theirs
    if theirs != ours:
        say(f"the checkpoint has {_spell(theirs, ours)}; this job uses {_spell(ours, theirs)}")
    elif restored:
        say(f"restored YaRN from the checkpoint: {_spell(ours)}")


def _spell(found: Yarn | None, other: Yarn | None = None) -> str:
    """The flags of `found`, without those that `other` shares."""
    if found is None:
        return "no YaRN"
    words = [] if other else ["--rope-scaling-type yarn"]
    for index, option in enumerate(yarn.NAMES):
        if found[index] != (other[index] if other else getattr(Options, option)):
            words.append(f"{flag(option)} {found[index]:.10g}")
    if found.rounds != (other.rounds if other else True):
        words.append(f"--{'' if found.rounds else 'no-'}yarn-correction-range-round-to-int")
    return " ".join(words)


def _wrap_check(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For a checkpoint that was named, or could be read, only after the flags were checked."""

    @functools.wraps(stock)
    def check_checkpoint_args(checkpoint_args: Any, *rest: Any, **kwargs: Any) -> Any:
        args = importlib.import_module(_GLOBAL_VARS).get_args()
        theirs, ours = yarn_of(checkpoint_args), yarn_of(args)
        if theirs and theirs not in (ours, state.checkpoint_yarn):
            if ours is None and not getattr(args, "rope_scaling_type", None):
                raise ParametersInvalid(
                    f"the checkpoint has YaRN, and this model was built without. Pass "
                    f"{_spell(theirs)}, or --rope-scaling-type none to drop it"
                )
            report(args, checkpoint_args, restored=False)
        return stock(checkpoint_args, *rest, **kwargs)

    return check_checkpoint_args
