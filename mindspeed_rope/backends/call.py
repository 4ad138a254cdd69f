"""What a back end is asked to compute."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Rotation(NamedTuple):
    """Options of `y = x·cos + R(x)·sin`, where R maps each pair (a, b) to (-b, a)."""

    interleaved: bool = False
    """Pairs are adjacent channels, not the two halves."""
    mla_order: bool = False
    """Gather the even, then the odd channels of the rotary slice before rotating."""
    restore_order: bool = False
    """Undo that gathering in the output. Only ever set together with `mla_order`."""
    adjoint: bool = False
    """Apply the transpose of the whole map, which is its backward pass."""
    eager: bool = False
    """Round both products and their sum to x's dtype, as unfused torch code does.

    The tables are then cos and sin in x's dtype, and both scales are 1.
    """
    cos_scale: float = 1.0
    sin_scale: float = 1.0
    """Factors of the tables: mscale, with the sign of sin flipped for the inverse."""

    def transposed(self) -> Rotation:
        return Rotation(*self[:3], not self.adjoint, *self[4:])


class Call(NamedTuple):
    """A checked, non-empty rotation. Its result is a new contiguous tensor like `x`."""

    x: Tensor
    """[n0, n1, n2, head size], with any strides."""
    tables: tuple[Tensor, ...]
    """(angles,) or (cos, sin): 4-D, of any float dtype and strides, with an even last axis.

    That axis is the rotary width; x's further channels are copied. The other axes are x's or 1.
    """
    rows: Tensor | None
    """For packed input: contiguous int64 [n0], each token's index into the tables' first axis.

    Every index is in range, and that axis may then have any length.
    """
    rotation: Rotation


class Piece(NamedTuple):
    """One source of an assembly, and the place where it goes."""

    x: Tensor
    """[n0, n1, heads, channels], non-empty, with any strides, 0 included."""
    out: Tensor
    """Like `x`, with adjacent channels. It overlaps no source and no other piece's `out`."""
    start: int | None
    """The first rotated channel; the others are copied. None copies them all."""


class Assembly(NamedTuple):
    """One to three pieces with the same dtype, n0 and n1, moved in one launch.

    The other fields are as in `Call`, and the tables' axis of heads is 1.
    """

    pieces: tuple[Piece, ...]
    tables: tuple[Tensor, ...]
    rows: Tensor | None
    rotation: Rotation

    @property
    def x(self) -> Tensor:
        return self.pieces[0].x
