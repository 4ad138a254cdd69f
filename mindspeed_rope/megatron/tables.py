"""The tables that Megatron's embeddings cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..patching import PatchManager
from . import releases
from .options import state


def register(patches: PatchManager) -> None:
    target = f"{releases.YARN}:YarnRotaryEmbedding.get_cached_cos_sin"
    patches.register(target, _wrap_cached_tables, "give each rank its own rows", optional=True)


def _wrap_cached_tables(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Stock cuts a longer cached table short, which under context parallelism is other rows."""

    @functools.wraps(stock)
    def get_cached_cos_sin(embedding: Any, seq_len: int, *args: Any, **kwargs: Any) -> Any:
        cached = getattr(embedding, "max_seq_len_cached", 0)
        ours = state.options.use_fused_mla_rope
        if ours and seq_len < cached and embedding.cos_cached.shape[0] < cached:
            embedding.max_seq_len_cached = 0
        return stock(embedding, seq_len, *args, **kwargs)

    return get_cached_cos_sin
