"""Other people's CUDA kernels for the rotation, where they are installed."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.backends import load

Peer = Callable[[Tensor], Tensor]

logger = logging.getLogger("mindspeed_rope")


def peers(x: Tensor, angles: Tensor, interleaved: bool) -> dict[str, Peer]:
    """Differentiable functions of an [S,B,N,D] input like `x`, for [S,1,1,R] angles.

    The two angles of each pair are equal. A peer that takes cos and sin gets them ready-made.
    """
    if x.device.type != "cuda" or angles.shape[1:3] != (1, 1):
        return {}
    found = {}
    for name, prepare in _PEERS.items():
        try:
            peer = prepare(x, angles, interleaved)
        except (ImportError, OSError, RuntimeError) as error:
            logger.info("mindspeed_rope: %s is left out of the benchmark: %s", name, error)
        else:
            if peer is not None:
                found[name] = peer
    return found


def _liger(x: Tensor, angles: Tensor, interleaved: bool) -> Peer | None:
    from liger_kernel.ops.rope import LigerRopeFunction

    length, batch, heads, size = x.shape
    if interleaved or angles.shape[3] != size:
        return None
    rows = angles.expand(-1, batch, -1, -1).reshape(1, length * batch, size)
    cos, sin = rows.cos().to(x.dtype), rows.sin().to(x.dtype)
    key = x.new_zeros(1, 1, length * batch, size)  # It always rotates a key too.

    def run(x: Tensor) -> Tensor:
        query = x.reshape(1, -1, heads, size).transpose(1, 2)
        return LigerRopeFunction.apply(query, key, cos, sin)[0].transpose(1, 2).view(x.shape)

    return _checked_on_copies(run)


def _checked_on_copies(overwrite: Peer) -> Peer:
    """For a peer that overwrites its input and its gradient, which all contenders share.

    Its first call, which is checked against ours, works on copies. The timed calls pay for none,
    and only turn the shared values, whose sizes stay the same.
    """
    checked = False

    def run(x: Tensor) -> Tensor:
        nonlocal checked
        if checked:
            return overwrite(x)
        checked = True
        y = overwrite(x.clone())
        if y.requires_grad:
            y.register_hook(torch.clone)
        return y

    return run


def _flash_attn(x: Tensor, angles: Tensor, interleaved: bool) -> Peer | None:
    from flash_attn.layers.rotary import apply_rotary_emb

    if x.shape[3] > 256:
        return None
    half = angles[:, 0, 0, ::2] if interleaved else angles[:, 0, 0].chunk(2, -1)[0]
    cos, sin = half.cos().to(x.dtype), half.sin().to(x.dtype)
    return lambda x: apply_rotary_emb(x.transpose(0, 1), cos, sin, interleaved).transpose(0, 1)


def _apex(x: Tensor, angles: Tensor, interleaved: bool) -> Peer | None:
    apex = load("apex")
    if interleaved or isinstance(apex, str):
        return None
    extension, freqs = apex.extension, angles.float().contiguous()

    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: Tensor) -> Tensor:
            return extension.forward(x, freqs, False)

        @staticmethod
        def backward(ctx: object, *grads: Tensor) -> Tensor:
            return extension.backward(grads[0], freqs, False)

    return Rotate.apply


def _transformer_engine(x: Tensor, angles: Tensor, interleaved: bool) -> Peer | None:
    from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

    return lambda x: apply_rotary_pos_emb(x, angles, interleaved=interleaved, fused=True)


_PEERS = {
    "liger": _liger,
    "flash-attn": _flash_attn,
    "apex": _apex,
    "transformer-engine": _transformer_engine,
}
