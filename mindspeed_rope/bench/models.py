"""Cases for `patch_model`: blocks of transformers and diffusers, patched and as they come."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models import patch_model
from .case import OURS, Case, Plan, Run, contenders

_HEAD = 128


class Size(NamedTuple):
    batch: int
    tokens: int
    heads: int
    feed_forward: int


Block = tuple[torch.nn.Module, Callable[[Any, Tensor], Any]]
"""A module, and how to call it or its copy on hidden states."""


def cases(plan: Plan) -> Iterator[Case]:
    """An accelerator gets the widths of Qwen3-1.7B, FLUX.1 and Wan2.1-1.3B; a CPU gets 4 heads."""
    on_cpu = plan.device.type == "cpu"
    for group, library, block, heads, feed_forward, most in (
        ("Qwen3 layer", "transformers", _qwen3, 16, 6144, 8192),
        ("Flux block", "diffusers", _flux, 24, 12288, 4096),
        ("Wan block", "diffusers", _wan, 12, 8960, 32760),
    ):
        if importlib.util.find_spec(library) is None:
            continue
        if on_cpu:
            heads, feed_forward, most = 4, 4 * feed_forward // heads, 2048
        shapes = [(1, 1), (1, most), *([(1, 16), (1, 128), (1, 512)] * plan.full)]
        shapes += [
            (plan.rng.randint(1, 2), plan.rng.randint(2, 1024)) for _ in range(1 + plan.full)
        ]
        for batch, tokens in shapes:
            for backward in (False, True) if tokens > 1 or plan.full else (False,):
                size = Size(batch, tokens, heads, feed_forward)
                name = f"{batch} x {tokens} tokens x {heads} heads" + ", with backward" * backward
                build = functools.partial(_build, block, size, plan.device, backward)
                yield Case(group, name, build, torch.enable_grad if backward else torch.no_grad)


def _build(block: Any, size: Size, device: torch.device, backward: bool) -> dict[str, Run]:
    # Most CPUs emulate a bf16 matrix product, which would then take all the time.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    with device:
        module, call = block(size, dtype)
        hidden = torch.randn(size.batch, size.tokens, size.heads * _HEAD, dtype=dtype)
    # The two share their weights, whose place in memory would otherwise favour one.
    shared = {id(parameter): parameter for parameter in module.to(dtype).eval().parameters()}
    patched = copy.deepcopy(module, shared)
    patch_model(patched)
    functions: dict[str, Callable[..., Any]] = {
        OURS: functools.partial(call, patched),
        "eager": functools.partial(call, module),
    }
    return contenders(functions, [hidden], backward=backward, copy=False)


def _tables(tokens: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    angles = torch.rand(tokens, _HEAD // 2) * 100
    angles = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
    return angles.cos(), angles.sin()


def _qwen3(size: Size, dtype: torch.dtype) -> Block:
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    config = qwen3.Qwen3Config(
        hidden_size=size.heads * _HEAD,
        intermediate_size=size.feed_forward,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 2,
    )
    config._attn_implementation = "sdpa"
    tables = tuple(table[None].to(dtype) for table in _tables(size.tokens, False))
    return qwen3.Qwen3DecoderLayer(config, 0), lambda layer, x: layer(x, position_embeddings=tables)


def _flux(size: Size, dtype: torch.dtype) -> Block:
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    width, words = size.heads * _HEAD, -(-size.tokens // 8)
    text = torch.randn(size.batch, words, width, dtype=dtype)
    time, tables = torch.randn(size.batch, width, dtype=dtype), _tables(words + size.tokens, True)
    return FluxTransformerBlock(width, size.heads, _HEAD), lambda b, x: b(x, text, time, tables)


def _wan(size: Size, dtype: torch.dtype) -> Block:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    width = size.heads * _HEAD
    text = torch.randn(size.batch, min(-(-size.tokens // 8), 512), width, dtype=dtype)
    time = torch.randn(size.batch, 6, width, dtype=dtype)
    tables = tuple(table[None, :, None] for table in _tables(size.tokens, True))
    block = WanTransformerBlock(width, size.feed_forward, size.heads, cross_attn_norm=True)
    return block, lambda block, x: block(x, text, time, tables)
