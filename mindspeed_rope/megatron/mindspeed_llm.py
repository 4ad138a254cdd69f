"""YaRN's flags beside MindSpeed-LLM, which applies YaRN in its own layers from its arguments."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from typing import Any

from ..errors import ParametersInvalid
from . import checkpoints, spellings, yarn
from .options import Options, flag, say, state

# Its names for our options, where they differ.
_ARGUMENTS = {
    "yarn_scaling_factor": "rope_scaling_factor",
    "rope_scaling_beta_fast": "beta_fast",
    "rope_scaling_beta_slow": "beta_slow",
}


def hand_over_yarn(
    args: argparse.Namespace, given: dict[str, Any], typed: dict[str, Any], named: Collection[str]
) -> None:
    """Fill its arguments from our flags and keywords, and else from the checkpoint.

    `named` holds every typed flag, also those that it stores under another name.
    """
    args.rope_scaling_type = args.rope_scaling_type or state.keywords.rope_scaling_type
    ours = {name: given[name] for name in yarn.NAMES if given[name] != getattr(Options, name)}
    saved = checkpoints.saved_arguments(args)
    inherited = checkpoints.yarn_of(saved) if saved is not None else None
    restored = False
    if inherited and args.rope_scaling_type in (None, "yarn"):
        restored, args.rope_scaling_type = args.rope_scaling_type is None, "yarn"
        for option, value in zip(yarn.NAMES, inherited, strict=False):
            name = _ARGUMENTS.get(option, option)
            if option not in ours and {option, *spellings.ALIASES[option]}.isdisjoint(named):
                restored |= getattr(args, name) != value and name != "rope_scaling_factor"
                setattr(args, name, value)

    if args.rope_scaling_type == "yarn":
        for option, value in (ours | spellings.yarn_numbers(typed)).items():
            setattr(args, _ARGUMENTS.get(option, option), value)
        if getattr(args, spellings.LENGTH) is None:
            raise ParametersInvalid(f"--rope-scaling-type yarn needs {flag(spellings.LENGTH)}")
        if not args.multi_latent_attention:
            _check_factor(args, ours, named, inherited)
    elif "yarn_scaling_factor" in ours:
        raise ParametersInvalid("--yarn-scaling-factor needs --rope-scaling-type yarn")
    if saved is not None:
        checkpoints.report(args, saved, restored)


def _check_factor(
    args: argparse.Namespace,
    ours: dict[str, Any],
    named: Collection[str],
    inherited: yarn.Yarn | None,
) -> None:
    """Without MLA it reads no factor, so one that was asked for may not be the one that applies."""
    factor, ratio = (
        args.rope_scaling_factor,
        args.max_position_embeddings / getattr(args, spellings.LENGTH),
    )
    if ratio == factor:
        return
    why = (
        "without MLA, MindSpeed-LLM takes YaRN's factor from --max-position-embeddings over the "
        f"original length, which is {ratio:g}"
    )
    if "yarn_scaling_factor" in ours:
        raise ParametersInvalid(f"--yarn-scaling-factor is {factor:g}; {why}")
    if "rope_scaling_factor" in named:
        say(f"--rope-scaling-factor has no effect: {why}")
    elif inherited and spellings.LENGTH not in ours and spellings.LENGTH not in named:
        raise ParametersInvalid(
            f"the checkpoint's YaRN factor is {factor:g}; {why}. To mean that, type "
            f"{flag(spellings.LENGTH)} {inherited.length}"
        )
