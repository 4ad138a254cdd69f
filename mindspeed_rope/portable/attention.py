"""Teach Megatron's local attention what it leaves to Transformer Engine.

That is MLA's value width, packed sequences and context parallelism. The arithmetic stays
Megatron's own, called once per sequence with an explicit mask, so its scaling, soft cap, sinks and
dropout hold here too. Calls that it accepts already are passed through.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.patching import PatchManager
from mindspeed_rope.portable.context_parallel import gather_tokens, tokens_of_rank


def register(patches: PatchManager) -> None:
    """Declare the patches for attention without Transformer Engine."""
    local = "megatron.core.transformer.dot_product_attention:DotProductAttention"
    patches.register(f"{local}.__init__", _init, "it refuses MLA and context parallelism")
    patches.register(f"{local}.forward", _forward, "it refuses packed sequences")
    for name in "QuantizedTensor", "TELinear":
        patches.register(
            f"megatron.core.transformer.multi_latent_attention:{name}",
            lambda found: found if isinstance(found, type) else type("Absent", (), {}),
            "it is None without Transformer Engine, yet is passed to isinstance",
            optional=True,
            aliases=False,
        )


def _init(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(
        self: Any,
        config: Any,
        *args: Any,
        k_channels: int | None = None,
        v_channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        seen = copy.copy(config)
        seen.context_parallel_size = 1
        seen.kv_channels = k_channels or config.kv_channels
        init(self, seen, *args, **kwargs)
        self.config = config
        if v_channels is not None:
            # The last axis of the output's view: MLA pads its values on some calls only.
            self.hidden_size_per_partition = -1

    return __init__


def _forward(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(attend)
    def forward(
        self: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> torch.Tensor:
        options = {"attn_mask_type": attn_mask_type, "attention_bias": attention_bias}
        group = _context_group(self, packed_seq_params)
        if packed_seq_params is None and group is None:
            return attend(self, query, key, value, attention_mask, **options)

        size, rank = (1, 0) if group is None else (group.size(), group.rank())
        if packed_seq_params is None:
            lengths = filled = [len(query) * size]
        else:
            lengths, filled = _packed_lengths(packed_seq_params, len(query) * size)
            query, key, value = (x.view(len(x), 1, *x.shape[-2:]) for x in (query, key, value))
            attention_mask = None
        if group is not None:
            key, value = (gather_tokens(x, lengths, group) for x in (key, value))

        plain = _obeying_masks(self)
        shares = [length // size for length in lengths]
        sequences = zip(
            query.split(shares), key.split(lengths), value.split(lengths), filled, strict=True
        )
        outputs = []
        for q, k, v, real in sequences:
            if len(q):
                positions = tokens_of_rank([len(k)], size, rank).to(q.device)
                hidden = _hidden_keys(self, positions, len(k), real)
                if attention_mask is not None:
                    hidden = hidden | attention_mask
                outputs.append(attend(plain, q, k, v, hidden, **options))
        output = torch.cat(outputs)
        return output if packed_seq_params is None else output.squeeze(1)

    return forward


def _context_group(attention: Any, packed: Any) -> Any:
    """The group that shares this call's sequences, or None if this rank has them whole."""
    from megatron.core import parallel_state

    group = getattr(packed, "cp_group", None)
    if group is None and attention.config.context_parallel_size > 1:
        group = getattr(getattr(attention, "pg_collection", None), "cp", None)
        group = group or parallel_state.get_context_parallel_group()
    return group if group is not None and group.size() > 1 else None


def _packed_lengths(packed: Any, total: int) -> tuple[list[int], list[int]]:
    """Each sequence's length with its padding, and without. Left-over tokens form a last one."""
    if packed.qkv_format != "thd" or not torch.equal(packed.cu_seqlens_q, packed.cu_seqlens_kv):
        raise ParametersInvalid(
            "without Transformer Engine, packed_seq_params needs qkv_format='thd' and equal "
            f"cu_seqlens_q and cu_seqlens_kv, got {packed}"
        )
    real = packed.cu_seqlens_q.tolist()
    padded = real if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded.tolist()
    lengths = [end - start for start, end in pairwise([*padded, total])]
    if padded[0] != 0 or min(lengths) < 0:
        raise ParametersInvalid(f"cu_seqlens must rise from 0 to at most {total}, got {padded}")
    return lengths, [end - start for start, end in pairwise(real)] + lengths[-1:]


def _hidden_keys(attention: Any, queries: torch.Tensor, length: int, real: int) -> torch.Tensor:
    """[1, 1, queries, length], true where the query at that position may not see the key."""
    keys = torch.arange(length, device=queries.device)
    ahead = keys - queries[:, None]
    hidden = (keys >= real).expand_as(ahead)
    if "causal" in attention.attn_mask_type.name:
        hidden = hidden | (ahead > 0)
    before, after = getattr(attention.scale_mask_softmax, "window_size", None) or (-1, -1)
    if before >= 0:
        hidden = hidden | (ahead < -before)
    if after >= 0:
        hidden = hidden | (ahead > after)
    return hidden[None, None]


def _obeying_masks(attention: Any) -> Any:
    """A view of `attention` whose softmax takes the given mask instead of making a square one."""
    softmax = copy.copy(attention.scale_mask_softmax)
    softmax.scaled_masked_softmax_fusion = False
    softmax.window_size = None
    view = copy.copy(attention)
    view._modules = {**attention._modules, "scale_mask_softmax": softmax}
    return view
