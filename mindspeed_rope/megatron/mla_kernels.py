"""Megatron's own Triton kernels for MLA, which CUDA's default keeps wherever they are right.

They rotate the query in place, which makes them faster than ours at DeepSeek-V3's size.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ..ops.rope import Packed, Rotation
from ..runtime import settings
from . import releases
from .options import state

_LARGEST_OFFSET = 2**31 - 1


def cuda_if_present() -> torch.device | None:
    """For a choice that is made before there are tensors. On Ascend, torch.cuda may be the NPU."""
    built_for_it = torch.version.cuda or torch.version.hip
    return torch.device("cuda") if built_for_it and torch.cuda.is_available() else None


def preferred_on(device: torch.device | None) -> bool:
    """Whether they can run there, and no setting asks for something else."""
    return (
        device is not None
        and device.type == "cuda"
        and state.options.scope == "layer"
        and settings.current() == settings.Settings("auto", "once")
        and releases.has_mla_triton()
    )


def can_rotate(layer: Any, arguments: dict[str, Any], rotation: Rotation, positions: Any) -> bool:
    """Whether they mean the same as the dispatcher's call with `arguments`."""
    embedding, scale = layer.rotary_pos_emb, arguments["mscale"]
    if layer.config.rope_type != "yarn" or not releases.is_megatrons(type(embedding)):
        return False
    if embedding.inv_freq_extra.requires_grad or embedding.inv_freq_inter.requires_grad:
        return False
    if rotation != Rotation(mla_order=True, cos_scale=scale, sin_scale=scale):
        return False
    if arguments["cu_seqlens"] is None:
        return True
    # They restart every sequence at row 0, and learned of context parallelism in 0.14.
    if not isinstance(positions, tuple):
        return False
    packed = Packed(*positions)
    return not packed.per_token and (packed.cp_size == 1 or releases.has_mla_hooks(packed.cp_size))


def blocks_fit(heads: int, rotary_dim: int, *other_widths: int) -> bool:
    """Each width is one Triton block, so it must be a power of two."""
    sizes = [rotary_dim, *other_widths, *(() if releases.masks_mla_heads() else (heads,))]
    return rotary_dim >= 4 and all(size.bit_count() == 1 for size in sizes)


def can_tile(q: Tensor, kv: Tensor, key_dim: int) -> bool:
    """Whether they can address these, with their 32-bit offsets and fixed layouts."""
    return (
        blocks_fit(q.shape[-2], q.shape[-1] - key_dim, key_dim, kv.shape[-1] - key_dim)
        and 0 < max(q.numel(), kv.numel()) <= _LARGEST_OFFSET
        and q.is_contiguous()
        and kv.is_contiguous()
        and q.dtype != torch.float64  # They sum the shared key's gradient in fp32.
    )


def assemble(
    layer: Any, q: Tensor, kv: Tensor, shared: Tensor, rows: int, positions: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value. `rows` is the length of the angles that the layer made."""
    config, module = layer.config, sys.modules[releases.MLA]
    options: dict[str, Any] = {"dtype": q.dtype}
    where: tuple[Any, ...] = ()
    if positions is None:
        length = rows * config.context_parallel_size  # The embedding cuts this rank's rows out.
    else:
        positions = Packed(*positions)
        # They check no bounds, so cover any padding beyond the longest sequence.
        length, where = max(rows, q.shape[0] * positions.cp_size), (positions.cu_seqlens,)
        if positions.cp_size > 1:
            where += positions.cp_rank, positions.cp_size
        # Hybrid context parallelism may give a batch to one rank, whose embedding would cut it.
        if max(positions.cp_size, config.context_parallel_size) > 1:
            options["packed_seq"] = True
    cos, sin = layer.rotary_pos_emb.get_cached_cos_sin(length, **options)
    key_dim, rotary_dim = config.qk_head_dim, config.qk_pos_emb_head_dim
    query = module.fused_apply_mla_rope_for_q(q, cos, sin, key_dim, rotary_dim, *where)
    key, value = module.fused_apply_mla_rope_for_kv(
        kv, shared, cos, sin, rotary_dim, key_dim, config.v_head_dim, *where
    )
    return query, key, value
