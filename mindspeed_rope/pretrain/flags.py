"""Merge the defaults, the preset and the typed flags into one command line for Megatron."""

from __future__ import annotations

import difflib
import math
import os
from argparse import Namespace
from collections.abc import Mapping

from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.pretrain.preset import Setting
from mindspeed_rope.pretrain.request import Parser, Request, flag_names, remaining
from mindspeed_rope.pretrain.text import BYTE_VOCABULARY

_DEFAULTS = {
    "num-layers": 2,
    "hidden-size": 128,
    "num-attention-heads": 4,
    "seq-length": 128,
    "position-embedding-type": "rope",
    "hidden-dropout": 0,
    "attention-dropout": 0,
    "train-iters": 100,
    "lr": 3e-3,
    "lr-decay-style": "cosine",
    "lr-warmup-fraction": 0.1,
    "log-interval": 10,
    "num-workers": 0,
    "tokenizer-type": "NullTokenizer",
}
_MICRO_BATCH = 8

# Megatron takes zero for these, and then fails far from the cause.
_COUNTS = """
    train-iters train-samples seq-length num-layers hidden-size num-attention-heads log-interval
    micro-batch-size global-batch-size tensor-model-parallel-size pipeline-model-parallel-size
    context-parallel-size
""".split()  # noqa: SIM905

# Each needs a forward step of its own.
_OTHER_TRAINERS = {
    "dynamic-context-parallel",
    "overlap-moe-expert-parallel-comm",
    "sequence-packing-scheduler",
    "use-varlen-dataset",
    "yaml-cfg",
}


def command_line(request: Request, parser: Parser) -> list[str]:
    """Megatron's arguments for `request`. `parser` holds Megatron's flags."""
    for name in flag_names(request.typed):
        _option(name, parser)
    parser.parse_args(request.typed)
    if unsupported := request.given & _OTHER_TRAINERS:
        raise ParametersInvalid(
            f"pretrain does not support --{min(unsupported)}; use your own script with "
            "`mindspeed-rope run SCRIPT ...`"
        )
    if request.corpus and "data-cache-path" in request.given:
        raise ParametersInvalid(
            "--data-cache-path needs --data-path or --mock-data: each rank indexes a text in memory"
        )
    chosen = _words(request.preset, parser) + request.typed

    def with_defaults(defaults: Mapping[str, object]) -> list[str]:
        settings = {name: Setting([str(value)], "defaults") for name, value in defaults.items()}
        return _words(remaining(settings, flag_names(chosen)), parser) + chosen

    args = parser.parse_args(with_defaults(_DEFAULTS))
    for name in _COUNTS:
        count = getattr(args, name.replace("-", "_"))
        if count is not None and count < 1:
            raise ParametersInvalid(f"--{name} must be at least 1, got {count}")
    return with_defaults(_DEFAULTS | _dependent_defaults(args, request.given))


def _dependent_defaults(args: Namespace, given: set[str]) -> dict[str, object]:
    """Defaults that have to fit the other flags."""
    defaults: dict[str, object] = {"micro-batch-size": _MICRO_BATCH}
    if args.global_batch_size:
        replica = (
            args.tensor_model_parallel_size
            * args.pipeline_model_parallel_size
            * args.context_parallel_size
        )
        share = args.global_batch_size * replica // int(os.environ.get("WORLD_SIZE", 1))
        defaults["micro-batch-size"] = math.gcd(_MICRO_BATCH, share)
    if length := args.max_seq_length_per_sample or args.seq_length or args.encoder_seq_length:
        defaults["max-position-embeddings"] = length
    if args.tokenizer_type == "NullTokenizer":
        defaults["vocab-size"] = BYTE_VOCABULARY
    if args.context_parallel_size > 1 and (args.dataloader_inter_document_masking or args.sft):
        # Padding leaves the ranks unequal numbers of tokens, so their means must not be averaged.
        defaults["calculate-per-token-loss"] = True
    if args.position_embedding_type == "mrope" and not args.multi_latent_attention:
        defaults["use-fused-rotary-pos-emb"] = True  # Megatron's own default covers only "rope".
    evaluates = args.eval_iters > 0 and given & {"eval-iters", "eval-interval", "skip-train"}
    defaults["eval-iters"] = 10 if evaluates else 0
    defaults["split"] = "9,1,0" if evaluates or args.full_validation else "1,0,0"
    return defaults


def _words(settings: Mapping[str, Setting], parser: Parser) -> list[str]:
    words = []
    for name, setting in settings.items():
        try:
            spelled = _spell(_option(name, parser), setting, parser)
            parser.parse_args(spelled)
        except ParametersInvalid as error:
            raise ParametersInvalid(f"{setting.origin}: {error}") from None
        words += spelled
    return words


def _spell(option: str, setting: Setting, parser: Parser) -> list[str]:
    options, values = parser._option_string_actions, setting.values
    if options[option].nargs != 0:
        return [f"{option}={values[0]}"] if len(values) == 1 else [option, *values]
    if setting.truth is None:
        answer = " ".join(values)
        raise ParametersInvalid(f"{option} is a switch: it takes true or false, got {answer!r}")
    if setting.truth:
        return [option]
    # Leaving a switch out is not enough where it has a negated twin and is on by default.
    negated = f"--no-{option[2:]}"
    return [negated] if negated in options else []


def _option(name: str, parser: Parser) -> str:
    """The option called `name`, or an error that suggests the nearest."""
    option, known = f"--{name}", parser._option_string_actions
    if option in known:
        return option
    nearest = difflib.get_close_matches(option, known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else "--help-megatron lists them all"
    raise ParametersInvalid(f"unknown flag {option}; {hint}")
