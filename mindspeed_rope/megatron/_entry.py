"""`rotate` with its checks, for positions that may still be offsets."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..backends.call import Rotation
from ..ops import rotation as ops
from ..ops.checks import check_float, check_table
from ..ops.packing import packed_rows


class Packed(NamedTuple):
    cu_seqlens: Tensor
    cp_size: int
    cp_rank: int
    per_token: bool | None
    max_seqlen: int | None


def rotate(
    t: Tensor,
    tables: tuple[Tensor, ...],
    rotation: Rotation,
    positions: Tensor | Packed | None = None,
) -> Tensor:
    check_float("t", t)
    check_float("freqs", tables[0], t)
    if tables[0].dim() == 4 > t.dim() > 1 and tables[0].shape[1] == 1:
        tables = (tables[0].squeeze(1 if t.dim() == 3 else (1, 2)),)
    check_table("freqs", tables[0], t, packed=positions is not None)
    if isinstance(positions, Packed):
        options = positions._asdict()
        positions = packed_rows(options.pop("cu_seqlens"), t, tables[0].shape[0], **options)
    return ops.rotate(t, tables, rotation, positions)
