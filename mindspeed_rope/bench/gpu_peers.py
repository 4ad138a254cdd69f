"""Other people's CUDA kernels. One that is not installed is reported as left out."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.backends import load
from .case import Contender, Function

Peer = Callable[[Tensor], Tensor]


def rotations(x: Tensor, angles: Tensor, interleaved: bool) -> dict[str, Contender]:
    """Differentiable functions of an [S,B,N,D] input like `x`, for [S,1,1,R] angles.

    The two angles of each pair are equal. A peer that takes cos and sin gets them ready-made.
    """
    if not x.is_cuda or angles.shape[1:3] != (1, 1):
        return {}
    makers = {}
    if x.shape[3] <= 256:
        makers["flash-attn"] = functools.partial(_flash_attn, x, angles, interleaved)
    if not interleaved:
        makers["apex"] = functools.partial(_apex, angles)
        if angles.shape[3] == x.shape[3]:
            makers["Liger"] = functools.partial(_liger, x, angles)
    return {name: Contender(make) for name, make in makers.items()}


def liger_qk_norm_rope(cos: Tensor, sin: Tensor, eps: float) -> Function:
    """Liger's two norms and its RoPE, for [B,S,N,D] inputs and [1,S,1,D] tables of halves."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction

    def normalize(x: Tensor, weight: Tensor) -> Tensor:
        rows = x.view(*x.shape[:2], -1, weight.shape[0])
        return LigerRMSNormFunction.apply(rows, weight, eps).view(x.shape).transpose(1, 2)

    def run(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> tuple[Tensor, Tensor]:
        q, k = LigerRopeFunction.apply(normalize(q, q_weight), normalize(k, k_weight), *tables)
        return q.transpose(1, 2), k.transpose(1, 2)

    tables = cos.squeeze(2), sin.squeeze(2)
    return run


def _liger(x: Tensor, angles: Tensor) -> Peer:
    from liger_kernel.ops.rope import LigerRopeFunction

    length, batch, heads, size = x.shape
    rows = angles.expand(-1, batch, -1, -1).reshape(1, length * batch, size)
    cos, sin = rows.cos().to(x.dtype), rows.sin().to(x.dtype)
    key = x.new_zeros(1, 1, length * batch, size)  # It always rotates a key too.

    def run(x: Tensor) -> Tensor:
        query = x.reshape(1, -1, heads, size).transpose(1, 2)
        return LigerRopeFunction.apply(query, key, cos, sin)[0].transpose(1, 2).view(x.shape)

    return run


def _flash_attn(x: Tensor, angles: Tensor, interleaved: bool) -> Peer:
    from flash_attn.layers.rotary import apply_rotary_emb

    half = angles[:, 0, 0, ::2] if interleaved else angles[:, 0, 0].chunk(2, -1)[0]
    cos, sin = half.cos().to(x.dtype), half.sin().to(x.dtype)
    return lambda x: apply_rotary_emb(x.transpose(0, 1), cos, sin, interleaved).transpose(0, 1)


def _apex(angles: Tensor) -> Peer:
    apex = load("apex")
    if isinstance(apex, str):
        raise ImportError(apex)
    extension, freqs = apex.extension, angles.float().contiguous()

    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: Tensor) -> Tensor:
            return extension.forward(x, freqs, False)

        @staticmethod
        def backward(ctx: object, *grads: Tensor) -> Tensor:
            return extension.backward(grads[0], freqs, False)

    return Rotate.apply
