"""How the operands of a rotation differ from one way of writing it to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.rope import Rotation
from .nodes import known_same, same_shape
from .site import Mismatch


def _cos_and_sin(cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    return cos, sin


def _parts_of_complex(freqs: Tensor) -> Sequence[Tensor]:
    return torch.view_as_real(freqs.resolve_conj()).unbind(-1)


def _shared_by_halves(*tables: Tensor) -> Sequence[Tensor]:
    if not all(table.dim() > 1 and known_same(table.shape[-2], 1) for table in tables):
        raise Mismatch
    return [table.squeeze(-2) for table in tables]


def _entries_of_matrices(left: Tensor, right: Tensor) -> Sequence[Tensor]:
    """From the columns of each pair's matrix. It need not be a rotation: cos is its diagonal."""
    if left.dim() < 2 or not same_shape(left.shape, right.shape):
        raise Mismatch
    cos = _per_channel(left[..., 0], right[..., 1], interleaved=True)
    return cos, _per_channel(-right[..., 0], left[..., 1], interleaved=True)


def _per_channel(of_a: Tensor, of_b: Tensor, interleaved: bool) -> Tensor:
    # Autocast on CPU refuses to stack the 16-bit dtype that is not its own.
    both = [table.to(torch.promote_types(table.dtype, torch.float32)) for table in (of_a, of_b)]
    return torch.stack(both, -1 if interleaved else -2).flatten(-2)


def widened(table: Tensor, interleaved: bool) -> Tensor:
    """From one entry a pair to one a channel.

    Inductor stores a stack once for all its users, but would repeat an `expand` for each.
    """
    return _per_channel(table, table, interleaved)


class Spelling(NamedTuple):
    rotation: Rotation
    tables: Callable[..., Sequence[Tensor]] = _cos_and_sin
    """Cos and sin, from those leaves of `TABLES` that the formula has."""
    pair_axis: int | None = None
    """The operands have this further axis: `pairs` has both members along it, `a` and `b` one."""
    rounds_products: bool = True
    """Whether the formula rounds as `rounding="eager"` does."""


TABLES = ("cos", "sin", "freqs", "left", "right")

HALVES, ADJACENT = Spelling(Rotation()), Spelling(Rotation(interleaved=True))
HALVES_BY_PAIR = Spelling(Rotation(per_pair=True))
ADJACENT_BY_PAIR = Spelling(Rotation(interleaved=True, per_pair=True))
ADJACENT_TO_HALVES = Spelling(Rotation(mla_order=True, per_pair=True))
COMPLEX_PAIRS = ADJACENT_BY_PAIR._replace(tables=_parts_of_complex, pair_axis=-1)
STACKED_HALVES = Spelling(HALVES_BY_PAIR.rotation, _shared_by_halves, -2, rounds_products=False)
MATRICES = ADJACENT._replace(tables=_entries_of_matrices, pair_axis=-1)
