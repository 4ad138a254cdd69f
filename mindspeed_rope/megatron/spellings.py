"""MindSpeed-LLM's and Megatron's RoPE flags: each is translated, refused or reported."""

from __future__ import annotations

import argparse
from typing import Any

from ..errors import ParametersInvalid
from . import yarn
from .options import Options, flag, say

LENGTH = "rope_scaling_original_max_position_embeddings"

# Other names of each YaRN option among the parsed arguments.
ALIASES = {option: list(dict.fromkeys(names[:2])) for option, names in yarn.NAMES.items()}
ALIASES["yarn_scaling_factor"].append("rope_scaling_factor")

# The values that Megatron's Llama 3 scaling is fixed to.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}

_ACCEPTED = {
    "beta_fast": (float, "The same as --rope-scaling-beta-fast."),
    "beta_slow": (float, "The same as --rope-scaling-beta-slow."),
    "low_freq_factor": (float, "For --rope-scaling-type llama3; it must be 1."),
    "high_freq_factor": (float, "For --rope-scaling-type llama3; it must be 4."),
    "original_max_position_embeddings": (int, "The length that the model was first trained at."),
}

_NO_LONGROPE = "Megatron has no LongRoPE; its nearest is --rope-scaling-type yarn"
_REFUSED_TYPES = {
    "longrope": _NO_LONGROPE,
    "plm": "it is plain RoPE, which is Megatron's default, or --rope-type rope with MLA",
}
_REFUSED = {
    "use_glm_rope": "Megatron's equivalent is --rotary-interleaved, with --rotary-percent 0.5",
    "partial_rotary_factor": "Megatron's equivalent is --rotary-percent",
    "dynamic_factor": "Megatron's equivalent is a --rotary-base of base * (factor * seq_length / "
    "max_position_embeddings - factor + 1) ** (d / (d - 2)), for heads of size d",
    "qk_rope_head_dim": "Megatron's equivalent is --qk-pos-emb-head-dim",
    "rope_theta": "Megatron's equivalent is --rotary-base",
    "rope_factor": "Megatron's equivalent is --rotary-scaling-factor",
    "compress_rope_theta": "Megatron's equivalent is --csa-compress-rotary-base",
    "apply_rope_no_in_complex": "leave it out: Megatron never rotates in complex numbers",
    **dict.fromkeys(
        ("longrope_freqs_type", "long_factor", "short_factor", "long_mscale", "short_mscale"),
        _NO_LONGROPE,
    ),
}

# The kinds of model that read each of Megatron's own flags: a position type, or MLA's rope type.
_PLAIN, _MLA = {"rope", "mrope", "yarn"}, {"mla rope", "mla yarn"}
_READERS = {
    "rotary_base": _PLAIN | _MLA,
    "rotary_percent": _PLAIN | {"mla rope"},
    "rotary_interleaved": _PLAIN,
    "rotary_seq_len_interpolation_factor": _PLAIN,
    "no_rope_freq": _PLAIN,
    "use_rope_scaling": {"rope"},
    "rope_scaling_factor": {"llama3"},
    "mrope_section": {"mrope"},
    "rope_type": _MLA | {"rope"},
    "rotary_scaling_factor": _MLA | {"yarn"},
    "mscale": {"mla yarn", "yarn"},
    "mscale_all_dim": _MLA | {"yarn"},
    "original_max_position_embeddings": {"mla yarn"},
    "yarn_original_max_position_embeddings": {"yarn"},
    "yarn_beta_fast": {"yarn"},
    "yarn_beta_slow": {"yarn"},
    yarn.ROUNDS: {"yarn"},
    "csa_compress_rotary_base": set(),
    "dsa_indexer_rope_interleaved": set(),
}

WATCHED = {*_READERS, *_ACCEPTED, *_REFUSED}
"""The arguments, beside our options, of which we need to know whether they were typed."""


def declare(group: Any, taken: set[str]) -> None:
    """Add MindSpeed-LLM's flags that are not `taken`. Untyped, they leave no argument behind."""
    for dest, (kind, text) in _ACCEPTED.items():
        if dest not in taken:
            group.add_argument(flag(dest), type=kind, help=text, default=argparse.SUPPRESS)
    for dest in sorted(_REFUSED.keys() - taken):
        group.add_argument(
            flag(dest), nargs="?", const=True, help=argparse.SUPPRESS, default=argparse.SUPPRESS
        )


def translate(args: argparse.Namespace, typed: dict[str, Any], kind: str | None) -> None:
    """Refuse what Megatron cannot do, and turn the scaling type `llama3` into its own flag."""
    refused = [(flag(dest), _REFUSED[dest]) for dest in typed if dest in _REFUSED]
    if kind in _REFUSED_TYPES:
        refused.insert(0, (f"--rope-scaling-type {kind}", _REFUSED_TYPES[kind]))
    if refused:
        raise ParametersInvalid("{} works only beside MindSpeed-LLM: {}".format(*refused[0]))
    for dest, fixed in _LLAMA3.items():
        if kind == "llama3" and typed.get(dest, fixed) != fixed:
            raise ParametersInvalid(
                f"{flag(dest)} is {typed[dest]}; Megatron's equivalent of --rope-scaling-type "
                f"llama3 is --use-rope-scaling, in which it is always {fixed}"
            )
        if kind != "llama3" and dest in typed and dest not in _READERS:
            raise ParametersInvalid(f"{flag(dest)} needs --rope-scaling-type llama3")
    if kind == "llama3":
        args.use_rope_scaling = typed["use_rope_scaling"] = True
        typed.pop("original_max_position_embeddings", None)


def yarn_numbers(chosen: dict[str, Any]) -> dict[str, Any]:
    """The YaRN options that `chosen` holds under any of their names, which must agree."""
    numbers = {}
    for option, aliases in ALIASES.items():
        names = [name for name in (option, *aliases) if name in chosen]
        for name in names:
            numbers[option] = chosen[names[0]]
            if chosen[name] != numbers[option]:
                why = f"whose {flag(names[0])} is {numbers[option]}"
                raise yarn.contradiction(name, chosen[name], why)
    return numbers


def rival(args: argparse.Namespace) -> tuple[str, Any, str] | None:
    """A setting of Megatron's that our YaRN cannot be combined with, its value, and why."""
    for name in ("use_rope_scaling", "rotary_seq_len_interpolation_factor"):
        if getattr(args, name, None):
            return name, getattr(args, name), "which stretches RoPE itself"
    if getattr(args, yarn.ROUNDS, None) is False:
        return yarn.ROUNDS, False, "which rounds that range"
    if args.multi_latent_attention and getattr(args, "rope_type", None) == "rope":
        return "--rope-type", "rope", "which needs yarn for MLA"
    return None


def fill_arguments(args: argparse.Namespace, options: Options) -> None:
    """Fill Megatron's own YaRN arguments, from which it builds its config."""
    for option, names in yarn.NAMES.items():
        for name in (names.mla, names.other):
            if hasattr(args, name):
                setattr(args, name, getattr(options, option))
    setattr(args, yarn.ROUNDS, True)
    if args.multi_latent_attention and hasattr(args, "rope_type"):
        args.rope_type = "yarn"


def model_kind(args: argparse.Namespace) -> str:
    if getattr(args, "multi_latent_attention", False):
        return f"mla {getattr(args, 'rope_type', None) or 'yarn'}"
    return getattr(args, "position_embedding_type", "none")


def report_unread(
    args: argparse.Namespace, typed: dict[str, Any], defaults: dict[str, Any], has_yarn: bool
) -> set[str]:
    """Name the typed flags that this model does not read, and return them.

    Stock Megatron runs with its own, so they get a warning. Those that we add are an error.
    """
    kind = model_kind(args)
    kinds = {kind, "llama3"} if kind == "rope" and args.use_rope_scaling else {kind}
    aliases = {yarn.ROUNDS, *(name for names in ALIASES.values() for name in names)}
    sparse = getattr(args, "experimental_attention_variant", None) in ("dsa", "dsv4_hybrid")
    unread = set()
    for dest, value in typed.items():
        if has_yarn and dest in aliases:
            continue
        if dest in _ACCEPTED and dest in aliases and dest not in defaults:
            if kind != "mla yarn" or not dest.startswith("beta"):  # MLA's config has the betas.
                raise ParametersInvalid(f"{flag(dest)} needs --rope-scaling-type yarn")
        elif dest in _READERS and not (sparse or kinds & _READERS[dest]):
            unread.add(dest)
            if value != defaults.get(dest) or dest == "rope_scaling_factor":
                say(f"{flag(dest)} has no effect {_on(kind, dest)}")
    return unread


def _on(kind: str, dest: str) -> str:
    if kind.startswith("mla"):
        return f"on MLA with --rope-type {kind.split()[1]}"
    if kind == "rope" and dest == "rope_scaling_factor":
        return "without --use-rope-scaling or --rope-scaling-type"
    return f"with --position-embedding-type {kind}"
