"""The stand-alone operators at the sizes of diffusion transformers, against their models' code."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.rope.standalone import rotary_mul, rotary_position_embedding
from .case import OURS, Case, Plan, Run, compiled, contenders


class Model(NamedTuple):
    name: str
    batch: int
    tokens: int
    heads: int
    head_size: int
    head_first: bool = False
    dtype: torch.dtype = torch.bfloat16


_FLUX = Model("Flux", 1, 4608, 24, 128)  # 1024x1024, and 512 tokens of text
_WAN = Model("Wan-1.3B", 1, 7800, 12, 128)  # 17 frames of 480x832
_COG = Model("CogVideoX-5B", 1, 4050, 48, 64, head_first=True)  # 9 frames of 480x720


def cases(plan: Plan) -> Iterator[Case]:
    operators = (
        ("rotary_position_embedding", _embedding),
        ("rotary_mul", _rotary_mul),
    )
    for suffix, model in _models(plan):
        size = f"{model.batch}x{model.tokens}x{model.heads}x{model.head_size}"
        name = f"{model.name} {size} {str(model.dtype).removeprefix('torch.')}"
        for operator, build in operators:
            for backward in (False, True):
                group = f"{operator}{suffix}, {'with backward' if backward else 'forward'}"
                yield Case(group, name, functools.partial(build, model, plan.device, backward))
    if plan.full:
        build_learned = functools.partial(_learned_tables, _FLUX, plan.device)
        yield Case("rotary_mul, with table gradients", _FLUX.name, build_learned)


def _models(plan: Plan) -> Iterator[tuple[str, Model]]:
    """Models, each after the words that set its group apart."""
    for model in (_FLUX, _WAN, _COG):
        yield "", model
    if not plan.full:
        return
    yield "", _WAN._replace(tokens=32760)  # 81 frames
    yield "", _COG._replace(tokens=17550)  # 49 frames
    yield "", _FLUX._replace(dtype=torch.float16)
    yield "", _FLUX._replace(dtype=torch.float32)
    yield "", Model("Wan-14B", 1, 7800, 40, 128)  # 17 frames of 480x832
    yield " (small)", Model("Flux text", 1, 512, 24, 128)
    yield " (small)", Model("DiT-XL", 2, 256, 16, 72, head_first=True)
    yield " (small)", Model("tiny", 1, 16, 4, 64)
    for _ in range(3):
        shape, switches = draw(plan.rng)
        yield " (fresh)", Model("fresh", *shape, head_first=switches[0])


def draw(rng: random.Random) -> tuple[tuple[int, int, int, int], list[bool]]:
    """A model's batch, tokens, heads and head size, and three switches for its options."""
    sizes = rng.choice((1, 2, 3)), rng.randrange(700, 4000), rng.randrange(8, 33)
    switches = [rng.choice((False, True)) for _ in range(3)]
    return (*sizes, rng.choice((64, 80, 96, 128))), switches


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As diffusion models rotate: adjacent pairs, in fp32."""
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack((-second, first), -1).flatten(-2)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The code that torch_npu's operator replaces: halves, in x's dtype."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _query(model: Model, device: torch.device, table_dtype: torch.dtype) -> list[Tensor]:
    """x, with heads first as a view of a projection's output, and cos and sin as [S,D]."""
    x = torch.randn(model[1:5], dtype=model.dtype, device=device)
    angles = torch.rand(model.tokens, model.head_size, device=device) * 100
    tables = (table.to(table_dtype) for table in (angles.cos(), angles.sin()))
    return [x.transpose(1, 2) if model.head_first else x, *tables]


def _aligned(model: Model, table: Tensor) -> Tensor:
    return table[None, None] if model.head_first else table[None, :, None]


def _race(
    ours: Callable[..., Tensor], eager: Callable[..., Tensor], inputs: list[Tensor], backward: bool
) -> dict[str, Run]:
    functions = {OURS: ours, "eager": eager, "compiled": compiled(eager)}
    return contenders(functions, inputs, backward=backward)


def _embedding(model: Model, device: torch.device, backward: bool) -> dict[str, Run]:
    x, cos, sin = _query(model, device, torch.float32)
    tables = _aligned(model, cos), _aligned(model, sin)

    def ours(x: Tensor) -> Tensor:
        return rotary_position_embedding(x, cos, sin, "rotated_interleaved", model.head_first)

    return _race(ours, lambda x: rotate_pairs(x, *tables), [x], backward)


def _rotary_mul(model: Model, device: torch.device, backward: bool) -> dict[str, Run]:
    x, cos, sin = _query(model, device, model.dtype)
    cos, sin = _aligned(model, cos), _aligned(model, sin)
    return _race(
        lambda x: rotary_mul(x, cos, sin), lambda x: rotate_halves(x, cos, sin), [x], backward
    )


def _learned_tables(model: Model, device: torch.device) -> dict[str, Run]:
    x, cos, sin = _query(model, device, model.dtype)
    return _race(rotary_mul, rotate_halves, [x, _aligned(model, cos), _aligned(model, sin)], True)
