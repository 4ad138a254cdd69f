"""Calls with the heads of real models, for the interpreter, the compiler and a GPU alike."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import mindspeed_rope
from mindspeed_rope.ops import rope
from mindspeed_rope.ops.rope import HeadNorm, Norm, Packed, Rotation
from tests.reference import assert_rounded
from tests.targets import counting

HALF, MLA = Rotation(), Rotation(mla_order=True)
RMS = Norm("rms", 1e-6)


class ModelCall(NamedTuple):
    function: Callable
    """Of the angles, and then of the tensors that get gradients."""
    width: int
    shapes: tuple
    """(heads, channels) of an input, or (size,) of a norm's parameter."""
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, tokens, device="cpu"):
        made = [torch.randn((tokens, 1, *s) if len(s) == 2 else s) for s in self.shapes]
        angles = torch.randn(tokens, 1, 1, self.width, device=device) * 100
        return angles, *(t.to(device, self.dtype).requires_grad_() for t in made)

    def passes(self, angles, *inputs, grads=None):
        """The outputs, and then the gradients. By default the outputs are their own."""
        outputs = self.function(angles, *inputs)
        return outputs, torch.autograd.grad(outputs, inputs, grads or outputs)

    def check(self, tokens, device):
        """Compare one Triton call each way with the torch back end in float64."""
        angles, *inputs = self.inputs(tokens, device)
        with counting() as calls:
            outputs = self.function(angles, *inputs)
            grads = [torch.randn_like(y) for y in outputs]
            found = torch.autograd.grad(outputs, inputs, grads)
        assert calls == {"triton": 2}
        exact = [t.detach().double().requires_grad_() for t in inputs]
        with mindspeed_rope.configure(backend="torch"):
            expected, wanted = self.passes(angles, *exact, grads=[g.double() for g in grads])
        noise = 16 if len(self.shapes[-1]) == 1 else 1  # Weights of up to 4 multiply it.
        for ours, theirs in zip((*outputs, *found), (*expected, *wanted), strict=True):
            assert_rounded(ours, theirs, terms=noise * max(outputs[0].numel() / ours.numel(), 1))


def packed(x, cp_size=1, cp_rank=0):
    """Three sequences, of which one is empty, and a token of padding if one is left over."""
    pairs = len(x) // 2
    offsets = torch.tensor([0, pairs // 3, pairs // 3, pairs], dtype=torch.int32) * 2 * cp_size
    return Packed(offsets.to(x.device), cp_size, cp_rank)


def _lone(rotation=HALF, where=lambda x: None):
    return lambda angles, x: (rope.rotate(x, (angles,), rotation, where(x)),)


def _qkv(size, norm=RMS, gated=False, where=lambda x: None, rotation=HALF):
    def function(angles, mixed, *affine):
        half = len(affine) // 2
        norms = [HeadNorm(norm, *part) for part in (affine[:half], affine[half:]) if part]
        return rope.split_qkv(mixed, size, (angles,), rotation, where(mixed), *norms, gated=gated)

    return function


def _wan(angles, q, k, *weights):
    norms = [HeadNorm(RMS._replace(across_heads=True), weight) for weight in weights]
    tables, rotation = (angles.cos(), angles.sin()), Rotation(True, per_pair=True)
    return rope.rotate_qk(q, k, tables, rotation, None, *norms, head_axis=-2)


def _mla(angles, kv, shared, q):
    return rope.mla_key_value(kv, shared, 128, (angles,), MLA, q=q)


def _reversed(x):
    return torch.arange(len(x), device=x.device).flip(0)


MODELS = {
    "Llama": ModelCall(_lone(), 128, [(32, 128)]),
    "interleaved fp16": ModelCall(_lone(Rotation(True)), 96, [(12, 96)], torch.half),
    "partial fp32": ModelCall(_lone(), 32, [(7, 128)], torch.float32),
    "position ids": ModelCall(_lone(where=_reversed), 64, [(8, 64)]),
    "GPT-OSS, packed": ModelCall(_qkv(64, where=packed), 64, [(8, 10 * 64)]),
    "Qwen3": ModelCall(_qkv(128), 128, [(8, 6 * 128), (128,), (128,)]),
    "Qwen3, packed": ModelCall(_qkv(128, where=packed), 128, [(8, 4 * 128), (128,), (128,)]),
    "Qwen3-Next": ModelCall(
        _qkv(256, RMS._replace(zero_centered=True), gated=True), 64, [(2, 18 * 256), (256,), (256,)]
    ),
    "LayerNorm": ModelCall(_qkv(64, Norm("layer", 1e-5)), 32, [(2, 11 * 64), *[(64,)] * 4]),
    "Wan": ModelCall(_wan, 64, [(40, 128), (40, 128), (5120,), (5120,)]),
    "DeepSeek-V3": ModelCall(_mla, 64, [(128, 256), (1, 64), (128, 192)]),
}
