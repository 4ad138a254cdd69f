"""Which table row each token reads: the definition that kernels follow, and its checks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import ParametersInvalid
from ...runtime.operation import Layout
from ..checks import check_broadcast, check_device
from .spec import POSITIONS, Options, Positions


def packed_rows(cu_seqlens: Tensor, tokens: int, table_rows: int, positions: Positions) -> Tensor:
    """The table row of each of this rank's tokens. `cu_seqlens` covers all ranks' tokens.

    Nothing is read back from a device. Every row is in range whatever `cu_seqlens` holds; tokens
    after the last sequence continue it.
    """
    cp_size, cp_rank = positions.cp_size, positions.cp_rank
    starts = cu_seqlens.long()
    local_starts = starts // cp_size if cp_size > 1 else starts
    token = torch.arange(tokens, device=starts.device)
    sequence = torch.searchsorted(local_starts[1:-1].contiguous(), token, right=True)
    rows = token - local_starts.index_select(0, sequence)
    if cp_size > 1:
        # Of a sequence's 2·cp_size chunks, rank r holds chunk r and chunk 2·cp_size - 1 - r.
        chunk = (local_starts.diff() // 2).index_select(0, sequence)
        rows = rows + chunk * torch.where(rows < chunk, cp_rank, 2 * cp_size - 2 - cp_rank)
    if positions.table_order == "by_length":
        starts = starts * (starts[-1] == table_rows)
    if positions.table_order != "sequence":
        rows = rows + starts.index_select(0, sequence)
    return rows.clamp(0, max(table_rows - 1, 0))


def checked(
    positions: Positions, layout: Any, like: Layout, tables: Sequence[Layout]
) -> list[Layout]:
    """Check the `positions` tensor's layout. For ids, return it with the axes of x."""
    if positions.kind == "broadcast":
        return []
    name, rank = "cu_seqlens" if positions.kind == "packed" else "position_ids", len(like.shape)
    if layout.dtype not in (torch.int32, torch.int64):
        raise ParametersInvalid(f"{name} has dtype {layout.dtype}; it must be int32 or int64")
    check_device(name, layout, like)
    if rank < 2 or not tables:
        raise ParametersInvalid(f"{name} needs tables, and an input with an axis of tokens")
    if tables[0].shape[0] != tables[-1].shape[0] or (like.shape[0] and not tables[0].shape[0]):
        found = f"freqs has {tables[0].shape[0]}" if len(tables) == 1 else "cos and sin lack"
        raise ParametersInvalid(f"{found} rows; there must be one for each position")
    if positions.kind == "packed":
        if len(layout.shape) != 1 or layout.shape[0] < 2:
            raise ParametersInvalid(
                f"cu_seqlens has shape {list(layout.shape)}; it must be [sequences + 1]"
            )
        return []
    padding = max(rank - len(layout.shape), 1)
    ids = layout._replace(
        shape=layout.shape + (1,) * padding, strides=layout.strides + (0,) * padding
    )
    check_broadcast(name, ids.shape, like.shape)
    if any(size != 1 for table in tables for size in table.shape[1:-1]):
        raise ParametersInvalid(f"with {name}, the tables must be [positions, width]")
    return [ids]


def value_check(
    options: Options, layout: Any, like: Layout, table_rows: int
) -> Callable[[Sequence[Any]], None] | None:
    """A check of `cu_seqlens`, if it is on the CPU, where reading it waits for nothing."""
    if options.positions.kind != "packed" or layout.device.type != "cpu":
        return None

    def check(tensors: Sequence[Any]) -> None:
        # Every layer has the same offsets. Finding their bytes in a cache takes no torch operation.
        size = ((layout.shape[0] - 1) * layout.strides[0] + 1) * layout.dtype.itemsize
        data = _string_at(tensors[POSITIONS].data_ptr(), size)
        _check_offsets(data, layout, like.shape[0], table_rows, options.positions)

    return check


_string_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
"""`ctypes.string_at` without its Python wrapper."""


@functools.lru_cache(maxsize=8)
def _check_offsets(
    data: bytes, layout: Layout, tokens: int, table_rows: int, positions: Positions
) -> None:
    """Refuse offsets that cannot describe the input, or that reach beyond the table."""
    size, cp_size = layout.dtype.itemsize, positions.cp_size
    offsets = np.ndarray(layout.shape, f"i{size}", data, strides=(layout.strides[0] * size,))
    lengths = offsets[1:] - offsets[:-1]
    if offsets[0] or (offsets[1:] < offsets[:-1]).any():
        need = "start at 0 and never decrease"
    elif offsets[-1] > tokens * cp_size:
        need = f"end at or before {tokens * cp_size}, the number of tokens"
    elif cp_size > 1 and (lengths % (2 * cp_size)).any():
        need = f"give lengths that are multiples of {2 * cp_size}, twice the context-parallel size"
    elif positions.table_order != "batch" and not positions.padded and lengths.max() > table_rows:
        raise ParametersInvalid(
            f"freqs has {table_rows} rows; cu_seqlens has a sequence that needs {lengths.max()}"
        )
    else:
        return
    raise ParametersInvalid(
        f"cu_seqlens is {np.array2string(offsets, threshold=16)}; it must {need}"
    )
