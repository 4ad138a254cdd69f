"""Cases for the regions around the rotation, for an attention layer and for a training step."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import samples
from ..megatron import patch_all, qkv, releases
from . import stock
from .case import OURS, Case, Plan, Run, compiled, contenders

_PLAIN, _ROTARY, _VALUE = 128, 64, 128
_DEEPSEEK = {"qk_head_dim": _PLAIN, "qk_pos_emb_head_dim": _ROTARY, "v_head_dim": _VALUE}


def cases(plan: Plan) -> Iterator[Case]:
    rng, drawn = plan.rng, range(1 + 2 * plan.full)
    with_hooks = functools.partial(stock.patched, use_fused_mla_rope=True)
    shapes = [(2048, 1, 16), (1024, 1, 128), *([(128, 1, 16), (4096, 1, 128)] * plan.full)]
    shapes += [(rng.randint(512, 2048), rng.randint(1, 2), rng.randint(8, 64)) for _ in drawn]
    for size in shapes if releases.has_mla_hooks(1) else ():
        name = "{} tokens x {} x {} heads".format(*size)
        yield Case("MLA region", name, functools.partial(_mla, size, plan), with_hooks)

    groups = [(2048, 1, 8, 4), (4096, 1, 8, 8), *([(128, 1, 8, 4), (2048, 1, 32, 1)] * plan.full)]
    groups += [
        (rng.randint(1024, 4096), rng.randint(1, 2), rng.randint(2, 8), rng.randint(2, 8))
        for _ in drawn
    ]
    for group in groups:
        name = "{} tokens x {} x {} groups of {}".format(*group)
        yield Case("QKV region", name, functools.partial(_qkv, group, plan), stock.patched)

    with_models = functools.partial(stock.patched, models=True)
    for part, build in (("attention layer", _attention), ("training step", _step)):
        for mla in (False, True):
            name = "MLA with YaRN" if mla else "grouped queries"
            yield Case(part, name, functools.partial(build, mla, plan.device), with_models)


def _randn(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def _mla(size: tuple[int, int, int], plan: Plan) -> dict[str, Run]:
    """From the up-projections' outputs to query, key and value."""
    freqs = stock.angles(size[0], _ROTARY, plan.device)
    cos, sin = freqs.cos().bfloat16(), freqs.sin().bfloat16()
    rotate = stock.dispatcher(freqs, fused=False, mla=True)
    hooks = importlib.import_module(releases.MLA_HOOKS)
    ours = hooks.fused_apply_mla_rope_for_q, hooks.fused_apply_mla_rope_for_kv

    def through(for_q: Any, for_kv: Any, q: Tensor, kv: Tensor, shared: Tensor) -> Any:
        query = for_q(q, cos, sin, _PLAIN, _ROTARY)
        return query, *for_kv(kv, shared, cos, sin, _ROTARY, _PLAIN, _VALUE)

    def unfused(q: Tensor, kv: Tensor, shared: Tensor) -> Any:
        q_plain, q_rotary = q.split((_PLAIN, _ROTARY), -1)
        k_plain, value = kv.split((_PLAIN, _VALUE), -1)
        key = torch.cat((k_plain, rotate(shared).expand(*size, -1)), -1)
        return torch.cat((q_plain, rotate(q_rotary)), -1), key, value.contiguous()

    functions = {OURS: functools.partial(through, *ours), "stock": unfused}
    functions["compiled"] = compiled(unfused)
    if plan.device.type == "cuda":  # Last, because they overwrite their inputs.
        functions["Megatron's Triton"] = functools.partial(through, *(f.__wrapped__ for f in ours))
    shapes = (*size, _PLAIN + _ROTARY), (*size, _PLAIN + _VALUE), (*size[:2], 1, _ROTARY)
    inputs = [_randn(plan.device, *shape) for shape in shapes]
    return contenders(functions, inputs, backward=True)  # type: ignore[arg-type]


def _qkv(size: tuple[int, int, int, int], plan: Plan) -> dict[str, Run]:
    """From the QKV projection's output to query, key and value."""
    tokens, batch, groups, queries = size
    freqs, widths = stock.angles(tokens, 128, plan.device), [128 * queries, 128, 128]
    rotate = stock.dispatcher(freqs, fused=False)

    def unfused(mixed: Tensor) -> Any:
        query, key, value = mixed.split(widths, 3)
        return rotate(query.reshape(tokens, batch, -1, 128)), rotate(key), value

    functions: dict[str, Callable[..., Any]] = {
        OURS: lambda mixed: qkv.split_and_rotate(mixed, freqs, freqs, widths),
        "stock": unfused,
        "compiled": compiled(unfused),
    }
    mixed = _randn(plan.device, tokens, batch, groups, sum(widths))
    return contenders(functions, [mixed], backward=True)


def _models(mla: bool, device: torch.device) -> tuple[dict[str, Any], int]:
    """One model, stock and with all our fusion, and a sequence length that suits the device."""
    scale, dtype = (1, torch.float32) if device.type == "cpu" else (4, torch.bfloat16)
    fields: dict[str, Any] = {
        "hidden_size": 512 * scale,
        "num_attention_heads": 4 * scale,
        "dtype": dtype,
    }
    if mla:
        fields |= _DEEPSEEK | {"mla": True, "q_lora_rank": 192 * scale, "kv_lora_rank": 128 * scale}
    else:
        fields |= {"num_query_groups": scale}
    models = {"stock": samples.gpt(samples.config(**fields), device)}
    if mla:
        patch_all(use_fused_mla_rope=releases.has_mla_hooks(1))
    elif hasattr(models["stock"].config, "fused_single_qkv_rope"):
        fields["fused_single_qkv_rope"] = True
    models[OURS] = samples.gpt(samples.config(apply_rope_fusion=True, **fields), device)
    return models, 512 * scale


def _attention(mla: bool, device: torch.device) -> dict[str, Run]:
    models, tokens = _models(mla, device)

    def layer(model: Any) -> Callable[[Tensor], Tensor]:
        attend = model.decoder.layers[0].self_attention
        freqs = None if mla else model.rotary_pos_emb(tokens)
        return lambda hidden: attend(hidden, None, rotary_pos_emb=freqs)[0]

    config = models[OURS].config
    hidden = _randn(device, tokens, 2, config.hidden_size).to(config.params_dtype)
    functions = {name: layer(model) for name, model in models.items()}
    return contenders(functions, [hidden], backward=True, copy=False)


def _step(mla: bool, device: torch.device) -> dict[str, Run]:
    models, tokens = _models(mla, device)
    batch = samples.batch(tokens, 2, device)

    def step(model: Any) -> Tensor:
        return torch.tensor(samples.train(model, batch, 1))

    return {name: functools.partial(step, model) for name, model in models.items()}
