"""`fused_single_qkv_rope` on our kernels, with the scale and pairing that stock's call drops."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..backends.call import Rotation
from ..errors import ParametersInvalid
from ..ops import regions
from ..ops.checks import check_float, check_table
from ..patching import PatchManager
from . import yarn

_ATTENTION = "megatron.core.transformer.attention"
_YARN = "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding"


class _Split(list):
    """Megatron's list of query, key and value widths, carrying the layer's options to the hook."""

    rotation: Rotation


def register(patches: PatchManager) -> None:
    # Releases before 0.15 have no such switch, and then nothing calls the hook.
    for name, wrap, reason in (
        ("HAVE_FUSED_QKV_ROPE", lambda _: True, "allow fused_single_qkv_rope"),
        (
            "SelfAttention.get_query_key_value_tensors",
            _wrap_projection,
            "give it the layer's options",
        ),
    ):
        patches.register(f"{_ATTENTION}:{name}", wrap, reason, optional=True)
    target = f"{_ATTENTION}:apply_fused_qkv_rotary_pos_emb"
    patches.register(
        target, lambda _: split_and_rotate, "split and rotate", create=True, aliases=False
    )


def check_config(config: Any) -> None:
    if (config.num_query_groups or 0) < config.tensor_model_parallel_size:
        raise ParametersInvalid(
            f"fused_single_qkv_rope needs at least one query group for each tensor-parallel rank; "
            f"num_query_groups is {config.num_query_groups} for {config.tensor_model_parallel_size}"
        )


def _wrap_projection(stock: Callable[..., Any]) -> Callable[..., Any]:
    own_scale = getattr(
        importlib.import_module(_YARN), "_yarn_get_concentration_factor_from_config", None
    )

    @functools.wraps(stock)
    def get_query_key_value_tensors(layer: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(layer, *args, **kwargs)
        if own_scale is None or not isinstance(result[-1], list):
            return result
        split, scale = _Split(result[-1]), yarn.table_scale(own_scale(layer.config))
        split.rotation = Rotation(layer.config.rotary_interleaved, cos_scale=scale, sin_scale=scale)
        return result[0], split

    return get_query_key_value_tensors


def split_and_rotate(
    qkv: Tensor, q_freqs: Tensor, k_freqs: Tensor, qkv_split_arg_list: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value from [S, B, groups, widths], with the first two rotated.

    A plain list of widths means what it does in Transformer Engine: halves, and no scale.
    """
    check_float("qkv", qkv)
    queries, key, value = qkv_split_arg_list
    if qkv.dim() != 4 or qkv.shape[3] != queries + key + value or not 0 < key == value <= queries:
        raise ParametersInvalid(
            f"qkv has shape {list(qkv.shape)} for the widths {list(qkv_split_arg_list)}; it must "
            "be [tokens, batch, groups, their sum], with key and value of one width"
        )
    if queries % key:
        raise ParametersInvalid(f"the query width is {queries}; it must be a multiple of {key}")
    one_head = qkv.detach()[:, :, :1, :key]
    for name, freqs in (("q_freqs", q_freqs), ("k_freqs", k_freqs)):
        check_float(name, freqs, qkv)
        if freqs.dim() != 4:
            raise ParametersInvalid(f"{name} has shape {list(freqs.shape)}; it must have 4 axes")
        check_table(name, freqs, one_head)
    rotation = getattr(qkv_split_arg_list, "rotation", Rotation())
    return regions.split_qkv(
        qkv, key, (q_freqs,), rotation, None if k_freqs is q_freqs else (k_freqs,)
    )
