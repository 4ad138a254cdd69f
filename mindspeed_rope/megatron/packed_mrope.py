"""Keep a packed mRoPE table whole under context parallelism, on releases that cut it.

They cut it as one long sequence, while each packed sequence is dealt to the ranks by itself. The
dispatcher finds each token's row in the whole table.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ..patching import PatchManager
from . import releases
from .config import fusion_wanted

Function = Callable[..., Any]


class _Thread(threading.local):
    keeps_whole = False


_thread = _Thread()


def register(patches: PatchManager) -> None:
    for target, wrap in (
        ("megatron.core.models.gpt.gpt_model:GPTModel.forward", _wrap_forward),
        (f"{releases.EMBEDDINGS}:get_pos_emb_on_this_cp_rank", _wrap_cut),
    ):
        patches.register(target, wrap, "packed mRoPE under context parallelism", aliases=False)


def _wrap_forward(stock: Function) -> Function:
    if not releases.cuts_packed_mrope():
        return stock
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.position_embedding_type != "mrope" or not fusion_wanted(model.config):
            return stock(model, *args, **kwargs)
        given = signature.bind(model, *args, **kwargs).arguments | kwargs
        packed = getattr(given.get("packed_seq_params"), "qkv_format", None) == "thd"
        outer, _thread.keeps_whole = _thread.keeps_whole, packed and _uses_dispatcher(model)
        try:
            return stock(model, *args, **kwargs)
        finally:
            _thread.keeps_whole = outer

    return forward


def _uses_dispatcher(model: Any) -> bool:
    """A framework's own attention may count on the table as Megatron cuts it."""
    kinds = {type(getattr(layer, "self_attention", None)) for layer in model.decoder.layers}
    return all(kind.__module__.startswith("megatron.core.") for kind in kinds)


def _wrap_cut(stock: Function) -> Function:
    if not releases.cuts_packed_mrope():
        return stock

    @functools.wraps(stock)
    def get_pos_emb_on_this_cp_rank(pos_emb: Any, *args: Any, **kwargs: Any) -> Any:
        return pos_emb if _thread.keeps_whole else stock(pos_emb, *args, **kwargs)

    return get_pos_emb_on_this_cp_rank
