"""Small megatron.core models in one process, for `doctor`, `bench` and the tests."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import portable

VOCABULARY = 256

_SMALL = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
_SMALL_MLA = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 16,
    "v_head_dim": 16,
}


def default_device() -> torch.device:
    """The accelerator, if there is one."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found or torch.device("cpu")


@contextlib.contextmanager
def process_groups() -> Iterator[None]:
    """Megatron's process groups, for a world of this process alone."""
    from megatron.core import parallel_state

    logging.getLogger("megatron").setLevel(logging.ERROR)  # It warns at every GPTModel.
    backend = dist.get_default_backend_for_device(default_device())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel_state.initialize_model_parallel()
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


@contextlib.contextmanager
def model_support() -> Iterator[None]:
    """All that building and running a model needs on this host."""
    portable.enable()
    try:
        with process_groups():
            yield
    finally:
        portable.disable()


def config(*, mla: bool = False, dtype: torch.dtype = torch.float32, **fields: Any) -> Any:
    """A small config with no dropout, which `fields` override."""
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

    fixed = {
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "use_cpu_initialization": True,
    }
    if mla:
        return MLATransformerConfig(**_SMALL | _SMALL_MLA | fixed | fields)
    return TransformerConfig(**_SMALL | fixed | fields)


def layer_spec(config: Any) -> Any:
    """Megatron's local layer, with the attention and the norms that `config` names."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return get_gpt_layer_local_spec(
        multi_latent_attention=config.multi_latent_attention,
        qk_layernorm=config.qk_layernorm,
        normalization=config.normalization,
    )


def gpt(config: Any, device: torch.device, layer: Any = None, **options: Any) -> Any:
    """A GPT of `layer`s, by default Megatron's local ones, with the same weights every time."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    layer = layer or layer_spec(config)
    options = {"position_embedding_type": "rope", "max_sequence_length": 4096} | options
    return GPTModel(config, layer, VOCABULARY, **options).to(device, config.params_dtype)


def batch(length: int, size: int, device: torch.device) -> dict[str, Tensor | None]:
    """A model's arguments for random tokens, the same every time."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (size, length + 1), generator=generator).to(device)
    return {
        "input_ids": tokens[:, :-1],
        "position_ids": torch.arange(length, device=device).expand(size, -1),
        "attention_mask": None,
        "labels": tokens[:, 1:].contiguous(),
    }


def train(model: Any, arguments: dict[str, Any], steps: int) -> list[float]:
    """The losses of a few steps on one batch."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**arguments).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
