"""The calls to which every RoPE entry point reduces. Each is one launch forward and one backward.

They share these arguments:

- `tables` is (angles,), (cos, sin), or () for no rotation. It may be narrower than the head.
  Megatron's [rows, 1, 1, width] suits an input of any rank.
- `positions` is None if the tables broadcast to the input. Otherwise their first axis is one of
  rows, and `positions` is a `Packed`, or a tensor of each token's row. That tensor has the input's
  first axes, or 1 for those along which it does not change.

Outputs are new contiguous tensors. Shapes, dtypes and devices are checked once for each layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import ParametersInvalid
from ...runtime import plans, settings
from ...runtime.execution import run
from ..checks import check_broadcast, check_float
from .describe import MAX_AXES
from .operations import ROPE, is_plain, with_token_tables
from .reference import widen_learned
from .spec import Norm, Positions, Region, Rotation


class Packed(NamedTuple):
    """Sequences that lie end to end along the input's first axis. A plain tuple does as well."""

    cu_seqlens: Tensor
    """The offsets of the whole batch, of which the input is this context-parallel rank's part."""
    cp_size: int = 1
    cp_rank: int = 0
    per_token: bool | None = False
    """The table follows the packed order; otherwise each sequence restarts at row 0.

    None means per token exactly if the table has `cu_seqlens[-1]` rows.
    """
    max_seqlen: int | None = None
    """What lies beyond this length in a sequence is padding, and may pass the table's end."""


class HeadNorm(NamedTuple):
    """A norm of queries or keys with its parameters, which are contiguous."""

    norm: Norm = Norm()
    weight: Tensor | None = None
    bias: Tensor | None = None


Where = Tensor | Packed | tuple[Any, ...] | None

_NO_NORM = HeadNorm()
_BROADCAST, _IDS = Positions(), Positions("ids")
_HEADS, _MLA_QUERY = Region(), Region("mla_query", head_axis=-2)
_TABLE_ORDERS = {False: "sequence", True: "batch", None: "by_length"}


def rotate(
    x: Tensor, tables: Sequence[Tensor], rotation: Rotation, positions: Where = None
) -> Tensor:
    """`x` with its first channels rotated."""
    if getattr(x, "ndim", 0) > MAX_AXES and positions is None:
        return _rotate_many_axes(x, tables, rotation)
    return apply((x, None, None), _HEADS, tables, rotation, positions)[0]


def rotate_qk(
    q: Tensor,
    k: Tensor | None,
    tables: Sequence[Tensor],
    rotation: Rotation,
    positions: Where = None,
    q_norm: HeadNorm = _NO_NORM,
    k_norm: HeadNorm = _NO_NORM,
    head_axis: int = 0,
) -> tuple[Tensor, ...]:
    """q and, unless it is None, k: each normalized and rotated. They have the same tokens.

    A norm across heads needs the (negative) `head_axis`.
    """
    region = ("heads", head_axis, 0, False)
    return apply((q, k, None), region, tables, rotation, positions, q_norm, k_norm)


def split_qkv(
    mixed: Tensor,
    head_size: int,
    tables: Sequence[Tensor],
    rotation: Rotation,
    positions: Where = None,
    q_norm: HeadNorm = _NO_NORM,
    k_norm: HeadNorm = _NO_NORM,
    gated: bool = False,
) -> tuple[Tensor, ...]:
    """Query, key, value and, if `gated`, gate, each [..., heads, head_size].

    `mixed` is [..., groups, a group's queries + gates + key + value]. Query and key are normalized
    and rotated.
    """
    region = ("qkv", -2, head_size, gated)
    return apply((mixed, None, None), region, tables, rotation, positions, q_norm, k_norm)


def mla_query(
    q: Tensor, tables: Sequence[Tensor], rotation: Rotation, positions: Where = None
) -> Tensor:
    """`q`, [..., heads, channels], with its last channels rotated."""
    return apply((q, None, None), _MLA_QUERY, tables, rotation, positions)[0]


def mla_key_value(
    kv: Tensor,
    shared: Tensor,
    key_dim: int,
    tables: Sequence[Tensor],
    rotation: Rotation,
    positions: Where = None,
    q: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The key, which is kv's first `key_dim` channels and then `shared` rotated, and the value.

    `shared` has one head, which every head of the key gets. With `q`, `mla_query` of it follows.
    """
    return apply((kv, shared, q), ("mla", -2, key_dim, False), tables, rotation, positions)


def apply(
    inputs: tuple[Any, Any, Any],
    region: Any,
    tables: Sequence[Any],
    rotation: Rotation,
    positions: Any = None,
    q_norm: HeadNorm = _NO_NORM,
    k_norm: HeadNorm = _NO_NORM,
) -> tuple[Tensor, ...]:
    """Run any region. Options are plain tuples here, since a named one costs a Python call."""
    padded_tables: Any = (*tables, None, None)
    cos, sin = padded_tables[:2]
    where: Any = _BROADCAST
    if isinstance(positions, tuple):
        positions, cp_size, cp_rank, per_token, max_seqlen = positions
        if not isinstance(positions, Tensor):
            raise ParametersInvalid(
                f"cu_seqlens is a {type(positions).__name__}; it must be a tensor"
            )
        rows = cos.shape[0] if max_seqlen and getattr(cos, "ndim", 0) else 0
        padded = bool(max_seqlen and max_seqlen <= rows)
        where = "packed", _TABLE_ORDERS[per_token], cp_size, cp_rank, padded
    elif positions is not None:
        where = _IDS
    if getattr(positions, "is_cpu", False) and not getattr(inputs[0], "is_cpu", True):
        positions = positions.to(inputs[0].device)

    (q_options, q_weight, q_bias), (k_options, k_weight, k_bias) = q_norm, k_norm
    options: Any = rotation, where, region, q_options, k_options
    tensors: Any = (*inputs, cos, sin, positions, q_weight, q_bias, k_weight, k_bias)
    learned = getattr(cos, "requires_grad", False) or getattr(sin, "requires_grad", False)
    if learned and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        options, tensors = _with_learned_tables(options, tensors)
    return run(ROPE, options, None, tensors)


def _with_learned_tables(options: Any, tensors: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Let torch gather, scale and take cos and sin, so that a kernel can sum their gradients."""
    if settings.current().rounding == "eager" or is_plain(options, tensors):
        return options, tensors
    return with_token_tables(plans.describe(ROPE, options, tensors), tensors, eager=False)


def _rotate_many_axes(x: Tensor, tables: Sequence[Tensor], rotation: Rotation) -> Tensor:
    """Merge all but the last three axes."""
    merged = []
    for name, table in zip(("cos", "sin") if len(tables) == 2 else ("freqs",), tables, strict=True):
        check_float(name, table, x)
        check_broadcast(name, table.shape, x.shape)
        aligned = widen_learned(table)[(None,) * (x.dim() - table.dim())]
        merged.append(aligned.expand(*x.shape[:-3], -1, -1, -1).flatten(0, -4))
    return rotate(x.flatten(0, -4), merged, rotation).view(x.shape)
