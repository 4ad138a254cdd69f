"""`--use-fused-mla-rope`: Megatron's MLA query and key/value hooks, on our kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..errors import ParametersInvalid
from ..ops import rope
from ..ops.checks import check_float
from ..ops.rope import Rotation
from ..patching import PatchManager
from . import releases
from .options import state
from .releases import Signature


def register(patches: PatchManager) -> None:
    for name, known, ours in (("q", releases.MLA_Q, _query), ("kv", releases.MLA_KV, _key_value)):
        wrap = functools.partial(_wrap_hook, known=known, ours=ours)
        target = f"{releases.MLA_HOOKS}:fused_apply_mla_rope_for_{name}"
        patches.register(target, wrap, "serve --use-fused-mla-rope", optional=True, beneath=True)


def check_config(config: Any) -> None:
    """Refuse an MLA config in which Megatron would not call the hooks, or not rightly."""
    variant = getattr(config, "experimental_attention_variant", None)
    for obstacle, name in (
        (getattr(config, "rope_type", None) != "yarn", "a rope_type other than yarn"),
        (getattr(config, "cache_mla_latents", False), "cache_mla_latents"),
        (variant in ("dsa", "dsv4_hybrid"), f"the attention variant {variant}"),
        (not releases.has_mla_hooks(config.context_parallel_size), releases.describe()),
    ):
        if obstacle:
            raise ParametersInvalid(
                f"--use-fused-mla-rope does not work with {name} in this config; "
                "--use-fused-rotary-pos-emb does"
            )


def _wrap_hook(
    stock: Callable[..., Any], known: dict[str, Any], ours: Callable[[dict[str, Any]], Any]
) -> Callable[..., Any]:
    signature, is_per_token = Signature(stock, known), releases.packed_rule()

    @functools.wraps(stock)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if not state.options.use_fused_mla_rope:
            return stock(*args, **kwargs)
        call = signature.read(args, kwargs)
        if isinstance(call, str):
            releases.warn_unknown(stock.__name__, call)
            return stock(*args, **kwargs)
        return ours(call | {"is_per_token": is_per_token})

    return hook


def _query(call: dict[str, Any]) -> Tensor:
    cu_seqlens = call["cu_seqlens_q"]
    q = _heads("t", call["t"], call["qk_head_dim"] + call["emb_dim"], cu_seqlens)
    query = rope.mla_query(q, *_turn(call, q, cu_seqlens))
    return query if cu_seqlens is None else query.squeeze(1)


def _key_value(call: dict[str, Any]) -> tuple[Tensor, ...]:
    cu_seqlens = call["cu_seqlens_kv"]
    kv = _heads("kv", call["kv"], call["k_dim"] + call["v_dim"], cu_seqlens)
    shared = _heads("k_pos_emb", call["k_pos_emb"], call["emb_dim"], cu_seqlens, kv)
    if shared.shape[:3] != (*kv.shape[:2], 1) or shared.dtype != kv.dtype:
        raise ParametersInvalid(
            f"k_pos_emb is {shared.dtype} {list(call['k_pos_emb'].shape)}; it must have one head, "
            f"and the dtype and tokens of kv, {kv.dtype} {list(call['kv'].shape)}"
        )
    parts = rope.mla_key_value(kv, shared, call["k_dim"], *_turn(call, kv, cu_seqlens))
    return parts if cu_seqlens is None else tuple(part.squeeze(1) for part in parts)


def _heads(
    name: str, x: Tensor, channels: int, cu_seqlens: Tensor | None, like: Tensor | None = None
) -> Tensor:
    """`x` as [tokens, batch, heads, channels]."""
    check_float(name, x, like)
    layout = "tokens, batch, heads" if cu_seqlens is None else "tokens, heads"
    if x.dim() != (4 if cu_seqlens is None else 3) or x.shape[-1] != channels:
        raise ParametersInvalid(
            f"{name} has shape {list(x.shape)}; it must be [{layout}, {channels}]"
        )
    return x if cu_seqlens is None else x.unsqueeze(1)


def _turn(
    call: dict[str, Any], x: Tensor, cu_seqlens: Tensor | None
) -> tuple[tuple[Tensor, Tensor], Rotation, rope.Packed | None]:
    cos, sin, width = call["cos"], call["sin"], call["emb_dim"]
    for name, table in (("cos", cos), ("sin", sin)):
        check_float(name, table, x)
        if table.shape[1:] != (1, 1, width) or table.shape != cos.shape:
            raise ParametersInvalid(
                f"{name} has shape {list(table.shape)}; it must be [rows, 1, 1, {width}]"
            )
    # As in the unfused layer, only packed input under context parallelism reads further rows.
    if cos.shape[0] > x.shape[0] and (cu_seqlens is None or call["cp_size"] == 1):
        cos, sin = cos[: x.shape[0]], sin[: x.shape[0]]
    rows, length = None, cos.shape[0]
    if cu_seqlens is not None:
        per_token = call["is_per_token"](length, length)
        rows = rope.Packed(cu_seqlens, call["cp_size"], call["cp_rank"], per_token, length)
    return (cos, sin), Rotation(bool(call["rotary_interleaved"]), mla_order=True), rows
