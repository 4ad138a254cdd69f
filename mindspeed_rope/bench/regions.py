"""All that Megatron's own attention layer does between its projections and attention.

The layer is the real one under default flags. Its projections are replaced by modules that hand on
the case's inputs, and its attention by one that keeps the query, key and value.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from .. import samples
from . import stock
from .case import OURS, Case, Contender, Plan, Run, compiled, contenders

_PLAIN, _ROTARY, _VALUE = 128, 64, 128
_LATENT = 16
"""The shared key is the end of the down-projection's output, after a latent of this width."""
DEEPSEEK_HEADS = {"qk_head_dim": _PLAIN, "qk_pos_emb_head_dim": _ROTARY, "v_head_dim": _VALUE}
DEEPSEEK_YARN = {"rotary_scaling_factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}


class Qkv(NamedTuple):
    tokens: int
    batch: int
    groups: int
    queries: int
    """In each group."""
    head_size: int = 128
    norm: bool = False
    sequences: int = 0
    """If not 0, the tokens are this many packed sequences."""

    def __str__(self) -> str:
        name = f"{self.tokens} tokens x {self.batch} x {self.groups} groups of {self.queries}"
        name += f", heads of {self.head_size}" * (self.head_size != 128)
        return name + f", {self.sequences} packed" * bool(self.sequences)

    @property
    def inputs(self) -> list[tuple[int, ...]]:
        return [(self.tokens, self.batch, self.groups * (self.queries + 2) * self.head_size)]


class Mla(NamedTuple):
    tokens: int
    batch: int
    heads: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens x {self.batch} x {self.heads} heads"

    @property
    def inputs(self) -> list[tuple[int, ...]]:
        widths = self.heads * (_PLAIN + _ROTARY), self.heads * (_PLAIN + _VALUE)
        return [(self.tokens, self.batch, width) for width in (*widths, _LATENT + _ROTARY)]


def cases(plan: Plan) -> Iterator[Case]:
    rng, drawn, on_cpu = plan.rng, range(1 + 2 * plan.full), plan.device.type == "cpu"
    mla = [Mla(2048, 1, 16), Mla(1024, 1, 128), *[Mla(128, 1, 16)] * plan.full]
    long_mla = [Mla(4096, 1, 128)] * (plan.full or not on_cpu) + [Mla(4096, 1, 16)] * (not on_cpu)
    mla += [Mla(rng.randint(512, 2048), rng.randint(1, 2), rng.randint(8, 64)) for _ in drawn]

    qkv = [Qkv(2048, 1, 8, 4), Qkv(4096, 1, 8, 8)]
    qkv += [Qkv(128, 1, 8, 4), Qkv(2048, 1, 32, 1)] * plan.full
    qkv += [
        Qkv(rng.randint(1024, 4096), rng.randint(1, 2), rng.randint(2, 8), rng.randint(2, 8))
        for _ in drawn
    ]
    tokens = 2048 if on_cpu else 8192
    long_qkv = [Qkv(tokens, 1, 8, 4)] * (not on_cpu)

    # Qwen3-8B, Qwen3-235B and Qwen3-0.6B.
    models = [Qkv(tokens, 1, *heads, norm=True) for heads in ((8, 4), (4, 16), (8, 2))]
    packed = [shape._replace(sequences=8) for shape in (models[0], models[2])]
    fresh = [_draw(rng, tokens) for _ in range(3 + 5 * plan.full)]
    fresh_packed = [
        shape._replace(tokens=shape.tokens * shape.batch, batch=1, sequences=rng.randint(2, 64))
        for shape in fresh[2::3]
    ]
    del fresh[2::3]
    groups: dict[str, list[Any]] = {
        "QK-norm region": models + fresh,
        "QK-norm region, packed": packed + fresh_packed,
        "MLA region": long_mla + mla,
        "QKV region": long_qkv + qkv,
        "QKV region, packed": [Qkv(tokens, 1, 8, 4, sequences=8)],
    }
    headlines = [*models[:2], packed[0], *long_mla, *long_qkv]
    for group, shapes in groups.items():
        for shape in shapes:
            build = functools.partial(_build, shape, plan.device)
            yield Case(group, str(shape), build, samples.model_support, shape in headlines)


def _draw(rng: random.Random, typical_tokens: int) -> Qkv:
    tokens, batch = rng.randint(typical_tokens // 2, typical_tokens * 3 // 2), rng.randint(1, 2)
    head_size = rng.choice((64, 96, 128, 128, 256))
    return Qkv(tokens, batch, rng.randint(2, 8), rng.randint(1, 8), head_size, norm=True)


def _build(shape: Qkv | Mla, device: torch.device) -> dict[str, Run]:
    te = stock.has_te(device)
    fused = functools.partial(Region, shape, device, fused=True, te=te)
    unfused = functools.partial(Region, shape, device, fused=False, te=False)
    entries = {
        OURS: Contender(fused, stock.patched()),
        stock.ROTATION: Contender(fused, stock.patched(scope="rotation")),
        stock.STOCK: Contender(unfused, _torch_split),
        "compiled": Contender(lambda: compiled(unfused()), _torch_split),
    }
    if isinstance(shape, Mla) and device.type == "cuda":
        # Stock's default with TE, which is ours too wherever those kernels are right.
        entries["Megatron's Triton"] = Contender(lambda: unfused(switch="apply_rope_fusion"))
        entries["backend=triton"] = Contender(fused, stock.patched(backend="triton"))
    elif isinstance(shape, Qkv) and te:
        entries[stock.WITH_TE] = Contender(fused)
        if not shape.sequences:  # Neither takes packed input.
            name = "Megatron's Triton" if shape.norm else "TE's fused QKV"
            entries[name] = Contender(lambda: fused(switch="fused_single_qkv_rope"))
    entries = {name: entry._replace(trains=True) for name, entry in entries.items()}
    inputs = [torch.randn(size, device=device, dtype=torch.bfloat16) for size in shape.inputs]
    reread = 0
    if isinstance(shape, Qkv) and shape.norm:
        reread = inputs[0].nbytes // (shape.queries + 2) * (shape.queries + 1)
    return contenders(entries, inputs, backward=True, reread=reread)


def _torch_split() -> AbstractContextManager[Any]:
    """Megatron prefers TE's split where it finds one, and torch.compile cannot trace that."""
    return mock.patch("megatron.core.transformer.attention.SplitAlongDim", None)


class Region(nn.Module):
    """From the projections' outputs, `shape.inputs`, to the query, key and value."""

    def __init__(
        self, shape: Qkv | Mla, device: torch.device, *, fused: bool, te: bool, switch: str = ""
    ) -> None:
        """`switch` names a field of the config to turn on once Megatron has checked the rest."""
        super().__init__()
        config = stock.layer_config(device, torch.bfloat16, fused, **_fields(shape))
        if switch:
            if not hasattr(config, switch):
                raise NotImplementedError(f"this Megatron has no {switch}")
            setattr(config, switch, True)
        spec = stock.layer_spec(config, te, _Attention).submodules.self_attention
        self.layer = stock.build_layer(spec, config, device)
        for name in [name for name, _ in self.layer.named_children() if name.startswith("linear")]:
            setattr(self.layer, name, _Projection())
        self.arguments: dict[str, Any] = {}
        if isinstance(shape, Qkv):
            rows = shape.tokens
            if shape.sequences:
                offsets = stock.draw_offsets(rows, shape.sequences, random.Random(rows))
                self.arguments["packed_seq_params"] = stock.packing(offsets, device)
                rows = stock.longest(offsets)
            self.arguments["rotary_pos_emb"] = stock.angles(rows, shape.head_size, device)

    def forward(self, first: Tensor, *key_value: Tensor) -> tuple[Tensor, ...]:
        layer = self.layer
        if key_value:
            layer.linear_kv_up_proj.outputs.append(key_value[0])
            layer.linear_kv_down_proj.outputs.append(key_value[1])
        layer(first, None, **self.arguments)
        return layer.core_attention.seen.pop()


def _fields(shape: Qkv | Mla) -> dict[str, Any]:
    """The projections get replaced, so their other side is as small as it can be."""
    if isinstance(shape, Mla):
        fields = {"mla": True, "q_lora_rank": None, "num_attention_heads": shape.heads}
        return fields | DEEPSEEK_HEADS | DEEPSEEK_YARN | {"kv_lora_rank": _LATENT}
    return {
        "num_attention_heads": shape.groups * shape.queries,
        "num_query_groups": shape.groups,
        "kv_channels": shape.head_size,
        "qk_layernorm": shape.norm,
    }


class _Projection(nn.Module):
    """Returns the output that it was handed, or else its input."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.outputs.pop() if self.outputs else x, None


class _Attention(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, ...]] = []

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        # TE's attention copies a value that is a slice, unless the key has the same strides.
        self.seen.append((query, key, value.contiguous()))
        return query
