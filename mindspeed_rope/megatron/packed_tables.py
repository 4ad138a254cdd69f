"""Tables for packed input under context parallelism, on releases that cut them wrongly.

They cut a table as one long sequence, while each packed sequence is dealt to the ranks by itself.
Kept whole, the table has each token's row for the dispatcher to find.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ..errors import ParametersInvalid
from ..patching import PatchManager, home_of
from . import dispatcher, releases, yarn
from .config import fusion_wanted

Function = Callable[..., Any]


class _Thread(threading.local):
    """What is known of the model whose forward pass is running."""

    keeps_whole = False
    in_mrope = False


_thread = _Thread()


def register(patches: PatchManager) -> None:
    for target, wrap in (
        (f"{releases.GPT}:GPTModel.forward", _wrap_forward),
        (f"{releases.EMBEDDINGS}:get_pos_emb_on_this_cp_rank", _wrap_cut),
        (f"{releases.YARN}:YarnRotaryEmbedding.__call__", _wrap_yarn_call),
        (f"{releases.MLA}:MultiLatentAttention.forward", _wrap_mla),
    ):
        patches.register(target, wrap, "packed tables under context parallelism", aliases=False)


def _packing(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's `packed_seq_params`, if its input is packed."""
    packing = (signature.bind(*args, **kwargs).arguments | kwargs).get("packed_seq_params")
    return packing if getattr(packing, "qkv_format", None) == "thd" else None


def _wrap_forward(stock: Function) -> Function:
    faulty, signature = releases.position_types_cut_when_packed(), inspect.signature(stock)
    if not faulty:
        return stock

    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        model = args[0]
        kind, config = model.position_embedding_type, model.config
        # Only our dispatcher finds mRoPE's rows. Stock's finds YaRN's too.
        wanted = fusion_wanted(config) or (kind == "yarn" and yarn.is_marked(config))
        if kind not in faulty or not wanted:
            return stock(*args, **kwargs)
        whole = _packing(signature, args, kwargs) is not None and _uses_dispatcher(model)
        outer = _thread.keeps_whole, _thread.in_mrope
        _thread.keeps_whole, _thread.in_mrope = whole, kind == "mrope"
        try:
            return stock(*args, **kwargs)
        finally:
            _thread.keeps_whole, _thread.in_mrope = outer

    return forward


def _uses_dispatcher(model: Any) -> bool:
    """A framework's own attention may count on the table as Megatron cuts it."""
    kinds = {type(getattr(layer, "self_attention", None)) for layer in model.decoder.layers}
    return all(map(releases.is_megatrons, kinds))


def _wrap_cut(stock: Function) -> Function:
    if "mrope" not in releases.position_types_cut_when_packed():
        return stock

    @functools.wraps(stock)
    def get_pos_emb_on_this_cp_rank(pos_emb: Any, seq_dim: int, *args: Any, **kwargs: Any) -> Any:
        if _thread.keeps_whole:
            return pos_emb
        # Release 0.12's mRoPE names the axis of the batch.
        return stock(pos_emb, 0 if _thread.in_mrope else seq_dim, *args, **kwargs)

    return get_pos_emb_on_this_cp_rank


def _wrap_yarn_call(stock: Function) -> Function:
    if "yarn" not in releases.position_types_cut_when_packed():
        return stock

    def __call__(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.keeps_whole and len(args) < 3:
            kwargs["packed_seq"] = True
        return stock(embedding, *args, **kwargs)

    return __call__


def _wrap_mla(stock: Function) -> Function:
    """These releases' MLA cuts the table again, inside a nested function that we cannot reach."""
    if not releases.cuts_packed_mla() or home_of(stock) != releases.MLA:
        return stock
    signature, module = inspect.signature(stock), importlib.import_module(releases.MLA)

    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        config = args[0].config
        if (
            config.context_parallel_size > 1
            and fusion_wanted(config)
            and releases.is_megatrons(args[0].get_query_key_value_tensors)
            and dispatcher.is_ours(module.apply_rotary_pos_emb)
            and (packing := _packing(signature, args, kwargs)) is not None
        ):
            tokens = signature.bind(*args, **kwargs).arguments["hidden_states"].shape[0]
            tokens *= config.tensor_model_parallel_size if config.sequence_parallel else 1
            if config.rope_type == "yarn" or packing.max_seqlen_q > tokens:
                raise ParametersInvalid(
                    f"{releases.describe()} gives MLA the wrong angles for packed input under "
                    "context parallelism; this needs megatron-core 0.14"
                )
        return stock(*args, **kwargs)

    return forward
