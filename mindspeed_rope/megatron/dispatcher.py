"""Megatron's RoPE functions on the fused rotation. Each means what its unfused form means."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..errors import ParametersInvalid
from ..ops.checks import check_float
from ..ops.rope import Packed, Region, Rotation, apply, rotate
from ..patching import PatchManager, home_of
from ..runtime.execution import call_counts
from . import calls, releases, replacements, yarn
from .calls import megatron, resolve
from .config import ASKED
from .options import state
from .releases import ROPE_UTILS, Signature

Function = Callable[..., Tensor]
_LONE = Region()


class _Thread(threading.local):
    fusing: bool | None = None
    """Whether to fuse calls that carry no config. None leaves it to the options."""


_thread = _Thread()


def register(patches: PatchManager) -> None:
    for name, wrap, reason in (
        ("apply_rotary_pos_emb", _wrap_dispatcher, "fuse SBHD and THD calls"),
        (calls.BSHD, _wrap_bshd, "fuse direct calls; apply YaRN's scale"),
        ("apply_rotary_pos_emb_with_cos_sin", _wrap_with_cos_sin, "be right without flash-attn"),
    ):
        patches.register(f"{ROPE_UTILS}:{name}", wrap, reason, beneath=True)
    # Our config accepts apply_rope_fusion, so copies of the dispatcher must find these.
    for name, fill in ((calls.FUSED, _fill_fused), (calls.FUSED_THD, _fill_fused_thd)):
        reason = "stand in for Transformer Engine where it is missing"
        patches.register(f"{ROPE_UTILS}:{name}", fill, reason, optional=True)
    patches.listen(calls.observe)


def is_ours(function: Any) -> bool:
    """Whether `function` is our dispatcher itself, with nobody's wrapper around it."""
    return home_of(function) == __name__ and function.__code__.co_name == "apply_rotary_pos_emb"


@contextlib.contextmanager
def fusing(on: bool) -> Iterator[None]:
    """Decide for the calls in this block that reach `_apply_rotary_pos_emb_bshd`."""
    outer, _thread.fusing = _thread.fusing, on
    try:
        yield
    finally:
        _thread.fusing = outer


def is_fusing() -> bool:
    """Whether a call without a config is to be fused now."""
    return state.options.use_fused_rotary_pos_emb if _thread.fusing is None else _thread.fusing


def _wrap_dispatcher(stock: Function) -> Function:
    signature = Signature(stock, releases.DISPATCHER)
    # Python binds a call much faster than `Signature` reads it.
    shared = signature.shared_prefix(resolve)
    keywords, most = frozenset(shared), len(shared)
    megatron.mla_default = signature.default("mla_rotary_interleaved")

    @functools.wraps(stock)
    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Tensor:
        config = args[2] if len(args) > 2 else kwargs.get("config")
        if config is None or not megatron.patched:
            return stock(*args, **kwargs)
        # This is config.fusion_wanted, without the cost of a call.
        asked = config.apply_rope_fusion or state.options.use_fused_rotary_pos_emb
        if not (asked or getattr(config, ASKED, False)):
            with yarn.scope(config):
                return stock(*args, **kwargs)
        if 0 < len(args) <= most and keywords.issuperset(kwargs):
            t, found = args[0], resolve(*args, **kwargs)
        else:
            call = signature.read(args, kwargs)
            if isinstance(call, str):
                with yarn.scope(config):
                    return _unfused(stock, call, args, kwargs)
            t, found = call["t"], resolve(**{name: call[name] for name in releases.DISPATCHER})
        if found is None:
            with yarn.scope(config):
                return _through_others(stock, args, kwargs)
        if found[2] is not None and t.dim() not in (2, 3):
            raise ParametersInvalid(
                f"t has shape {list(t.shape)}; with cu_seqlens it must be "
                "[tokens, heads, head size]"
            )
        if t.dim() > 4:
            return rotate(t, (found[0],), found[1])
        # This is the rest of `rotate`, without the cost of a call.
        return apply((t, None, None), _LONE, (found[0],), found[1], found[2])[0]

    return apply_rotary_pos_emb


def _wrap_bshd(stock: Function) -> Function:
    signature = Signature(stock, releases.BSHD)

    @functools.wraps(stock)
    def _apply_rotary_pos_emb_bshd(*args: Any, **kwargs: Any) -> Tensor:
        if yarn.scales_direct_calls():
            args, kwargs = signature.replace(args, kwargs, "mscale", yarn.table_scale)
        if not is_fusing() or calls.replaced(calls.ROTATE_HALF):
            return stock(*args, **kwargs)
        call = signature.read(args, kwargs)
        if isinstance(call, str):
            return _unfused(stock, call, args, kwargs)
        mla_order = call["multi_latent_attention"]
        if mla_order is None:
            mla_order = call["mla_rotary_interleaved"]
        rotation = calls.make_rotation(
            call["rotary_interleaved"],
            mla_order,
            call["mla_output_remove_interleaving"],
            float(call["mscale"]),
            call["inverse"],
        )
        t, freqs = call["t"], call["freqs"]
        check_float("t", t)
        check_float("freqs", freqs, t)
        return rotate(t, (calls.without_heads(freqs, t),), rotation)

    return _apply_rotary_pos_emb_bshd


def _fill_fused(found: Function | None) -> Function:
    def fused_apply_rotary_pos_emb(
        t: Tensor, freqs: Tensor, transpose_output_memory: bool = False, interleaved: bool = False
    ) -> Tensor:
        """Megatron's call into Transformer Engine, which ignores `transpose_output_memory` too."""
        return rotate(t, (freqs[: t.shape[0]],), _direct_rotation(interleaved))

    return found or fused_apply_rotary_pos_emb


def _fill_fused_thd(found: Function | None) -> Function:
    def fused_apply_rotary_pos_emb_thd(
        t: Tensor,
        cu_seqlens: Tensor,
        freqs: Tensor,
        cp_size: int = 1,
        cp_rank: int = 0,
        interleaved: bool = False,
    ) -> Tensor:
        """The same for packed input, where every sequence starts at row 0."""
        packed = Packed(cu_seqlens, cp_size, cp_rank, False, None)
        return rotate(t, (freqs,), _direct_rotation(interleaved), packed)

    return found or fused_apply_rotary_pos_emb_thd


def _direct_rotation(interleaved: bool) -> Rotation:
    return calls.make_rotation(interleaved, False, False, float(yarn.table_scale(1.0)), False)


def _wrap_with_cos_sin(stock: Function) -> Function:
    signature = Signature(stock, releases.WITH_COS_SIN)
    rope_utils = importlib.import_module(ROPE_UTILS)

    @functools.wraps(stock)
    def apply_rotary_pos_emb_with_cos_sin(*args: Any, **kwargs: Any) -> Tensor:
        # Without flash-attn, stock takes cos and sin for angles, so it is never the answer.
        stock_is_right = getattr(rope_utils, "apply_rotary_emb_flash", None) is not None
        call = signature.read(args, kwargs)
        if not megatron.patched:
            return stock(*args, **kwargs)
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
        cos, sin = (_token_rows(name, call[name], t) for name in ("cos", "sin"))
        if cos.shape != sin.shape:
            raise ParametersInvalid(
                f"sin has shape {list(call['sin'].shape)}; it must be cos's, "
                f"{list(call['cos'].shape)}"
            )
        return rotate(t, (cos, sin), Rotation(interleaved, per_pair=True))

    return apply_rotary_pos_emb_with_cos_sin


def _through_others(stock: Function, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Let Megatron's dispatcher call another package's functions, and fuse where those end."""
    if not calls.replaced(calls.FUSED, calls.FUSED_THD):
        args, kwargs = _without_flag(args, kwargs)
    before = call_counts()
    with fusing(True):
        y = stock(*args, **kwargs)
    if call_counts() == before:
        replacements.warn_unfused(
            f"another package has replaced Megatron's {calls.describe_replaced()}. "
            "What that computes is unknown, so it runs as it is"
        )
    return y


def _unfused(stock: Function, argument: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Leave a call to Megatron's unfused code, because of an argument that we do not know."""
    outermost = _thread.fusing is not False
    args, kwargs = _without_flag(args, kwargs)
    with fusing(False):
        y = stock(*args, **kwargs)
    if outermost:
        releases.warn_unknown(stock.__name__, argument)
    return y


def _without_flag(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same call, with a config that leads Megatron's dispatcher to its unfused code."""

    def cleared(value: Any) -> Any:
        if getattr(value, "apply_rope_fusion", False):
            value = copy.copy(value)
            value.apply_rope_fusion = False
        return value

    return tuple(map(cleared, args)), {name: cleared(value) for name, value in kwargs.items()}


def _token_rows(name: str, half: Tensor, t: Tensor) -> Tensor:
    """The rows of t's tokens, from a table with an entry a pair."""
    check_float(name, half, t)
    if half.dim() != 2 or t.dim() < 2 or half.shape[0] < t.shape[0]:
        raise ParametersInvalid(
            f"{name} has shape {list(half.shape)}; for t of {list(t.shape)} it must be "
            "[at least t's tokens, half the rotary width]"
        )
    return half[(slice(t.shape[0]), *(None,) * (t.dim() - 2))]
