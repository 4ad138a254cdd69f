"""Megatron's RoPE functions on the fused rotation. Each means what its unfused form means."""

from __future__ import annotations

import copy
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

from torch import SymInt, Tensor

from ..backends.call import Rotation
from ..errors import ParametersInvalid
from ..ops.checks import check_float, check_table
from ..ops.packing import packed_rows
from ..ops.rotation import rotate
from ..patching import PatchManager
from . import releases, yarn
from .config import fusion_wanted
from .options import state
from .releases import ROPE_UTILS, Signature

Function = Callable[..., Tensor]


class _Thread(threading.local):
    stays_unfused = False


_thread = _Thread()


def register(patches: PatchManager) -> None:
    for name, wrap, reason in (
        ("apply_rotary_pos_emb", _wrap_dispatcher, "fuse SBHD and THD calls"),
        ("_apply_rotary_pos_emb_bshd", _wrap_bshd, "fuse direct calls; apply YaRN's scale"),
        ("apply_rotary_pos_emb_with_cos_sin", _wrap_with_cos_sin, "be right without flash-attn"),
    ):
        patches.register(f"{ROPE_UTILS}:{name}", wrap, reason)


def _wrap_dispatcher(stock: Function) -> Function:
    signature, is_per_token = Signature(stock, releases.DISPATCHER), releases.packed_rule()
    parallel_state = importlib.import_module("megatron.core.parallel_state")

    @functools.wraps(stock)
    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Tensor:
        call = signature.read(args, kwargs)
        if isinstance(call, str):
            return _unfused(stock, call, args, kwargs)
        t, freqs, config = call["t"], call["freqs"], call["config"]
        if not fusion_wanted(config):
            return stock(*args, **kwargs)
        mla_order = call["mla_rotary_interleaved"]
        if mla_order is None:
            mla_order = config.multi_latent_attention
        rotation = _rotation(call, config.rotary_interleaved, mla_order)
        if call["cu_seqlens"] is None:
            return _rotate_unpacked(t, freqs, rotation)

        freqs = _packed_table(t, freqs)
        group, max_seqlen = call["cp_group"], call["max_seqlen"]
        if max_seqlen is not None and not isinstance(max_seqlen, (int, SymInt)):
            max_seqlen = int(max_seqlen)  # A tensor or a NumPy number.
        if group is None:
            group = parallel_state.get_context_parallel_group()
        rows = packed_rows(
            call["cu_seqlens"],
            t,
            freqs.shape[0],
            per_token=is_per_token(freqs.shape[0], max_seqlen),
            max_seqlen=max_seqlen,
            cp_size=group.size(),
            cp_rank=group.rank(),
        )
        return rotate(t, (freqs,), rotation, rows)

    return apply_rotary_pos_emb


def _wrap_bshd(stock: Function) -> Function:
    signature = Signature(stock, releases.BSHD)

    @functools.wraps(stock)
    def _apply_rotary_pos_emb_bshd(*args: Any, **kwargs: Any) -> Tensor:
        if state.options.rope_scaling_type:
            args, kwargs = signature.replace(args, kwargs, "mscale", yarn.table_scale)
        if _thread.stays_unfused or not state.options.use_fused_rotary_pos_emb:
            return stock(*args, **kwargs)
        call = signature.read(args, kwargs)
        if isinstance(call, str):
            return _unfused(stock, call, args, kwargs)
        mla_order = call["multi_latent_attention"]
        if mla_order is None:
            mla_order = call["mla_rotary_interleaved"]
        rotation = _rotation(call, call["rotary_interleaved"], mla_order)
        return _rotate_unpacked(call["t"], call["freqs"], rotation)

    return _apply_rotary_pos_emb_bshd


def _wrap_with_cos_sin(stock: Function) -> Function:
    signature = Signature(stock, releases.WITH_COS_SIN)
    rope_utils = importlib.import_module(ROPE_UTILS)

    @functools.wraps(stock)
    def apply_rotary_pos_emb_with_cos_sin(*args: Any, **kwargs: Any) -> Tensor:
        # Without flash-attn, stock takes cos and sin for angles, so it is never the answer.
        stock_is_right = getattr(rope_utils, "apply_rotary_emb_flash", None) is not None
        call = signature.read(args, kwargs)
        if stock_is_right and isinstance(call, str):
            return _unfused(stock, call, args, kwargs)
        if isinstance(call, str):
            raise ParametersInvalid(
                f"apply_rotary_pos_emb_with_cos_sin got {call!r}, which mindspeed_rope does not "
                f"know; {releases.describe()} needs flash-attn to serve the call itself"
            )
        if stock_is_right and not state.options.use_fused_rotary_pos_emb:
            return stock(*args, **kwargs)
        t, interleaved = call["t"], bool(call["rotary_interleaved"])
        check_float("t", t)
        cos, sin = (_full_table(name, call[name], t, interleaved) for name in ("cos", "sin"))
        if cos.shape != sin.shape:
            raise ParametersInvalid(
                f"sin has shape {list(call['sin'].shape)}; it must be cos's, "
                f"{list(call['cos'].shape)}"
            )
        return rotate(t, (cos, sin), Rotation(interleaved))

    return apply_rotary_pos_emb_with_cos_sin


def _unfused(stock: Function, argument: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Leave a call to Megatron's unfused code, because of an argument that we do not know."""

    def without_fusion(value: Any) -> Any:
        if getattr(value, "apply_rope_fusion", False):
            value = copy.copy(value)
            value.apply_rope_fusion = False
        return value

    outer, _thread.stays_unfused = _thread.stays_unfused, True
    try:
        y = stock(*map(without_fusion, args), **{k: without_fusion(v) for k, v in kwargs.items()})
    finally:
        _thread.stays_unfused = outer
    if not outer:
        releases.warn_unknown(stock.__name__, argument)
    return y


def _rotation(call: dict[str, Any], interleaved: bool, mla_order: bool) -> Rotation:
    scale = float(yarn.table_scale(call["mscale"]))
    return Rotation(
        bool(interleaved),
        bool(mla_order),
        bool(mla_order and call["mla_output_remove_interleaving"]),
        cos_scale=scale,
        sin_scale=-scale if call["inverse"] else scale,
    )


def _rotate_unpacked(t: Tensor, freqs: Tensor, rotation: Rotation) -> Tensor:
    check_float("t", t)
    check_float("freqs", freqs, t)
    if freqs.dim() == t.dim() + 1 > 1 and freqs.shape[-2] == 1:  # t has no axis of heads.
        freqs = freqs.squeeze(-2)
    check_table("freqs", freqs, t)
    return rotate(t, (freqs,), rotation)


def _packed_table(t: Tensor, freqs: Tensor) -> Tensor:
    """`freqs` without its batch axis."""
    check_float("t", t)
    check_float("freqs", freqs, t)
    if t.dim() not in (2, 3):
        raise ParametersInvalid(
            f"t has shape {list(t.shape)}; with cu_seqlens it must be [tokens, heads, head size]"
        )
    if freqs.dim() != 4 or freqs.shape[1] != 1 or (t.dim() == 2 and freqs.shape[2] != 1):
        raise ParametersInvalid(
            f"freqs has shape {list(freqs.shape)}; with cu_seqlens it must be [rows, 1, 1, width]"
        )
    freqs = freqs.squeeze(1 if t.dim() == 3 else (1, 2))
    check_table("freqs", freqs, t, packed=True)
    return freqs


def _full_table(name: str, half: Tensor, t: Tensor, interleaved: bool) -> Tensor:
    """A table with an entry for each channel of t's tokens, from one with an entry a pair."""
    check_float(name, half, t)
    if half.dim() != 2 or t.dim() < 2 or half.shape[0] < t.shape[0]:
        raise ParametersInvalid(
            f"{name} has shape {list(half.shape)}; for t of {list(t.shape)} it must be "
            "[at least t's tokens, half the rotary width]"
        )
    half = half[: t.shape[0]]
    table = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 2)
    table = table.view(t.shape[0], *(1,) * (t.dim() - 2), table.shape[-1])
    check_table(name, table, t)
    return table
