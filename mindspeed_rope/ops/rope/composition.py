"""A whole call as separate steps between torch's splits and concatenations.

This serves every back end that has no kernel for a whole region.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .reference import Steps
from .spec import GRAD, Call, Piece, Place


def reference(call: Call, *tensors: Any) -> tuple[Tensor, ...]:
    return compose(Steps(call), *tensors)


def compose(steps: Steps, *tensors: Any) -> tuple[Tensor, ...]:
    """The outputs of `steps.call`, in either direction."""
    spec = steps.call.spec
    sources, targets = ([getattr(p, end) for p in spec.pieces] for end in ("source", "target"))
    tables = steps.tables(tensors) if steps.call.tables else ()
    if not spec.backward:
        parts = _split(tensors, sources, spec.pieces)
        parts = [
            _forward(steps, piece, x, tables, tensors)
            for piece, x in zip(spec.pieces, parts, strict=True)
        ]
        return _join(parts, targets, spec.pieces)

    grads = _split(tensors[GRAD:], targets, spec.pieces)
    saved, parameter_grads = _split(tensors, sources, spec.pieces), []
    for i, piece in enumerate(spec.pieces):
        grad = steps.widen(grads[i]) if piece.shared or piece.norm else grads[i]
        if piece.shared:
            grad = grad.sum(-2, keepdim=True)
        if piece.rotary_start is not None and tables:
            grad = steps.rotate(grad, tables, piece.rotary_start)
        if piece.norm:
            grad, *sums = steps.normalize_backward(grad, saved[i], piece, *_affine(piece, tensors))
            parameter_grads += sums
        grads[i] = grad.to(spec.dtype)
    return *_join(grads, sources, spec.pieces), *parameter_grads


def _forward(
    steps: Steps, piece: Piece, x: Tensor, tables: tuple[Tensor, ...], tensors: Sequence[Any]
) -> Tensor:
    dtype = x.dtype
    if piece.norm:
        x = steps.normalize(steps.widen(x), piece, *_affine(piece, tensors))
    if piece.rotary_start is not None and tables:
        x = steps.rotate(x, tables, piece.rotary_start)
    x = x.to(dtype)
    return x.expand(*x.shape[:-2], piece.heads, piece.channels) if piece.shared else x


def _affine(piece: Piece, tensors: Sequence[Any]) -> list[Tensor | None]:
    return [parameter and tensors[parameter.tensor] for parameter in (piece.weight, piece.bias)]


def _by_tensor(places: Sequence[Place]) -> list[list[int]]:
    """For each tensor, the indices of its pieces in the order of their channels."""
    order = sorted(range(len(places)), key=lambda i: places[i].start)
    count = 1 + max(place.tensor for place in places)
    return [[i for i in order if places[i].tensor == tensor] for tensor in range(count)]


def _split(tensors: Sequence[Any], places: Sequence[Place], pieces: Sequence[Piece]) -> list[Any]:
    """Each piece with one axis of heads, or None where its tensor is."""
    parts: list[Any] = [None] * len(pieces)
    for tensor, members in zip(tensors, _by_tensor(places), strict=False):
        if tensor is None:
            continue
        widths = [
            pieces[i].channels * (pieces[i].heads if places[i].grouped else 1) for i in members
        ]
        runs = tensor.split(widths, -1) if len(members) > 1 else [tensor]
        for i, run in zip(members, runs, strict=True):
            heads = pieces[i].groups * pieces[i].heads, pieces[i].channels
            parts[i] = run.reshape(*run.shape[:-2], *heads) if places[i].grouped else run
    return parts


def _join(
    parts: Sequence[Tensor], places: Sequence[Place], pieces: Sequence[Piece]
) -> tuple[Tensor, ...]:
    """The inverse of `_split`, into new contiguous tensors."""
    joined = []
    for members in _by_tensor(places):
        runs = []
        for i in members:
            row = pieces[i].groups, pieces[i].heads * pieces[i].channels
            runs.append(
                parts[i].reshape(*parts[i].shape[:-2], *row) if places[i].grouped else parts[i]
            )
        if len(runs) > 1:
            joined.append(torch.cat(runs, -1).contiguous())
        elif pieces[members[0]].rotary_start is None and not pieces[members[0]].norm:
            joined.append(runs[0].clone(memory_format=torch.contiguous_format))
        else:
            joined.append(runs[0].contiguous())
    return tuple(joined)
