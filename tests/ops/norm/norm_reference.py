"""AdaLayerNorm in float64, written from its definition, and the inputs to try it on."""

import torch

from mindspeed_rope import layernorm_scale_shift
from tests.reference import assert_rounded

NAMES = ("x", "weight", "bias", "scale", "shift")


def adaln(x, weight, bias, scale, shift, eps):
    deviation = x - x.sum(-1, keepdim=True) / x.shape[-1]
    y = deviation / ((deviation**2).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    scale, shift = (t[:, None] if t.dim() == 2 else t for t in (scale, shift))
    return y * (1 + scale) + shift


def inputs(shape, dtype=torch.float32, device="cpu", layouts=("BH", "BH"), affine="wb", other=None):
    """x, weight, bias, scale and shift. All but x have the dtype `other`, if it is given."""
    sizes = dict(zip("BSH1", (*shape, 1), strict=True))

    def random(axes, dtype=other or dtype, spread=0.5):
        return (torch.randn([sizes[axis] for axis in axes]) * spread).to(device, dtype)

    weight, bias = (random("H") if letter in affine else None for letter in "wb")
    return [random("BSH", dtype, 1.0), weight, bias, *map(random, layouts)]


def leaves(tensors, wanted=(True,) * 5):
    pairs = zip(tensors, wanted, strict=True)
    return [None if t is None else t.detach().requires_grad_(want) for t, want in pairs]


def module(x, weight, bias, eps=1e-5, kind=torch.nn.LayerNorm):
    """A layer norm that holds these very tensors."""
    layernorm = kind(x.shape[-1], eps)
    layernorm._parameters.update(weight=weight, bias=bias)
    return layernorm


def fused(x, weight, bias, scale, shift, eps=1e-5):
    return layernorm_scale_shift(module(x, weight, bias, eps), x, scale, shift)


def passes(function, tensors, grad, eps=1e-5, wanted=(True,) * 5):
    """The output as "y", and the wanted gradients by name."""
    tensors = leaves(tensors, wanted)
    y = function(*tensors, eps)
    named = {n: t for n, t in zip(NAMES, tensors, strict=True) if t is not None and t.requires_grad}
    grads = torch.autograd.grad(y, list(named.values()), grad) if named else ()
    return {"y": y, **dict(zip(named, grads, strict=True))}


def check(tensors, eps=1e-5, wanted=(True,) * 5, grad=None, function=fused, roundings=1, noise=1):
    """Compare both passes with float64. `noise` multiplies the allowance for fp32 arithmetic."""
    x = tensors[0]
    grad = torch.randn(x.shape).to(x) if grad is None else grad
    found = passes(function, tensors, grad, eps, wanted)
    exact = [None if t is None else t.cpu().double() for t in tensors]
    expected = passes(adaln, exact, grad.cpu().double(), eps, wanted)
    like = dict(zip(NAMES, tensors, strict=True), y=x)
    assert found["y"].is_contiguous()
    for name, value in found.items():
        assert value.dtype == like[name].dtype, name
        terms = x.numel() // max(value.numel(), 1)
        assert_rounded(value, expected[name], roundings, 4 * terms * noise**2)
    return found
