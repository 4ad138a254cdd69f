"""One micro-batch: from the data loader's rows to the model's losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import flatten_batch_for_packed_sequences
from megatron.training import get_args, get_tokenizer
from torch.nn.functional import pad

from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.portable.context_parallel import tokens_of_rank

Batch = dict[str, torch.Tensor]

_PER_TOKEN = ("tokens", "labels", "loss_mask", "position_ids")


def forward_step(
    loss: Callable[..., Any], batches: Iterator[Batch], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    """Megatron's forward step. Every rank reads the batch itself, so none is broadcast."""
    args = get_args()
    batch = next(batches)
    _check_tokens(batch)
    size, packed = args.context_parallel_size, None
    if "cu_seqlens" in batch:
        multiple = 2 * size if size > 1 else 1
        if size > 1 and args.sequence_parallel:
            multiple *= args.tensor_model_parallel_size
        row = batch["tokens"].shape[1]
        batch, lengths = _pack(batch, multiple)
        packed = _describe(lengths, row if size == 1 else None)
    else:
        lengths = [batch["tokens"].shape[1]]

    mine = tokens_of_rank(lengths, size, parallel_state.get_context_parallel_rank())
    tokens, labels, loss_mask, positions = (batch[key][:, mine].cuda() for key in _PER_TOKEN)
    if args.position_embedding_type == "mrope":
        # Text is at the same position in time, height and width. Megatron takes out a rank's share.
        positions = batch["position_ids"].cuda().expand(3, -1, -1)
    mask = batch["attention_mask"][:, :, mine].cuda() if "attention_mask" in batch else None
    losses = model(
        tokens, positions, mask, labels=labels, loss_mask=loss_mask, packed_seq_params=packed
    )
    return losses, functools.partial(loss, loss_mask, model=model)


def _check_tokens(batch: Batch) -> None:
    # Under tensor parallelism an id beyond the vocabulary would silently embed as zeros.
    lowest = int(batch["tokens"].min())
    highest = max(int(batch["tokens"].max()), int(batch["labels"].max()))
    vocabulary = get_tokenizer().vocab_size
    if lowest < 0 or highest >= vocabulary:
        raise ParametersInvalid(
            f"the data holds token {lowest if lowest < 0 else highest}, outside the vocabulary of "
            f"{vocabulary}; give the --vocab-size or --tokenizer-type that the data was made with"
        )


def _pack(batch: Batch, multiple: int) -> tuple[Batch, list[int]]:
    """Lay all documents in one row, each padded to `multiple` with tokens that carry no loss."""
    batch = flatten_batch_for_packed_sequences(batch)
    lengths = batch.get("cu_seqlens_padded", batch["cu_seqlens"])[0].diff().tolist()
    padded = [math.ceil(length / multiple) * multiple for length in lengths]

    def spread(row: torch.Tensor) -> torch.Tensor:
        documents = zip(row.split(lengths, dim=1), padded, strict=True)
        return torch.cat([pad(part, (0, width - part.shape[1])) for part, width in documents], 1)

    return {key: spread(batch[key]) for key in _PER_TOKEN}, padded


def _describe(lengths: list[int], tokens_per_sample: int | None) -> PackedSeqParams:
    # Padding may count as text: it follows its document, so causal attention never looks at it.
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).cuda()
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
        tokens_per_sample=tokens_per_sample,  # MoE balances its load within each sample.
    )
