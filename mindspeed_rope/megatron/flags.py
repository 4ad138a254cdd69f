"""Our flags in Megatron's own parser."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import ParametersInvalid
from ..patching import PatchManager
from . import checkpoints, mindspeed_llm, releases, spellings, yarn
from .options import DESTS, YARN_OPTIONS, Options, flag, say, state

_ROTARY = ("rope", "yarn", "mrope")
_PARSED = "rope_flags"
_MEGATRONS_YARN = {name for names in yarn.NAMES.values() for name in names[:2]}


class _Parsed(NamedTuple):
    """What only the parser knows. The arguments carry it as a plain tuple."""

    typed: tuple[str, ...] = ()
    foreign: tuple[str, ...] = ()
    """Flags of ours that the script, or another package, declared again for its own use."""


# Megatron's defaults tell a value that the script set from one that merely stands there.
_megatron_defaults: dict[str, Any] = {}


def register(patches: PatchManager) -> None:
    if not releases.has_trainer():
        return
    for name, wrap, reason in (
        ("add_megatron_arguments", _wrap_add_arguments, "add the flags"),
        ("validate_args", _wrap_validate, "check and apply the flags; restore a checkpoint's YaRN"),
    ):
        patches.register(f"megatron.training.arguments:{name}", wrap, reason)
    checkpoints.register(patches)


def keywords_of(args: Any) -> dict[str, Any]:
    """Our options, apart from defaults, in arguments that another process has validated."""
    if not hasattr(args, _PARSED):
        return {}
    ours = getattr(args, "rope_scaling_type", None) == "yarn"
    ours = ours and not _has_mindspeed_llm(_Parsed(*getattr(args, _PARSED)))
    values = {n: getattr(args, d, None) for n, d in DESTS.items() if ours or n not in YARN_OPTIONS}
    return {n: value for n, value in values.items() if value not in (None, getattr(Options, n))}


def _has_mindspeed_llm(parsed: _Parsed) -> bool:
    return {"rope_scaling_type", "longrope_freqs_type"} <= set(parsed.foreign)


def _wrap_add_arguments(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def add_megatron_arguments(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        result = stock(parser, *args, **kwargs)
        _megatron_defaults.update({action.dest: action.default for action in parser._actions})
        group = parser.add_argument_group("mindspeed_rope")
        for field in dataclasses.fields(Options):
            if flag(field.name) not in parser._option_string_actions:
                default = getattr(state.keywords, field.name)
                group.add_argument(flag(field.name), default=default, **field.metadata["parser"])
        spellings.declare(group, {action.dest for action in parser._actions})
        # MindSpeed, and many scripts, go on to declare some of the same flags. Theirs then count.
        parser.conflict_handler = parser._optionals.conflict_handler = "resolve"
        _record_parsing(parser)
        return result

    return add_megatron_arguments


def _record_parsing(parser: argparse.ArgumentParser) -> None:
    parse, watched = parser.parse_known_args, {*spellings.WATCHED, *DESTS.values()}
    ours = {s: a for s, a in parser._option_string_actions.items() if a.dest in watched}

    def parse_known_args(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        parsed, unknown = parse(args, namespace)
        words = {word.partition("=")[0] for word in (sys.argv[1:] if args is None else args)}
        typed = [action.dest for string, action in ours.items() if string in words]
        current = parser._option_string_actions
        foreign = [action.dest for s, action in ours.items() if current.get(s) is not action]
        added = [dest for dest in typed if dest not in _megatron_defaults and dest not in foreign]
        if added and getattr(parsed, "yaml_cfg", None):
            raise ParametersInvalid(
                f"--yaml-cfg makes Megatron drop all flags, {flag(added[0])} too; use the keywords "
                "of patch_all()"
            )
        setattr(parsed, _PARSED, (tuple(typed), tuple(foreign)))
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[method-assign,assignment]


def _wrap_validate(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def validate_args(args: argparse.Namespace, *rest: Any, **kwargs: Any) -> Any:
        position_type = args.position_embedding_type
        result = stock(args, *rest, **kwargs)
        if position_type in _ROTARY and position_type != args.position_embedding_type:
            say(
                f"--position-embedding-type {position_type} has no effect beside "
                "--use-rotary-position-embeddings"
            )
        _apply(args)
        return result

    return validate_args


def _apply(args: argparse.Namespace) -> None:
    parsed = _Parsed(*getattr(args, _PARSED, ()))
    typed = {dest: getattr(args, dest) for dest in parsed.typed if hasattr(args, dest)}
    given = dict(vars(state.keywords))
    for name, dest in DESTS.items():
        # A flag that someone else declared again has lost our keyword as its default.
        if hasattr(args, dest) and (dest in typed or dest not in parsed.foreign):
            given[name] = getattr(args, dest)
    fusion = {name: value for name, value in given.items() if name not in YARN_OPTIONS}
    if _has_mindspeed_llm(parsed):
        mindspeed_llm.hand_over_yarn(args, given, typed, parsed.typed)
        ours = {dest: value for dest, value in typed.items() if dest in DESTS.values()}
        state.set_flags(Options(**fusion), ours | {"rope_scaling_type": None})
        return
    for dest in set(parsed.foreign) - set(DESTS.values()):
        typed.pop(dest, None)
    spellings.translate(args, typed, given["rope_scaling_type"])

    saved = checkpoints.saved_arguments(args)
    numbers, restored = _choose_yarn(args, given, typed, saved)
    options = Options(**fusion, **numbers)
    _check_model(args, options, typed)
    has_yarn = bool(options.rope_scaling_type)
    unread = spellings.report_unread(args, typed, _megatron_defaults, has_yarn)
    if "use_rope_scaling" in unread:
        args.use_rope_scaling = False  # The user has been told, and the model would refuse it.
    if has_yarn:
        vars(args).update({name: getattr(options, name) for name in YARN_OPTIONS})
        spellings.fill_arguments(args, options)
    if spellings.model_kind(args) == "yarn" and args.rotary_percent < 1:
        _settle_partial_yarn(args, saved, has_yarn or options.use_fused_rotary_pos_emb)
    if saved is not None:
        checkpoints.report(args, saved, restored)
    state.set_flags(options, {dest: v for dest, v in typed.items() if dest not in unread})


def _settle_partial_yarn(args: argparse.Namespace, saved: Any, honoured: bool) -> None:
    """Stock's position type `yarn` drops `--rotary-percent`, so checkpoints record what applied."""
    percent = args.rotary_percent
    resumes = spellings.model_kind(saved) == "yarn" and percent == getattr(
        saved, "yarn_percent_typed", getattr(saved, "rotary_percent", 1)
    )
    applied = getattr(saved, "yarn_percent_applied", 1.0) if resumes else percent
    if applied == 1:
        say(f"--rotary-percent {percent} has no effect: the checkpoint rotated whole heads")
    elif not honoured:
        needs = "with --position-embedding-type yarn needs --use-fused-rotary-pos-emb"
        if resumes:
            raise ParametersInvalid(f"the checkpoint's --rotary-percent {percent} {needs}")
        say(f"--rotary-percent {percent} {needs}; Megatron alone rotates whole heads")
    args.yarn_percent_typed, args.rotary_percent = percent, applied
    args.yarn_percent_applied = applied if honoured else 1.0


def _choose_yarn(
    args: argparse.Namespace,
    given: dict[str, Any],
    typed: dict[str, Any],
    saved: argparse.Namespace | None,
) -> tuple[dict[str, Any], bool]:
    """The job's YaRN options, and whether the checkpoint supplied any.

    A typed flag, under any of its names, beats a keyword, which beats the checkpoint.
    """
    kind, rival = given["rope_scaling_type"], spellings.rival(args)
    keywords = {name: given[name] for name in yarn.NAMES if given[name] != getattr(Options, name)}
    inherited = checkpoints.yarn_of(saved) if saved is not None else None
    if kind != "yarn":
        # Megatron's own YaRN flags describe the model by themselves.
        native = checkpoints.yarn_of(args) and getattr(saved, "rope_scaling_type", None) != "yarn"
        if kind or rival or native or not inherited or not _is_rotary(args):
            return {k: v for k, v in keywords.items() if not kind or k in typed}, False
    if rival:
        raise yarn.contradiction(*rival)
    if inherited and not inherited.rounds and not kind:
        raise ParametersInvalid(
            "the checkpoint has Megatron's YaRN with an unrounded correction range; repeat its "
            "flags, or pass --rope-scaling-type none to drop it"
        )

    set_by_script = {
        name: getattr(args, name)
        for name in _MEGATRONS_YARN & _megatron_defaults.keys()
        if getattr(args, name, None) not in (None, _megatron_defaults[name])
    }
    chosen = keywords | spellings.yarn_numbers(typed | set_by_script)
    numbers = dict(zip(yarn.NAMES, inherited or (), strict=False))
    restored = not kind or any(
        name not in chosen and value != getattr(Options, name) for name, value in numbers.items()
    )
    numbers |= chosen
    if spellings.LENGTH in numbers and "yarn_scaling_factor" not in numbers:
        say("--rope-scaling-type yarn has no effect without --rope-scaling-factor")
    return numbers | {"rope_scaling_type": "yarn"}, restored


def _is_rotary(args: argparse.Namespace) -> bool:
    return args.position_embedding_type in _ROTARY or args.multi_latent_attention


def _check_model(args: argparse.Namespace, options: Options, typed: dict[str, Any]) -> None:
    for name in ("use_fused_rotary_pos_emb", "use_fused_mla_rope", "rope_scaling_type"):
        if getattr(options, name) and not _is_rotary(args):
            raise ParametersInvalid(
                f"--position-embedding-type is {args.position_embedding_type}; {flag(name)} "
                f"needs a rotary one: {', '.join(_ROTARY)}"
            )
    if options.use_fused_mla_rope and not args.multi_latent_attention:
        raise ParametersInvalid("--use-fused-mla-rope needs --multi-latent-attention")
    if typed.get("rope_scaling_type") == "llama3" and spellings.model_kind(args) != "rope":
        raise ParametersInvalid(
            "--rope-scaling-type llama3 needs --position-embedding-type rope, without MLA"
        )
    if not (
        options.use_fused_rotary_pos_emb or options.use_fused_mla_rope or args.apply_rope_fusion
    ):
        for name in ("backend", "rounding", "scope"):
            if DESTS[name] in typed:
                say(f"{flag(name)} has no effect on this model without --use-fused-rotary-pos-emb")
