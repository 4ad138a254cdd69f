"""RoPE and its norms in plain torch: the `torch` back end, and the steps that others borrow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .describe import aligned_shape
from .positions import packed_rows
from .spec import COS, GRAD, POSITIONS, SIN, Call, Piece, Rotation, TableGradCall

Tables = tuple[Tensor, ...]


class Steps:
    """The steps of one call, for `composition` to put together. A vendor overrides those it has."""

    def __init__(self, call: Call) -> None:
        self.call, self.rotation = call, call.options.rotation
        dtype = call.spec.dtype
        self.dtype = dtype if self.rotation.eager else torch.promote_types(dtype, torch.float32)

    def tables(self, tensors: Sequence[Any]) -> Tables:
        """What `rotate` takes, made once for all pieces."""
        return cos_sin(self.call, tensors, self.dtype)

    def rotate(self, x: Tensor, tables: Tables, start: int) -> Tensor:
        """Rotate x's channels from `start` on, or in a backward pass apply the transpose."""
        backward, end = self.call.spec.backward, start + self.call.spec.rotary_dim
        if end - start == x.shape[-1]:
            lead, part, tail = [], x, []
        else:
            before, part, after = x.split((start, end - start, x.shape[-1] - end), -1)
            lead, tail = [before] if start else [], [after] if end < x.shape[-1] else []
        rotation = self.rotation
        order = rotation.mla_order, rotation.restore_order
        gathered, scattered = order[::-1] if backward else order
        part = self.rotate_slice(evens_first(part) if gathered else part, tables).to(x.dtype)
        rest = [interleave_halves(part) if scattered else part, *tail]
        if rotation.eager and backward:
            # Autograd sums the gradients of the two slices of x, and so turns -0 into +0.
            rest = [channels + 0.0 for channels in rest]
        return torch.cat(lead + rest, -1) if lead or tail else rest[0]

    def rotate_slice(self, x: Tensor, tables: Tables) -> Tensor:
        """Rotate every channel of x, which is in the tables' order."""
        (cos, sin), x, interleaved = tables, x.to(self.dtype), self.rotation.interleaved
        if self.call.spec.backward:
            return x * cos - quarter_turn(x * sin, interleaved)
        return x * cos + quarter_turn(x, interleaved) * sin

    def widen(self, x: Tensor) -> Tensor:
        """A piece that takes more than one step, in the dtype that it has in between."""
        return x.to(self.dtype)

    def normalize(self, x: Tensor, piece: Piece, weight: Any, bias: Any) -> Tensor:
        assert piece.norm is not None
        gain, offset = self.affine(piece, weight, bias, x.dtype)
        if piece.norm.across_heads:
            y = self._standardize(x, piece)[0]
            y = y if gain is None else y * gain
        elif piece.norm.kind == "layer":
            return torch.layer_norm(x, x.shape[-1:], gain, offset, piece.norm.eps).to(x.dtype)
        else:
            y = torch.rms_norm(x, x.shape[-1:], gain, piece.norm.eps)
        return (y if offset is None else y + offset).to(x.dtype)

    def affine(self, piece: Piece, weight: Any, bias: Any, dtype: torch.dtype) -> list[Any]:
        """The norm's gain and offset, or None, in `dtype` and the shape that fits the piece."""
        assert piece.norm is not None
        gain, offset = (None if t is None else t.to(dtype) for t in (weight, bias))
        if gain is not None and piece.norm.zero_centered:
            gain = gain + 1
        shape = [piece.channels]
        if piece.norm.across_heads and self.call.head_axis:
            shape[:0] = piece.groups * piece.heads, *[1] * (-self.call.head_axis - 2)
        return [None if t is None else t.view(shape) for t in (gain, offset)]

    def normalize_backward(
        self, grad: Tensor, x: Tensor, piece: Piece, weight: Any, bias: Any
    ) -> tuple[Tensor, ...]:
        """The gradients of x and of those parameters that exist."""
        assert piece.norm is not None
        unit, inverse, axes = self._standardize(x, piece)
        wide, sums = grad.to(unit.dtype), []
        gain, offset = self.affine(piece, weight, bias, unit.dtype)
        if gain is not None:
            sums.append((wide * unit).sum_to_size(gain.shape).reshape(-1).to(weight.dtype))
        if offset is not None:
            sums.append(wide.sum_to_size(offset.shape).reshape(-1).to(bias.dtype, copy=True))
        dunit = wide if gain is None else wide * gain
        dx = dunit - unit * (dunit * unit).mean(axes, keepdim=True)
        if piece.norm.kind == "layer":
            dx = dx - dunit.mean(axes, keepdim=True)
        return (dx * inverse).to(grad.dtype), *sums

    def _standardize(self, x: Tensor, piece: Piece) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """x with a mean square of 1, the factor that made it so, and the axes of the norm."""
        assert piece.norm is not None
        head_axis = self.call.head_axis
        axes = (head_axis, -1) if piece.norm.across_heads and head_axis else (-1,)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if piece.norm.kind == "layer":
            x = x - x.mean(axes, keepdim=True)
        inverse = torch.rsqrt(x.square().mean(axes, keepdim=True) + piece.norm.eps)
        return x * inverse, inverse, axes


def widen_learned(table: Tensor) -> Tensor:
    """In at least fp32 if it is learned, so that the sum over its repeated rows rounds once."""
    return (
        table.to(torch.promote_types(table.dtype, torch.float32)) if table.requires_grad else table
    )


def token_rows(call: Call, tensors: Sequence[Any]) -> Tables:
    """The call's tables, with the row of each token in place of any positions."""
    tables = tuple(table for table in tensors[COS : SIN + 1] if table is not None)
    positions, index = call.options.positions, tensors[POSITIONS]
    rank = len(call.outputs[0].shape)
    if positions.kind == "broadcast":
        return tuple(
            t.reshape(aligned_shape(t.shape, rank, True)) if t.dim() > rank else t for t in tables
        )
    if not call.options.rotation.eager:
        tables = tuple(map(widen_learned, tables))
    if positions.kind == "packed":
        rows = packed_rows(index, call.tokens[0], call.table_rows, positions)
        return tuple(t.reshape(aligned_shape(t.shape, rank, True))[rows] for t in tables)
    rows = index.clamp(0, call.table_rows - 1).reshape(
        *index.shape, *[1] * (rank - 1 - index.dim())
    )
    return tuple(table.reshape(call.table_rows, table.shape[-1])[rows] for table in tables)


def cos_sin(call: Call, tensors: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scaled cos and sin in `dtype`, with an entry for each rotated channel of each token."""
    rotation, tables = call.options.rotation, token_rows(call, tensors)
    scales = rotation.cos_scale, rotation.sin_scale
    if not rotation.eager and (len(tables) == 1 or scales != (1.0, 1.0)):
        least = torch.promote_types(dtype, torch.float32)
        tables = tuple(table.to(torch.promote_types(table.dtype, least)) for table in tables)
    if len(tables) == 1:
        tables = tables[0].cos(), tables[0].sin()
    cos, sin = (
        (table if scale == 1.0 else table * scale).to(dtype)
        for table, scale in zip(tables, scales, strict=True)
    )
    return per_channel(cos, rotation), per_channel(sin, rotation)


def per_channel(table: Tensor, rotation: Rotation) -> Tensor:
    if not rotation.per_pair:
        return table
    pairs = table.unsqueeze(-1 if rotation.interleaved else -2)
    return pairs.expand(*table.shape[:-1], *((-1, 2) if rotation.interleaved else (2, -1))).flatten(
        -2
    )


def table_grads(call: TableGradCall, *tensors: Any) -> tuple[Tensor, ...]:
    rotation, dtype = call.rope.options.rotation, Steps(call.rope).dtype
    x, grad = (t[..., : call.rope.spec.rotary_dim].to(dtype) for t in (tensors[0], tensors[GRAD]))
    x = evens_first(x) if rotation.mla_order else x
    grad = evens_first(grad) if rotation.restore_order else grad
    factors = [x] * call.spec.cos + (
        [quarter_turn(x, rotation.interleaved)] if call.spec.sin else []
    )
    return tuple(
        (grad * factor).sum_to_size(output.shape).to(output.dtype).contiguous()
        for factor, output in zip(factors, call.outputs, strict=True)
    )


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """R(x): each pair (a, b) becomes (-b, a)."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def evens_first(x: Tensor) -> Tensor:
    """The even channels, then the odd ones."""
    return torch.cat((x[..., ::2], x[..., 1::2]), -1)


def interleave_halves(x: Tensor) -> Tensor:
    """The inverse of `evens_first`."""
    return torch.stack(x.chunk(2, -1), -1).reshape(x.shape)
