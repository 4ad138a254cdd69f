"""What a back end is asked to compute for RoPE.

A call moves a list of *pieces* from its inputs to new outputs. A piece is a run of channels of each
head of each token; on its way it may be normalized, and then have a slice rotated. A lone rotation
is one piece. The split of a QKV projection is three or four, and MLA's assembly up to four.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.operation import Output

INPUTS = ("x", "x2", "x3", "cos", "sin", "positions", "q_weight", "q_bias", "k_weight", "k_bias")
"""A forward launch's arguments. Without `sin`, `cos` holds angles. Weights are contiguous."""
COS, SIN, POSITIONS, Q_WEIGHT, Q_BIAS, K_WEIGHT, K_BIAS, GRAD = range(3, 11)
BACKWARD_INPUTS = (*INPUTS, "grad", "grad2", "grad3", "grad4")
"""A backward launch's. An x is None unless a norm or a table gradient needs it."""


class Rotation(NamedTuple):
    """Options of `y = x·cos + R(x)·sin`, where R maps each pair (a, b) to (-b, a)."""

    interleaved: bool = False
    """Pairs are adjacent channels, not the two halves."""
    mla_order: bool = False
    """Gather the even, then the odd channels of the rotary slice before rotating."""
    restore_order: bool = False
    """Undo that gathering in the output. Only ever set together with `mla_order`."""
    per_pair: bool = False
    """The tables have one entry for each pair, not for each channel."""
    eager: bool = False
    """Round both products and their sum to x's dtype, as unfused torch code does.

    The tables are then cos and sin in x's dtype, both scales are 1, and no piece is normalized or
    shared. A backward pass turns -0 into +0 from the rotary slice on, as autograd's sums do.
    """
    cos_scale: float = 1.0
    sin_scale: float = 1.0
    """Factors of the tables: mscale, with the sign of sin flipped for the inverse."""


class Positions(NamedTuple):
    """Which table row a token reads. A row that falls outside the table is clamped into it."""

    kind: str = "broadcast"
    """
    - "broadcast": the tables broadcast to x, and there is no `positions` tensor.
    - "ids": `positions` holds each token's row.
    - "packed": `positions` is `cu_seqlens`, and x's first axis holds this rank's tokens.
      `positions.packed_rows` defines the rows.
    """
    table_order: str = "sequence"
    """For packed input. "sequence": each sequence restarts at row 0. "batch": the table follows
    the packed order. "by_length": "batch" exactly if the table has `cu_seqlens[-1]` rows."""
    cp_size: int = 1
    cp_rank: int = 0
    padded: bool = False
    """A sequence may be longer than the table, since its excess is padding."""


class Norm(NamedTuple):
    """The norm of queries or keys, before their rotation. Its weight and bias are optional."""

    kind: str = "none"
    """"none", "rms" or "layer". L2 is "rms" with no weight."""
    eps: float = 0.0
    zero_centered: bool = False
    """The weight is stored minus one."""
    across_heads: bool = False
    """One norm spans all of a token's heads, and the weight has an entry for each channel of
    each head. Otherwise a norm spans one head, and all heads share the weight."""


class Region(NamedTuple):
    """How inputs are cut into pieces and joined into outputs; see `regions`."""

    kind: str = "heads"
    head_axis: int = 0
    """A negative axis, or 0 to take any along which the tables do not change."""
    key_dim: int = 0
    """For "qkv", the head size. For "mla", the key's channels that are not rotated."""
    gated: bool = False
    """For "qkv": each group has as many gates as queries."""


class Options(NamedTuple):
    rotation: Rotation = Rotation()
    positions: Positions = Positions()
    region: Region = Region()
    q_norm: Norm = Norm()
    k_norm: Norm = Norm()


class Place(NamedTuple):
    """Where a piece lies in a tensor. Kernels read a `View` instead, which has its strides."""

    tensor: int
    """The index among the forward pass's inputs (for a source) or outputs (for a target)."""
    start: int = 0
    """The first channel."""
    grouped: bool = False
    """The tensor's axis of heads counts groups, and a group's heads lie side by side in a row."""


class Parameter(NamedTuple):
    """A norm's weight or bias."""

    tensor: int
    """The index among the launch's arguments."""
    dtype: torch.dtype
    grad: int
    """The index of its gradient among a backward launch's outputs."""


class Piece(NamedTuple):
    """`groups · heads` heads of `channels` each. Source and target are the forward pass's."""

    source: Place
    target: Place
    groups: int
    heads: int
    """In each group."""
    channels: int
    rotary_start: int | None = None
    """The first rotated channel; the others are copied. None copies them all."""
    shared: bool = False
    """The source has one head, which every head of the target gets. A backward pass sums over the
    heads in fp32 and in a fixed order, and writes one head."""
    norm: Norm | None = None
    weight: Parameter | None = None
    bias: Parameter | None = None


class Spec(NamedTuple):
    """All that decides the back end and its machine code, but for strides. No token counts."""

    device: torch.device
    dtype: torch.dtype
    """Of every piece, and of its gradient."""
    pieces: tuple[Piece, ...]
    rotary_dim: int
    """Rotated channels of a head, which is even. With 0 there are no tables."""
    table_dtypes: tuple[torch.dtype, ...]
    """Of (angles,) or (cos, sin)."""
    rotation: Rotation
    """With both scales 1; the call has the real ones."""
    positions: Positions
    positions_dtype: torch.dtype | None
    """int32 or int64."""
    backward: bool
    """Compute the gradients of the inputs, and then those of the norms' parameters."""


class View(NamedTuple):
    """Strides in elements, of any size. That of an axis with one entry, or a broadcast one, is 0.

    Channel c of head h of group g of token (i, j, k) lies at
    `offset + i·tokens[0] + j·tokens[1] + k·tokens[2] + g·group + h·head + c·channel`.
    """

    tensor: int
    """The index among the launch's arguments if it is read, or its outputs if it is written."""
    offset: int
    tokens: tuple[int, int, int]
    group: int
    head: int
    channel: int


class Move(NamedTuple):
    """A piece in the direction of this pass: going backward, `read` is its target's gradient."""

    read: View
    write: View
    """Its channels are adjacent."""
    saved: View | None
    """In a backward pass, the forward pass's source, if the launch has it."""


class Call(NamedTuple):
    """A checked call. The moves write every element of the outputs that hold pieces."""

    spec: Spec
    options: Options
    tokens: tuple[int, int, int]
    """The sizes of up to three axes of tokens, padded with 1."""
    moves: tuple[Move, ...]
    """One for each piece."""
    tables: tuple[View, ...]
    """They do not change from head to head. With positions, a token's row takes the place of i."""
    table_rows: int
    positions: View | None
    """For ids, laid out over the tokens. For `cu_seqlens`, `tokens[0]` is its stride."""
    sequences: int
    """`cu_seqlens` has one entry more."""
    head_axis: int | None
    """The negative axis of the inputs and outputs that holds the heads, if one does."""
    outputs: tuple[Output, ...]
    empty: bool
    check: Callable[[Sequence[Any]], None] | None

    @property
    def device(self) -> torch.device:
        return self.spec.device


class TableGradOptions(NamedTuple):
    rope: Options
    dcos: bool
    dsin: bool
    """Which gradients are wanted."""


class TableGradSpec(NamedTuple):
    """The gradients of a lone rotation's tables: Σ grad·x and Σ grad·R(x), in at least fp32.

    The tables are cos and sin with an entry a channel, and there are no scales, norm or positions.
    """

    rope: Spec
    cos: bool
    sin: bool


class TableGradCall(NamedTuple):
    spec: TableGradSpec
    rope: Call
    """The backward call. Its one move has the gradient as `read`, and x as `saved`."""
    outputs: tuple[Output, ...]
    """The wanted ones of dcos and dsin."""
    tokens: tuple[tuple[int, int, int], ...]
    """Each output's sizes along the axes of tokens: the call's, or 1."""
    empty: bool
    check: None = None

    @property
    def device(self) -> torch.device:
        return self.rope.spec.device

    def finish(self, sums: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs, from sums of shape [..., i, j, k, rotary_dim] that may be partial."""
        return tuple(
            total.sum_to_size(*tokens, shape[-1]).reshape(shape).to(dtype)
            for total, tokens, (shape, dtype) in zip(sums, self.tokens, self.outputs, strict=True)
        )
