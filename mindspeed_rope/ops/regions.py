"""The rotation together with the splits and concatenations around it in an attention layer.

Each region is one launch forward and one backward. Where no such kernel applies (learned tables,
a tracer, a back end without one), it is `rotate` between torch's own splits and concatenations.
The caller has checked the arguments: inputs are [n0, n1, heads, channels], and the tables are 4-D
with one head.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.call import Assembly, Piece, Rotation
from ..backends.memory import empty
from .dispatch import choose, differentiated, traced
from .rotation import rotate, savable, with_rounding
from .settings import current


class _Turn(NamedTuple):
    """The tables and options of a region, and the back end that assembles it."""

    tables: tuple[Tensor, ...]
    rows: Tensor | None
    rotation: Rotation
    backend: str

    def run(self, *pieces: Piece) -> None:
        assembly = Assembly(pieces, self.tables, self.rows, self.rotation)
        choose(assembly, self.backend, "decline_assembly").assemble(assembly)

    def save(self, ctx: Any) -> None:
        ctx.save_for_backward(self.rows, *map(savable, self.tables))
        ctx.options = self.rotation.transposed(), self.backend

    @classmethod
    def adjoint(cls, ctx: Any, *grads: Tensor) -> tuple[_Turn, list[Tensor]]:
        """The backward pass's turn, and the gradients as a kernel can read them."""
        # `once_differentiable` would let `autograd.grad` drop the term without a word.
        if differentiated(*grads):
            raise RuntimeError("the fused MLA and QKV regions have no second derivatives")
        rows, *tables = ctx.saved_tensors
        readable = [grad.clone() if traced(grad) else grad for grad in grads]
        return cls(tuple(tables), rows, *ctx.options), readable


def _turn(
    inputs: tuple[Tensor, ...], tables: tuple[Tensor, ...], rotation: Rotation, rows: Tensor | None
) -> _Turn | None:
    """How to run a region as one launch, if it can be."""
    x = inputs[0]
    if traced(*inputs, *tables) or differentiated(*tables) or not (x.numel() and tables[0].numel()):
        return None
    name = backends.order(x.device.type)[0] if current.backend == "auto" else current.backend
    decline = getattr(backends.load(name), "decline_assembly", None)
    if decline is None:
        return None
    turn = _Turn(*with_rounding(x, tables, rows, rotation), name)
    return None if decline(Assembly((Piece(x, x, 0),), *turn[:3])) else turn


def mla_query(
    q: Tensor, tables: tuple[Tensor, ...], rotation: Rotation, rows: Tensor | None = None
) -> Tensor:
    """`q` with its last channels rotated."""
    start = q.shape[3] - tables[0].shape[3]
    if turn := _turn((q,), tables, rotation, rows):
        return _Query.apply(q, start, turn)
    plain, rotary = q.split((start, tables[0].shape[3]), 3)
    return torch.cat((plain, rotate(rotary, tables, rotation, rows)), 3)


class _Query(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, start: int, turn: _Turn) -> Tensor:
        turn.save(ctx)
        ctx.start, query = start, empty(q.shape, q)
        turn.run(Piece(q, query, start))
        return query

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        turn, (grad,) = _Turn.adjoint(ctx, grad)
        dq = empty(grad.shape, grad)
        turn.run(Piece(grad, dq, ctx.start))
        return dq, None, None


def mla_key_value(
    kv: Tensor,
    shared: Tensor,
    key_dim: int,
    tables: tuple[Tensor, ...],
    rotation: Rotation,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The key, which is kv's first `key_dim` channels and then `shared` rotated, and the value.

    `shared` has one head, which every head of the key gets.
    """
    if 0 < key_dim < kv.shape[3] and (turn := _turn((kv, shared), tables, rotation, rows)):
        return _KeyValue.apply(kv, shared, key_dim, turn)
    plain, value = kv.split((key_dim, kv.shape[3] - key_dim), 3)
    rotary = rotate(shared, tables, rotation, rows).expand(-1, -1, kv.shape[2], -1)
    return torch.cat((plain, rotary), 3), value.contiguous()


class _KeyValue(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kv: Tensor, shared: Tensor, key_dim: int, turn: _Turn
    ) -> tuple[Tensor, Tensor]:
        turn.save(ctx)
        ctx.key_dim = key_dim
        *heads, channels = kv.shape
        key = empty((*heads, key_dim + shared.shape[3]), kv)
        value = empty((*heads, channels - key_dim), kv)
        turn.run(
            Piece(kv[..., :key_dim], key[..., :key_dim], None),
            Piece(shared.expand(*heads, -1), key[..., key_dim:], 0),
            Piece(kv[..., key_dim:], value, None),
        )
        return key, value

    @staticmethod
    def backward(ctx: Any, dkey: Tensor, dvalue: Tensor) -> tuple[Tensor | None, ...]:
        key_dim, (turn, (dkey, dvalue)) = ctx.key_dim, _Turn.adjoint(ctx, dkey, dvalue)
        dkv = empty((*dkey.shape[:3], key_dim + dvalue.shape[3]), dkey)
        summed = dkey[..., key_dim:].sum(2, keepdim=True, dtype=dkey.dtype)
        dshared = torch.empty_like(summed, memory_format=torch.contiguous_format)
        turn.run(
            Piece(dkey[..., :key_dim], dkv[..., :key_dim], None),
            Piece(dvalue, dkv[..., key_dim:], None),
            Piece(summed, dshared, 0),
        )
        return dkv, dshared, None, None


def split_qkv(
    mixed: Tensor,
    head_size: int,
    tables: tuple[Tensor, ...],
    rotation: Rotation,
    key_tables: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotated query, rotated key and value, from [S, B, groups, its queries + key + value]."""
    if key_tables is None and (turn := _turn((mixed,), tables, rotation, None)):
        return _SplitQKV.apply(mixed, head_size, turn)
    query, key, value = mixed.split((mixed.shape[3] - 2 * head_size, head_size, head_size), 3)
    query = query.unflatten(3, (-1, head_size)).flatten(2, 3)
    return rotate(query, tables, rotation), rotate(key, key_tables or tables, rotation), value


class _SplitQKV(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, head_size: int, turn: _Turn) -> tuple[Tensor, ...]:
        turn.save(ctx)
        tokens, batch, groups, channels = mixed.shape
        heads = (groups * (channels // head_size - 2), groups, groups)
        parts = tuple(empty((tokens, batch, count, head_size), mixed) for count in heads)
        _move_groups(mixed, parts, turn)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        turn, parts = _Turn.adjoint(ctx, *grads)
        tokens, batch, groups, head_size = grads[1].shape
        channels = (grads[0].shape[2] // groups + 2) * head_size
        dmixed = empty((tokens, batch, groups, channels), grads[0])
        _move_groups(dmixed, parts, turn)
        return dmixed, None, None


def _move_groups(mixed: Tensor, parts: Sequence[Tensor], turn: _Turn) -> None:
    """Move each group's heads from `mixed` to the parts, or back for the adjoint."""
    tokens, batch, groups, head_size = parts[1].shape
    # The heads of a group need an axis, so two others merge: those that the tables let merge.
    leading = (tokens, batch * groups)
    if any(table.shape[1] > 1 for table in turn.tables):
        leading = (tokens * batch, groups)
        tables = (t.expand(tokens, batch, 1, -1).flatten(0, 1)[:, None] for t in turn.tables)
        turn = turn._replace(tables=tuple(tables))
    joint, *apart = (tensor.reshape(*leading, -1, head_size) for tensor in (mixed, *parts))
    together = joint.split_with_sizes((joint.shape[2] - 2, 1, 1), 2)
    ends = (apart, together) if turn.rotation.adjoint else (together, apart)
    turn.run(*map(Piece, *ends, (0, 0, None)))
