"""Cases through Megatron's layers: their regions, whole layers, and a training step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import samples
from . import regions, stock
from .case import OURS, Case, Contender, Plan, Run, RunWithin, Setting, contenders

_SETTINGS: dict[str, Setting] = {OURS: stock.patched(), stock.STOCK: nullcontext}


class Model(NamedTuple):
    """A layer's sizes. A dense MLP as wide as the active experts stands for a mixture of them."""

    name: str
    tokens: int
    hidden: int
    mlp: int
    heads: int
    groups: int
    head_size: int = 128
    qk_norm: bool = False
    sequences: int = 0
    """If not 0, the tokens are this many packed sequences of one length."""
    yarn_factor: float = 0
    latents: tuple[int, ...] = ()
    """MLA's ranks, of the query and of the key and value."""

    def for_cpu(self) -> Model:
        widths = "hidden", "mlp", "heads", "groups"
        sizes: dict[str, Any] = {name: getattr(self, name) // 8 for name in widths}
        latents = tuple(rank // 8 for rank in self.latents)
        return self._replace(tokens=self.tokens // 16, latents=latents, **sizes)


_MODELS = (
    Model("Qwen3-0.6B", 16384, 1024, 3072, 16, 8, qk_norm=True, sequences=16),
    Model("Qwen3-8B", 8192, 4096, 12288, 32, 8, qk_norm=True),
    Model("GPT-OSS", 8192, 2880, 4 * 2880, 64, 8, 64, yarn_factor=32),
    Model("DeepSeek-V3", 4096, 7168, 18432, 128, 128, qk_norm=True, latents=(1536, 512)),
)


def cases(plan: Plan) -> Iterator[Case]:
    yield from regions.cases(plan)
    device = plan.device
    for model in _MODELS:
        sized = model.for_cpu() if device.type == "cpu" else model
        name = f"{model.name}, {sized.tokens} tokens x {sized.hidden}"
        name += f", {model.sequences} packed" * bool(model.sequences)
        whole = functools.partial(_whole_layer, sized, device)
        yield Case("whole layer", name, whole, samples.model_support, True, wall_clock=True)

    if device.type != "cuda":  # Their attention is Megatron's unfused one, which no GPU job runs.
        for part, build in (("attention layer", _attention), ("training step", _step)):
            for mla in (False, True):
                name = "MLA with YaRN" if mla else "grouped queries"
                yield Case(part, name, functools.partial(build, mla, device), samples.model_support)


def _whole_layer(model: Model, device: torch.device) -> dict[str, Run]:
    te, dtype = stock.has_te(device), torch.float32 if device.type == "cpu" else torch.bfloat16
    layer = functools.partial(_Layer, model, device, dtype, te)
    entries = {
        OURS: Contender(lambda: layer(fused=True), stock.patched(), trains=True),
        stock.WITH_TE if te else stock.STOCK: Contender(lambda: layer(fused=te), trains=True),
    }
    entries[stock.ROTATION] = entries[OURS]._replace(setting=stock.patched(scope="rotation"))
    hidden = torch.randn(model.tokens, 1, model.hidden, device=device, dtype=dtype)
    return contenders(entries, [hidden], backward=True, copy=False)


class _Layer(nn.Module):
    """Megatron's `TransformerLayer` with SwiGLU, as a function of its hidden states."""

    def __init__(
        self, model: Model, device: torch.device, dtype: torch.dtype, te: bool, fused: bool
    ) -> None:
        super().__init__()
        fields: dict[str, Any] = {
            "hidden_size": model.hidden,
            "ffn_hidden_size": model.mlp,
            "num_attention_heads": model.heads,
            "num_query_groups": model.groups,
            "kv_channels": model.head_size,
            "qk_layernorm": model.qk_norm,
            "gated_linear_unit": True,
            "activation_func": F.silu,
            "bias_activation_fusion": True,  # As Megatron's trainer has it.
        }
        if model.latents:
            fields |= regions.DEEPSEEK_HEADS | regions.DEEPSEEK_YARN | {"mla": True}
            fields["q_lora_rank"], fields["kv_lora_rank"] = model.latents
        config = stock.layer_config(device, dtype, fused, **fields)
        if model.yarn_factor:  # A layer needs only the scale, since it is handed its angles.
            config.yarn_rotary_scaling_factor = model.yarn_factor
            config.yarn_mscale, config.yarn_mscale_all_dim = 1.0, 0.0
        spec = stock.layer_spec(config, te, _FusedAttention)
        self.layer = stock.build_layer(spec, config, device)

        length = model.tokens // (model.sequences or 1)
        self.arguments: dict[str, Any] = {"attention_mask": None}
        if model.sequences:
            offsets = list(range(0, model.tokens + 1, length))
            self.arguments["packed_seq_params"] = stock.packing(offsets, device)
        if not model.latents:
            self.arguments["rotary_pos_emb"] = stock.angles(length, model.head_size, device)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden, **self.arguments)[0]


class _FusedAttention(nn.Module):
    """torch's fused causal attention. TE's silently runs unfused where it finds no kernel."""

    def __init__(self, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: Any, packed_seq_params: Any = None, **__: Any
    ) -> Tensor:
        size = v.shape[-1]
        if size < q.shape[-1]:  # Flash attention needs heads of one size.
            v = F.pad(v, (0, q.shape[-1] - size))
        if packed_seq_params is None:
            q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        else:  # Sequences of one length are a batch.
            length = packed_seq_params.max_seqlen_q
            q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        if size < mixed.shape[-1]:
            mixed = mixed[..., :size]
        if packed_seq_params is None:
            return mixed.permute(2, 0, 1, 3).flatten(2)
        return mixed.transpose(1, 2).flatten(0, 1)


def _models(mla: bool, device: torch.device) -> tuple[dict[str, Any], int]:
    """One model, stock and fused, and a sequence length that suits the device."""
    scale, dtype = (1, torch.float32) if device.type == "cpu" else (4, torch.bfloat16)
    fields: dict[str, Any] = {
        "hidden_size": 512 * scale,
        "num_attention_heads": 4 * scale,
        "dtype": dtype,
    }
    if mla:
        fields |= regions.DEEPSEEK_HEADS
        fields |= {"mla": True, "q_lora_rank": 192 * scale, "kv_lora_rank": 128 * scale}
    else:
        fields |= {"num_query_groups": scale}
    models = {stock.STOCK: samples.gpt(samples.config(**fields), device)}
    with _SETTINGS[OURS]():
        models[OURS] = samples.gpt(samples.config(apply_rope_fusion=True, **fields), device)
    return models, 512 * scale


def _attention(mla: bool, device: torch.device) -> dict[str, Run]:
    models, tokens = _models(mla, device)

    def layer(model: Any) -> Callable[[Tensor], Tensor]:
        attend = model.decoder.layers[0].self_attention
        freqs = None if mla else model.rotary_pos_emb(tokens)
        return lambda hidden: attend(hidden, None, rotary_pos_emb=freqs)[0]

    config = models[OURS].config
    hidden = torch.randn(tokens, 2, config.hidden_size, device=device, dtype=config.params_dtype)
    functions = {
        name: Contender(functools.partial(layer, model), _SETTINGS[name])
        for name, model in models.items()
    }
    return contenders(functions, [hidden], backward=True, copy=False)


def _step(mla: bool, device: torch.device) -> dict[str, Run]:
    models, tokens = _models(mla, device)
    batch = samples.batch(tokens, 2, device)

    def step(model: Any) -> Tensor:
        return torch.tensor(samples.train(model, batch, 1))

    return {
        name: RunWithin(functools.partial(step, model), _SETTINGS[name])
        for name, model in models.items()
    }
