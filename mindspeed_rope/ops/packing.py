"""Which table row each token of a packed batch reads."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..errors import ParametersInvalid
from .dispatch import traced


def packed_rows(
    cu_seqlens: Tensor,
    x: Tensor,
    table_rows: int,
    *,
    per_token: bool | None,
    max_seqlen: int | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor | None:
    """The table row of each token of `x`, or None when token i reads row i.

    `cu_seqlens` holds the offsets of the whole batch, of which `x` is this context-parallel
    rank's part. With `per_token` the table follows the packed order, and otherwise each sequence
    restarts at row 0; None means per token exactly if the table has `cu_seqlens[-1]` rows.

    Nothing is read back from a device. Every row is in range whatever `cu_seqlens` holds; tokens
    after the last sequence continue it.
    """
    _check_tensor(cu_seqlens, x)
    tokens = x.shape[0]
    if tokens and not table_rows:
        raise ParametersInvalid("freqs has 0 rows; it must have one for each position")
    if cu_seqlens.is_cpu and not traced(cu_seqlens):
        offsets = cu_seqlens.numpy()
        per_token = bool(offsets[-1] == table_rows) if per_token is None else per_token
        longest = _check_offsets(offsets, tokens, cp_size)
        # What lies beyond a stated max_seqlen is padding.
        longest = min(longest, max_seqlen or longest)
        if not per_token and longest > table_rows:
            raise ParametersInvalid(
                f"freqs has {table_rows} rows; cu_seqlens has a sequence that needs {longest}"
            )
    if cp_size == 1 and table_rows == tokens and (per_token or cu_seqlens.shape[0] == 2):
        return None

    starts = cu_seqlens.to(x.device, torch.int64)
    local_starts = starts // cp_size if cp_size > 1 else starts
    token = torch.arange(tokens, device=x.device)
    sequence = torch.searchsorted(local_starts[1:-1].contiguous(), token, right=True)
    rows = token - local_starts.index_select(0, sequence)
    if cp_size > 1:
        # Of a sequence's 2·cp_size chunks, rank r holds chunk r and chunk 2·cp_size - 1 - r.
        chunk = (local_starts.diff() // 2).index_select(0, sequence)
        rows += chunk * torch.where(rows < chunk, cp_rank, 2 * cp_size - 2 - cp_rank)
    if per_token is None:
        starts = starts * (starts[-1] == table_rows)
    if per_token is not False:
        rows += starts.index_select(0, sequence)
    return rows.clamp_(0, max(table_rows - 1, 0))


def _check_tensor(cu_seqlens: object, x: Tensor) -> None:
    if not isinstance(cu_seqlens, Tensor):
        raise ParametersInvalid(f"cu_seqlens is a {type(cu_seqlens).__name__}; it must be a tensor")
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ParametersInvalid(
            f"cu_seqlens has dtype {cu_seqlens.dtype}; it must be int32 or int64"
        )
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ParametersInvalid(
            f"cu_seqlens has shape {list(cu_seqlens.shape)}; it must be [sequences + 1]"
        )
    if not cu_seqlens.is_cpu and cu_seqlens.device != x.device:
        raise ParametersInvalid(
            f"cu_seqlens is on device {cu_seqlens.device}; it must be on {x.device} with the input"
        )


def _check_offsets(offsets: np.ndarray, tokens: int, cp_size: int) -> int:
    """Refuse offsets that cannot describe the input, and return the longest length."""
    lengths = offsets[1:] - offsets[:-1]
    if offsets[0] or (offsets[1:] < offsets[:-1]).any():
        need = "start at 0 and never decrease"
    elif offsets[-1] > tokens * cp_size:
        need = f"end at or before {tokens * cp_size}, the number of tokens"
    elif cp_size > 1 and (lengths % (2 * cp_size)).any():
        need = f"give lengths that are multiples of {2 * cp_size}, twice the context-parallel size"
    else:
        return int(lengths.max())
    raise ParametersInvalid(
        f"cu_seqlens is {np.array2string(offsets, threshold=16)}; it must {need}"
    )
