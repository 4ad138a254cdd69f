"""How each kind of region cuts its inputs into pieces, and the shapes of what it makes.

| Kind | Inputs | Outputs |
|---|---|---|
| "heads" | q, and optionally k | each, normalized and rotated from its first channel on |
| "qkv" | [..., groups, a group's queries + gates + key + value] | query, key, value, gate |
| "mla_query" | q | q with its last channels rotated |
| "mla" | kv, the key's shared rotary part, and optionally q | key, value, and q as above |
"""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import ParametersInvalid
from .spec import Piece, Place, Region

Shape = tuple[int, ...]


def cut(
    region: Region, inputs: Sequence[Shape], head_axis: int | None, rotary_dim: int | None
) -> tuple[list[Piece], list[Shape]]:
    """The pieces, queries first and keys second where they have norms, and the outputs' shapes."""
    start = None if rotary_dim is None else 0
    if region.kind == "heads":
        pieces = [
            Piece(Place(i), Place(i), 1, shape[head_axis] if head_axis else 1, shape[-1], start)
            for i, shape in enumerate(inputs)
        ]
        return pieces, list(inputs)
    if region.kind == "qkv":
        return _cut_qkv(region, inputs[0], start)
    pieces, outputs = _cut_key_value(region, *inputs[:2]) if region.kind == "mla" else ([], [])
    if len(inputs) != 2:
        *_, heads, channels = inputs[-1]
        source, target = Place(len(inputs) - 1), Place(len(outputs))
        pieces.append(Piece(source, target, 1, heads, channels, channels - (rotary_dim or 0)))
        outputs.append(inputs[-1])
    return pieces, outputs


def _cut_qkv(region: Region, mixed: Shape, start: int | None) -> tuple[list[Piece], list[Shape]]:
    *tokens, groups, channels = mixed
    size, copies = region.key_dim, 1 + region.gated
    if size < 1 or channels <= 2 * size or (channels - 2 * size) % (copies * size):
        raise ParametersInvalid(
            f"qkv has shape {list(mixed)}; its last axis must hold a group's queries, "
            f"{'as many gates, ' * region.gated}a key and a value, of {size} channels each"
        )
    queries = (channels - 2 * size) // (copies * size)
    parts = [(0, queries, start), (channels - 2 * size, 1, start), (channels - size, 1, None)]
    if region.gated:
        parts.append((queries * size, queries, None))
    pieces = [
        Piece(Place(0, first, grouped=True), Place(i), groups, heads, size, rotary_start)
        for i, (first, heads, rotary_start) in enumerate(parts)
    ]
    return pieces, [(*tokens, groups * piece.heads, size) for piece in pieces]


def _cut_key_value(region: Region, kv: Shape, shared: Shape) -> tuple[list[Piece], list[Shape]]:
    *tokens, heads, channels = kv
    key_dim, value_dim = region.key_dim, channels - region.key_dim
    if shared[-2] != 1 or not 0 <= key_dim <= channels:
        raise ParametersInvalid(
            f"kv has shape {list(kv)} and k_pos_emb {list(shared)}; the first must have at least "
            f"{key_dim} channels, and the second one head"
        )
    pieces = [
        Piece(Place(0), Place(0), 1, heads, key_dim),
        Piece(Place(1), Place(0, key_dim), 1, heads, shared[-1], 0, shared=True),
        Piece(Place(0, key_dim), Place(1), 1, heads, value_dim),
    ]
    return pieces, [(*tokens, heads, key_dim + shared[-1]), (*tokens, heads, value_dim)]


def input_shapes(region: Region, outputs: Sequence[Shape]) -> list[Shape]:
    """The shapes that gave these outputs. A backward pass has the outputs' gradients only."""
    if region.kind == "qkv":
        *tokens, groups, size = outputs[1]
        heads = sum(shape[-2] for shape in outputs)
        return [(*tokens, groups, heads // groups * size)]
    if region.kind == "mla":
        (*tokens, heads, key_channels), value_dim = outputs[0], outputs[1][-1]
        kv = (*tokens, heads, region.key_dim + value_dim)
        return [kv, (*tokens, 1, key_channels - region.key_dim), *outputs[2:]]
    return list(outputs)
