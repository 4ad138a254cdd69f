"""How context parallelism deals tokens out to ranks, and how to get them all back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_rope.errors import ParametersInvalid


def tokens_of_rank(lengths: Sequence[int], size: int, rank: int) -> torch.Tensor:
    """Indices, into sequences of `lengths` laid end to end, of the tokens that `rank` holds.

    Each sequence is cut into 2 * `size` chunks, and a rank takes one from either end.
    """
    tokens = torch.arange(sum(lengths))
    if size == 1:
        return tokens
    if any(length % (2 * size) for length in lengths):
        raise ParametersInvalid(
            f"context parallelism of {size} needs every sequence length to be a multiple of "
            f"{2 * size}, got {list(lengths)}"
        )
    ends = [rank, 2 * size - 1 - rank]
    return torch.cat(
        [
            part.view(2 * size, len(part) // (2 * size))[ends].flatten()
            for part in tokens.split(list(lengths))
        ]
    )


def gather_tokens(x: torch.Tensor, lengths: Sequence[int], group: Any) -> torch.Tensor:
    """Every rank's share of `x` [tokens, ...], in the order of the whole sequences."""
    size = group.size()
    held = torch.cat([tokens_of_rank(lengths, size, rank) for rank in range(size)])
    return _Gather.apply(x, group)[held.argsort().to(x.device)]


class _Gather(torch.autograd.Function):
    """All-gather along the first axis, with only collectives that gloo has too."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        x = x.contiguous()
        shares = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(shares, x, group=group)
        return torch.cat(shares)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.chunk(ctx.group.size())[ctx.group.rank()], None
