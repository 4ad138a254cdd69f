"""Megatron with our patches and without them, as contenders in one process."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import samples
from ..megatron import patch_all, releases, unpatch_all
from .case import Setting

STOCK, WITH_TE, ROTATION = "stock", "stock with TE", "scope=rotation"


def patched(**keywords: Any) -> Setting:
    """A contender's setting. Those without one run on a Megatron that has no patch of ours."""

    @contextlib.contextmanager
    def setting() -> Iterator[None]:
        patch_all(**keywords)
        try:
            yield
        finally:
            unpatch_all()

    return setting


def has_te(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("transformer_engine") is not None


def dispatcher(
    freqs: Tensor, *, fused: bool, mla: bool = False, interleaved: bool = False, **arguments: Any
) -> Callable[..., Tensor]:
    """`apply_rotary_pos_emb` as it is now, as a function of x, with this release's arguments."""
    from megatron.core import parallel_state

    apply = importlib.import_module(releases.ROPE_UTILS).apply_rotary_pos_emb
    config = samples.config(apply_rope_fusion=fused, rotary_interleaved=interleaved)
    config.multi_latent_attention = mla
    arguments["mla_rotary_interleaved"] = mla
    arguments["cp_group"] = parallel_state.get_context_parallel_group()  # As a layer passes it.
    known = inspect.signature(apply).parameters
    arguments = {name: value for name, value in arguments.items() if name in known}
    return lambda x, freqs=freqs: apply(x, freqs, config, **arguments)


def angles(rows: int, width: int, device: torch.device, interleaved: bool = False) -> Tensor:
    """Plain RoPE's table, [rows, 1, 1, width]."""
    half = torch.outer(torch.arange(rows).float(), 1e4 ** -(torch.arange(0, width, 2) / width))
    table = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 2)
    return table[:, None, None].to(device)


def draw_offsets(tokens: int, sequences: int, rng: random.Random) -> list[int]:
    return [0, *sorted(rng.sample(range(1, tokens), sequences - 1)), tokens]


def longest(offsets: list[int]) -> int:
    return max(end - start for start, end in itertools.pairwise(offsets))


def packing(offsets: list[int], device: torch.device) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        max_seqlen_q=longest(offsets),
        max_seqlen_kv=longest(offsets),
    )


def layer_config(device: torch.device, dtype: torch.dtype, fused: bool, **fields: Any) -> Any:
    """One layer with RMSNorm and no biases, whose weights are left for the caller to fill."""
    return samples.config(
        dtype=dtype,
        num_layers=1,
        normalization="RMSNorm",
        add_bias_linear=False,
        apply_rope_fusion=fused,
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
        **fields,
    )


def layer_spec(config: Any, te: bool, core_attention: type) -> Any:
    """Megatron's own spec of a layer, of TE's modules or its local ones, around this attention."""
    from megatron.core.models.gpt import gpt_layer_specs as specs

    if te:
        spec = specs.get_gpt_layer_with_transformer_engine_spec(
            qk_layernorm=config.qk_layernorm, multi_latent_attention=config.multi_latent_attention
        )
    else:
        spec = samples.layer_spec(config)
    attention = spec.submodules.self_attention
    attention.submodules = dataclasses.replace(attention.submodules, core_attention=core_attention)
    return spec


def build_layer(spec: Any, config: Any, device: torch.device) -> Any:
    """With the same weights every time, which keep activations near 1."""
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.spec_utils import build_module

    model_parallel_cuda_manual_seed(0)  # TE's modules fork this generator as they are built.
    layer = build_module(spec, config=config, layer_number=1).to(device, config.params_dtype)
    generator = torch.Generator(device).manual_seed(0)
    for parameter in layer.parameters():
        mean, std = (1.0, 0.1) if parameter.dim() == 1 else (0.0, parameter.shape[1] ** -0.5)
        parameter.detach().normal_(mean, std, generator=generator)
    return layer
