"""`fused_single_qkv_rope` on our kernels, with the scale and pairing that stock's call drops."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..errors import ParametersInvalid
from ..ops import rope
from ..ops.checks import check_float
from ..ops.rope import Rotation
from ..patching import PatchManager, home_of
from .releases import ATTENTION


class _Thread(threading.local):
    rotation = Rotation()
    """The options of the layer that is running. Outside one, those of Transformer Engine's call."""


_thread = _Thread()


def register(patches: PatchManager) -> None:
    # Releases before 0.15 have no such switch, and then nothing calls the hook.
    target = f"{ATTENTION}:HAVE_FUSED_QKV_ROPE"
    patches.register(target, lambda _: True, "allow fused_single_qkv_rope", optional=True)
    target = f"{ATTENTION}:apply_fused_qkv_rotary_pos_emb"
    patches.register(target, _replace_te, "split and rotate", create=True, aliases=False)


def check_config(config: Any) -> None:
    if (config.num_query_groups or 0) < config.tensor_model_parallel_size:
        raise ParametersInvalid(
            f"fused_single_qkv_rope needs at least one query group for each tensor-parallel rank; "
            f"num_query_groups is {config.num_query_groups} for {config.tensor_model_parallel_size}"
        )


def _replace_te(found: Any) -> Any:
    """Another package's function stays, since we cannot tell what it means."""
    is_te = (home_of(found) or "").startswith("transformer_engine.")
    return split_and_rotate if found is None or is_te else found


@contextlib.contextmanager
def rotating(interleaved: bool, scale: float) -> Iterator[None]:
    """Give a layer's options to the calls that it makes in this block."""
    outer = _thread.rotation
    _thread.rotation = Rotation(interleaved, cos_scale=scale, sin_scale=scale)
    try:
        yield
    finally:
        _thread.rotation = outer


def split_and_rotate(
    qkv: Tensor, q_freqs: Tensor, k_freqs: Tensor, qkv_split_arg_list: list[int]
) -> tuple[Tensor, ...]:
    """Query, key and value from [S, B, groups, widths], with the first two rotated."""
    check_float("qkv", qkv)
    queries, key, value = qkv_split_arg_list
    if qkv.dim() != 4 or qkv.shape[3] != queries + key + value or not 0 < key == value <= queries:
        raise ParametersInvalid(
            f"qkv has shape {list(qkv.shape)} for the widths {list(qkv_split_arg_list)}; it must "
            "be [tokens, batch, groups, their sum], with key and value of one width"
        )
    if queries % key:
        raise ParametersInvalid(f"the query width is {queries}; it must be a multiple of {key}")
    for name, freqs in (("q_freqs", q_freqs), ("k_freqs", k_freqs)):
        check_float(name, freqs, qkv)
        if freqs.dim() != 4:
            raise ParametersInvalid(f"{name} has shape {list(freqs.shape)}; it must have 4 axes")
    rotation = _thread.rotation
    if k_freqs is q_freqs:
        return rope.split_qkv(qkv, key, (q_freqs,), rotation)
    q, k, v = rope.split_qkv(qkv, key, (), rotation)
    return rope.rotate(q, (q_freqs,), rotation), rope.rotate(k, (k_freqs,), rotation), v
