"""MLA's assembly of query, key and value in one call each way, with the config's flag off.

Every release does its up-projections, splits, rotations and concatenations in one nested function.
To recompute them, it hands that function to `self.qkv_up_checkpoint`. We run Megatron's method on a
view of the layer that always asks for this, and so receive the function with its inputs. All else
in the method runs as it is, and neither the layer nor its config is changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ..ops import rope
from ..patching import PatchManager, home_of, name_of
from . import calls, dispatcher, mla_kernels, releases, replacements, steps
from .config import ASKED, fusion_wanted
from .layer_calls import MlaAssembly, closed_over
from .offsets import DIFFER, are_equal
from .options import state

Function = Callable[..., Any]

_PROJECT = "get_query_key_value_tensors"
_ASSEMBLE = "qkv_up_proj_and_rope_apply"

# mcore-bridge 1.8.0, by `replacements.digest`: its copy of the method, and its dispatcher, which
# takes MLA's order from the config.
_BRIDGE = "mcore_bridge.model.modules.multi_latent_attention"
_BRIDGE_METHODS = {"ce6c10cbaa353f93"}
_BRIDGE_DISPATCHERS = {"2ecb193fa5e4b7a0"}


class _View:
    """An object, with a few attributes read differently."""

    def __init__(self, target: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


def register(patches: PatchManager) -> None:
    reason = "assemble query, key and value in one call"
    patches.register(f"{releases.MLA}:MLASelfAttention.{_PROJECT}", _wrap_projection, reason)
    patches.register(f"{_BRIDGE}:MLASelfAttention.{_PROJECT}", _wrap_projection, reason, lazy=True)
    target = f"{releases.ABSORBED_MLA}:AbsorbedMLASelfAttention.{_PROJECT}"
    patches.register(target, _wrap_absorbed, "keep Megatron's own kernels on CUDA", lazy=True)


def _wrap_projection(stock: Function) -> Function:
    unknown, bridged = _obstacle(stock), home_of(stock) == _BRIDGE

    @functools.wraps(stock)
    def get_query_key_value_tensors(layer: Any, *args: Any, **kwargs: Any) -> Any:
        config = layer.config
        if (
            not (calls.megatron.patched and state.options.scope == "layer")
            or not fusion_wanted(config)
            or (config.apply_rope_fusion and not bridged)  # The flag leads to the hooks in `mla`.
            or getattr(layer, "cache_mla_latents", False)
            or torch.compiler.is_compiling()  # The compiler fuses the concatenations itself.
        ):
            return stock(layer, *args, **kwargs)
        if unknown:
            steps.step_aside(layer, unknown)
            return stock(layer, *args, **kwargs)
        view = _View(layer, recompute_up_proj=True, qkv_up_checkpoint=_Receiver(layer, bridged))
        try:
            return stock(view, *args, **kwargs)
        finally:
            if not layer.recompute_up_proj:
                layer.qkv_up_checkpoint = None

    return get_query_key_value_tensors


def _obstacle(method: Any) -> str | None:
    if home_of(method) == _BRIDGE and replacements.digest(method) in _BRIDGE_METHODS:
        return None
    if home_of(method) == releases.MLA:
        for code in method.__code__.co_consts:
            if isinstance(code, CodeType) and code.co_name == _ASSEMBLE:
                if new := set(code.co_freevars) - releases.MLA_VARIABLES:
                    return f"this Megatron's {_ASSEMBLE} uses {min(new)}, which is new to us"
                return steps.obstacle(code, steps.MLA_ASSEMBLY)
    return f"it runs {name_of(method)}"


class _Receiver:
    """Takes the place of the layer's checkpoint object, and uses that if the layer recomputes."""

    def __init__(self, layer: Any, bridged: bool) -> None:
        self._layer, self._bridged = layer, bridged

    def checkpoint(self, theirs: Function, *inputs: Any) -> Any:
        layer = self._layer
        assemble = _fused_assembly(layer, theirs, self._bridged, *inputs[2:])
        if isinstance(assemble, str):
            steps.step_aside(layer, assemble)
            assemble = theirs
        if layer.recompute_up_proj:
            return layer.qkv_up_checkpoint.checkpoint(assemble, *inputs)
        return assemble(*inputs)


def _fused_assembly(
    layer: Any, theirs: Function, bridged: bool, shared: Tensor, angles: Tensor
) -> Function | str:
    """A function that does what `theirs` does, or why there is none."""
    config, body = layer.config, MlaAssembly(theirs, layer)
    arguments = body.rope_arguments()
    rotate = theirs.__globals__["apply_rotary_pos_emb"]
    if bridged and replacements.digest(rotate) in _BRIDGE_DISPATCHERS:
        rotate = closed_over(rotate)["origin_apply_rotary_pos_emb"].cell_contents
        arguments["mla_rotary_interleaved"] = None
    if not dispatcher.is_ours(rotate):
        return f"{name_of(rotate)} has replaced apply_rotary_pos_emb"
    offsets = arguments["cu_seqlens"]
    if not are_equal(offsets, body.variable("cu_seqlens_kv")):
        return DIFFER
    if shared.dim() != (3 if offsets is None else 2):
        return "its packed input is not [tokens, channels]"
    if angles.shape[-1] != shared.shape[-1]:
        return "it rotates only a part of its qk_pos_emb_head_dim channels"
    if angles.requires_grad and layer.recompute_up_proj:
        return "it recomputes its up-projections, and its angles are learned"

    tokens, context = shared.shape[0], body.variable("inference_context")
    used = angles
    if context is not None:
        used = angles[context.sequence_len_offset : context.sequence_len_offset + tokens]
    elif not bridged and angles.shape[0] > tokens and body.cuts_table():
        used = angles[:tokens]
    found = calls.resolve(shared.unsqueeze(-2), used, **arguments)
    if found is None:
        return f"another package has replaced Megatron's {calls.describe_replaced()}"
    table, rotation, positions = found
    # Only the layer's own embedding has the cos and sin that Megatron's kernels read.
    own_kernels = not bridged and context is None and mla_kernels.preferred_on(shared.device)
    own_kernels = own_kernels and mla_kernels.can_rotate(layer, arguments, rotation, positions)

    def assemble(q_latent: Tensor, kv_latent: Tensor, shared: Tensor, _: Tensor) -> Any:
        q, kv = body.up_project(q_latent, kv_latent)
        heads, key_dim = layer.num_attention_heads_per_partition, config.qk_head_dim
        q, kv = q.view(*q.shape[:-1], heads, -1), kv.view(*kv.shape[:-1], heads, -1)
        shared = shared.unsqueeze(-2)
        if not q.dtype == kv.dtype == shared.dtype:  # The concatenation promotes.
            rotated = rope.rotate(shared, (table,), rotation, positions)
            key = torch.cat((kv[..., :key_dim], rotated.expand(*kv.shape[:-1], -1)), -1)
            query = rope.mla_query(q, (table,), rotation, positions)
            return query, key, kv[..., key_dim:].contiguous()
        if own_kernels and mla_kernels.can_tile(q, kv, key_dim):
            return mla_kernels.assemble(layer, q, kv, shared, angles.shape[0], positions)
        key, value, query = rope.mla_key_value(
            kv, shared, key_dim, (table,), rotation, positions, q
        )
        return query, key, value

    return assemble


def _wrap_absorbed(stock: Function) -> Function:
    """We have no kernel for this variant, so give it back the flag that its config was given."""
    signature = releases.Signature(stock, releases.ABSORBED_CALL)

    @functools.wraps(stock)
    def get_query_key_value_tensors(layer: Any, *args: Any, **kwargs: Any) -> Any:
        config = layer.config
        if (
            home_of(stock) == releases.ABSORBED_MLA
            and getattr(config, ASKED, False)
            and config.rope_type == "yarn"
            and config.experimental_attention_variant is None  # Stock refuses the flag for DSA.
            and not torch.compiler.is_compiling()
        ):
            call = signature.read((layer, *args), kwargs)
            if (
                not isinstance(call, str)
                and call["inference_context"] is call["inference_params"] is None
                and mla_kernels.preferred_on(call["hidden_states"].device)
                and mla_kernels.blocks_fit(
                    layer.num_attention_heads_per_partition, config.qk_pos_emb_head_dim
                )
            ):
                layer = _View(layer, config=_View(config, apply_rope_fusion=True))
        return stock(layer, *args, **kwargs)

    return get_query_key_value_tensors
