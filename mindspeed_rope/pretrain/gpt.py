"""Hand a request to Megatron's own `pretrain`."""

from __future__ import annotations

import functools
import math
import sys
import tempfile
import traceback
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, get_tokenizer, pretrain
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func

from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.pretrain import text
from mindspeed_rope.pretrain.flags import command_line
from mindspeed_rope.pretrain.request import Parser, Request
from mindspeed_rope.pretrain.step import forward_step


def megatron_parser() -> Parser:
    """A parser with all of Megatron's flags, and those that `patch_all()` adds."""
    parser = Parser(usage="%(prog)s [FLAGS ...]", allow_abbrev=False)
    arguments.add_megatron_arguments(parser)
    return parser


def pretrain_gpt(request: Request) -> None:
    """Train as `request` says, with Megatron's model, data loader, optimizer and checkpoints."""
    argv = command_line(request, megatron_parser())
    with tempfile.TemporaryDirectory(prefix="mindspeed-rope-") as scratch:
        prefix = str(Path(scratch, "text"))
        if request.corpus:
            # With an empty cache path each rank keeps its indices in memory: nodes share no files.
            argv = ["--data-path", prefix, "--data-cache-path=", *argv]
        args, config = _configure(argv, request.verbose)
        if args.save:
            _check_writable(args.save)

        def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
            if request.corpus and not Path(f"{prefix}.idx").exists():
                as_bytes = args.tokenizer_type == "NullTokenizer"
                count = text.write_dataset(request.corpus, prefix, get_tokenizer(), as_bytes)
                text.check_split(count, args.split, config.data.dataset.split_matrix)
            return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **_: True)

        datasets.is_distributed = True  # type: ignore[attr-defined]
        step = functools.partial(forward_step, build_loss_func(config))
        pretrain(config, datasets, ModelType.encoder_or_decoder, step)


def _check_writable(folder: str) -> None:
    """Fail now rather than at the first checkpoint, when the training would be lost."""
    if "://" in folder:
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ParametersInvalid(f"cannot write to --save {folder}: {error.strerror}") from error


def _check_sections(args: Namespace) -> None:
    pairs = math.ceil(int(args.kv_channels * args.rotary_percent) / 2)
    if sum(args.mrope_section) != pairs or min(args.mrope_section) < 0:
        raise ParametersInvalid(
            f"--mrope-section must share out the {pairs} pairs of channels that a head rotates, "
            f"got {args.mrope_section}"
        )


def _configure(argv: list[str], verbose: bool) -> tuple[Namespace, Any]:
    try:
        with mock.patch.object(sys, "argv", [sys.argv[0], *argv]):
            args = arguments.parse_and_validate_args()
        if args.transformer_impl == "transformer_engine" and not find_spec("transformer_engine"):
            raise ParametersInvalid(
                "--transformer-impl transformer_engine needs Transformer Engine, which is not "
                "installed; leave the flag out to use Megatron's local layers"
            )
        if args.position_embedding_type == "mrope" and not args.multi_latent_attention:
            _check_sections(args)
        if args.sft or args.dataloader_inter_document_masking:
            # Pipeline stages cannot work out a packed row's shape from the flags.
            args.variable_seq_lengths = args.pipeline_model_parallel_size > 1
        config = argument_utils.pretrain_cfg_container_from_args(
            args,
            argument_utils.gpt_config_from_args(args),
            data_cfg=argument_utils.gpt_data_config_from_args(args),
        )
        config.validate()
    except (AssertionError, ValueError, OSError) as error:
        if verbose or isinstance(error, ParametersInvalid):
            raise
        # Many of Megatron's assertions have no message, but their source names the flags.
        reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        raise ParametersInvalid(f"Megatron refuses these flags: {reason}") from error
    set_run_config(config)
    return args, config
