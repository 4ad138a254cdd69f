"""Megatron with our patches, and its stock unfused code beside them."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import samples
from ..megatron import patch_all, releases, unpatch_all


@contextlib.contextmanager
def patched(*, models: bool = False, **keywords: Any) -> Iterator[None]:
    patch_all(**keywords)
    try:
        with samples.model_support() if models else samples.process_groups():
            yield
    finally:
        unpatch_all()


def dispatcher(
    freqs: Tensor, *, fused: bool, mla: bool = False, interleaved: bool = False, **arguments: Any
) -> Callable[[Tensor], Tensor]:
    """`apply_rotary_pos_emb` as a function of x, with the arguments that this release has."""
    apply = importlib.import_module(releases.ROPE_UTILS).apply_rotary_pos_emb
    config = samples.config(apply_rope_fusion=fused, rotary_interleaved=interleaved)
    config.multi_latent_attention = mla
    arguments["mla_rotary_interleaved"] = mla
    known = inspect.signature(apply).parameters
    arguments = {name: value for name, value in arguments.items() if name in known}
    if not fused:
        apply = apply.__wrapped__
    return lambda x: apply(x, freqs, config, **arguments)


def angles(rows: int, width: int, device: torch.device, interleaved: bool = False) -> Tensor:
    """Plain RoPE's table, [rows, 1, 1, width]."""
    half = torch.outer(torch.arange(rows).float(), 1e4 ** -(torch.arange(0, width, 2) / width))
    table = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 2)
    return table[:, None, None].to(device)
