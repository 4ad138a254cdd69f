"""Self-attention's split, QK norms and RoPE in one call each way.

Megatron splits and normalizes in `get_query_key_value_tensors`, and rotates later in the body that
calls it. We wrap both. The body gets no angles, so that it skips its rotation. It hands
`key_value_states`, which self-attention has no use for, on to the projection, so that argument
carries the angles there. No state is kept, and recomputation simply repeats the decision.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import rope
from ..ops.rope import HeadNorm, Rotation
from ..patching import PatchManager, home_of, name_of
from ..runtime import settings, torch_private
from . import calls, dispatcher, qk_norms, qkv, releases, steps, yarn
from .config import fusion_wanted
from .layer_calls import AttentionBody
from .offsets import DIFFER, are_equal
from .options import state
from .qk_norms import NO_NORM
from .releases import ATTENTION, Signature

Function = Callable[..., Any]

_PROJECT = "get_query_key_value_tensors"
# Methods that would see rotated queries and keys, or no angles, if a subclass had its own.
_OBSERVERS = ("_adjust_key_value_for_inference", "_get_core_attention_extra_kwargs")
_METHODS = frozenset((_PROJECT, *_OBSERVERS))


class _Request(NamedTuple):
    """What the body would have done to the projection's results."""

    angles: Tensor | None
    arguments: dict[str, Any]
    """The rest of its call to the dispatcher."""
    q_norm: HeadNorm
    k_norm: HeadNorm


def register(patches: PatchManager) -> None:
    for name in releases.ATTENTION_BODIES:
        wrap = functools.partial(_wrap_body, name=name)
        reason = "hand the layer's angles to its projection"
        patches.register(f"{ATTENTION}:Attention.{name}", wrap, reason, optional=True)
    target = f"{ATTENTION}:SelfAttention.{_PROJECT}"
    patches.register(target, _wrap_projection, "split, normalize and rotate in one call")
    patches.listen(lambda _: _unknown_step.cache_clear())


def _wrap_body(stock: Function, name: str) -> Function:
    if name != releases.attention_body_name():
        return stock
    module = importlib.import_module(ATTENTION)
    signature, body = Signature(stock, releases.ATTENTION_CALL), AttentionBody(stock)
    if home_of(stock) == ATTENTION:
        unknown = steps.obstacle(stock.__code__, steps.ATTENTION_BODY)
    else:
        unknown = f"{name_of(stock)} has replaced Attention.{name}"

    @functools.wraps(stock)
    def attend(*args: Any, **kwargs: Any) -> Any:
        layer = args[0]
        config = layer.config
        if not calls.megatron.patched:
            return stock(*args, **kwargs)
        if getattr(config, "fused_single_qkv_rope", False):
            scale = yarn.config_scale(config, body.mscale(layer))
            with qkv.rotating(config.rotary_interleaved, scale):
                return stock(*args, **kwargs)
        wanted = state.options.scope == "layer" and fusion_wanted(config)
        if wanted and isinstance(layer, module.SelfAttention):
            call = signature.read(args, kwargs)
            request = unknown or _make_request(layer, call, body)
            if isinstance(request, str):
                steps.step_aside(layer, request)
            elif request is not None:
                args, kwargs = signature.replace(args, kwargs, "rotary_pos_emb", _nothing)
                args, kwargs = signature.replace(
                    args, kwargs, "key_value_states", lambda _: request
                )
        return stock(*args, **kwargs)

    return attend


def _nothing(_: object) -> None:
    return None


def _make_request(
    layer: Any, call: dict[str, Any] | str, body: AttentionBody
) -> _Request | str | None:
    """The request, or why the layer cannot be fused, or None where that needs no remark."""
    if isinstance(call, str):
        return f"its argument {call} is new to us"
    # A KV cache takes keys before their rotation.
    if call["inference_context"] is not None or call["inference_params"] is not None:
        return None
    config, angles, packed = layer.config, call["rotary_pos_emb"], call["packed_seq_params"]
    if why := _obstacle(layer, body):
        return why

    skips = getattr(config, "no_rope_freq", None)
    if skips and skips[layer.layer_number - 1]:
        angles = None
    if isinstance(angles, tuple):
        if angles[0] is not angles[1]:
            return "queries and keys have different angles"
        angles = angles[0]
    if angles is not None and getattr(config, "attention_cp_layout", None) == "contiguous":
        return "Megatron checks the contiguous context-parallel layout against its angles"

    size = layer.hidden_size_per_attention_head
    q_norm, k_norm = qk_norms.read(layer.q_layernorm, size), qk_norms.read(layer.k_layernorm, size)
    if isinstance(q_norm, str):
        return f"its q_layernorm {q_norm}"
    if isinstance(k_norm, str):
        return f"its k_layernorm {k_norm}"
    if q_norm is NO_NORM and k_norm is NO_NORM:
        if angles is None:
            return None  # Stock's split alone makes views, which cost nothing.
    elif settings.current().rounding == "eager":
        return None  # Only the modules give their own bits.
    elif why := qk_norms.reason_to_keep(config, call["hidden_states"].device):
        return why

    offsets = None
    if packed is not None and angles is not None:
        if packed.qkv_format != "thd":
            return f"its packed_seq_params have the format {packed.qkv_format!r}"
        offsets, k_offsets = packed.cu_seqlens_q_padded, packed.cu_seqlens_kv_padded
        offsets = packed.cu_seqlens_q if offsets is None else offsets
        k_offsets = packed.cu_seqlens_kv if k_offsets is None else k_offsets
        if offsets is None or not are_equal(offsets, k_offsets):
            return DIFFER
    return _Request(angles, body.rope_arguments(layer, packed, offsets), q_norm, k_norm)


def _obstacle(layer: Any, body: AttentionBody) -> str | None:
    if layer.config.test_mode or layer.config.flash_decode:
        return "its config has test_mode or flash_decode"
    if not _METHODS.isdisjoint(vars(layer)):
        return f"it has a {min(_METHODS & vars(layer).keys())} of its own"
    return _class_obstacle(type(layer), body.module)


@torch_private.constant_when_compiled
def _class_obstacle(cls: Any, module: Any) -> str | None:
    adjust, extra = getattr(cls, _OBSERVERS[0]), getattr(cls, _OBSERVERS[1], None)
    return _unknown_step(getattr(cls, _PROJECT), module.apply_rotary_pos_emb, adjust, extra)


@functools.lru_cache(maxsize=64)
def _unknown_step(project: Any, rotate: Any, *observers: Any) -> str | None:
    """Which of the functions that a layer would call is not the one that we reproduce."""
    if not dispatcher.is_ours(rotate):
        return f"{name_of(rotate)} has replaced apply_rotary_pos_emb"
    stock = project.__wrapped__ if home_of(project) == __name__ else project
    for function in (stock, *observers):
        if function is not None and home_of(function) != ATTENTION:
            return f"it runs {name_of(function)}"
    if stock is project:
        return f"its {_PROJECT} was copied before the patches were applied"
    return steps.obstacle(stock.__code__, steps.QKV_SPLIT)


def _wrap_projection(stock: Function) -> Function:
    module = importlib.import_module(ATTENTION)

    @functools.wraps(stock)
    def get_query_key_value_tensors(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or type(args[1]) is not _Request:
            return stock(layer, *args, **kwargs)
        return _project(layer, args[0], args[1], kwargs.get("output_gate", False), module)

    return get_query_key_value_tensors


def _project(
    layer: Any, hidden_states: Tensor, request: _Request, gated: bool, module: Any
) -> tuple[Tensor, ...]:
    """Query, key, value and perhaps gate, each [tokens, batch, heads, head size]."""
    angles, arguments, q_norm, k_norm = request
    q_module, k_module = layer.q_layernorm, layer.k_layernorm
    mixed, _ = layer.linear_qkv(hidden_states)
    # Ranks that share one group, where there are fewer groups than ranks.
    sharers = getattr(layer, "world_size", 1) // layer.config.num_query_groups
    if sharers > 1:
        mixed = _gather_group(layer, mixed, sharers, module)
    mixed = mixed.view(*mixed.shape[:-1], layer.num_query_groups_per_partition, -1)
    qk_norms.await_parameters(q_module)
    qk_norms.await_parameters(k_module)

    found: Any = (
        (None, Rotation(), None) if angles is None else calls.resolve(mixed, angles, **arguments)
    )
    same_dtype = qk_norms.keeps_dtype(q_module, q_norm, mixed)
    if not (same_dtype and qk_norms.keeps_dtype(k_module, k_norm, mixed)):
        steps.step_aside(layer, f"its QK norms do not return {mixed.dtype}")
        found = None
    if found is None:
        query, key, *others = _split(layer, mixed, gated, sharers)
        query = query if q_module is None else q_module(query)
        key = key if k_module is None else k_module(key)
        return _rotate_alone(query, request, module), _rotate_alone(key, request, module), *others

    table, rotation, positions = found
    tables = () if table is None else (table,)
    if sharers > 1:
        query, key, *others = _split(layer, mixed, gated, sharers)
        return *rope.rotate_qk(query, key, tables, rotation, positions, q_norm, k_norm, -2), *others
    size = layer.hidden_size_per_attention_head
    return rope.split_qkv(mixed, size, tables, rotation, positions, q_norm, k_norm, gated)


def _gather_group(layer: Any, mixed: Tensor, sharers: int, module: Any) -> Tensor:
    """The columns of this rank's group, of which its own projection gives only a part."""
    group = layer.pg_collection.tp
    whole = module.all_gather_last_dim_from_tensor_parallel_region(mixed, group=group)
    width = whole.shape[-1] // layer.config.num_query_groups
    return whole.narrow(-1, group.rank() // sharers * width, width)


def _split(layer: Any, mixed: Tensor, gated: bool, sharers: int) -> list[Tensor]:
    """This rank's query, key, value and perhaps gate, as views wherever that is possible."""
    size = layer.hidden_size_per_attention_head
    width = (mixed.shape[-1] - 2 * size) // (1 + gated)
    *wide, key, value = torch.split(mixed, [width] * (1 + gated) + [size, size], -1)
    wide = [part.reshape(*part.shape[:2], -1, size) for part in wide]
    if sharers > 1:
        heads = wide[0].shape[2] // sharers
        first = layer.pg_collection.tp.rank() % sharers * heads
        wide = [part.narrow(2, first, heads) for part in wide]
    return [wide[0], key, value, *wide[1:]]


def _rotate_alone(x: Tensor, request: _Request, module: Any) -> Tensor:
    """The body's own call to the dispatcher."""
    if request.angles is None:
        return x
    if request.arguments["cu_seqlens"] is None:
        return module.apply_rotary_pos_emb(x, request.angles, **request.arguments)
    rotated = module.apply_rotary_pos_emb(x.squeeze(1), request.angles, **request.arguments)
    return rotated.unsqueeze(1)
