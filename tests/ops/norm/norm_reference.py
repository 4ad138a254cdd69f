"""The norm family in float64, written from its definition, and the inputs to try it on."""

import torch

from mindspeed_rope import gated_residual, gated_residual_norm, layernorm_scale_shift
from tests.reference import assert_rounded

NAMES = ("x", "weight", "bias", "scale", "shift", "branch", "gate")
ALL = (True,) * len(NAMES)


def _per_token(tensor):
    return tensor[:, None] if tensor.dim() == 2 else tensor


def adaln(x, weight, bias, scale, shift, eps, kind="layer"):
    deviation = x - x.sum(-1, keepdim=True) / x.shape[-1] if kind == "layer" else x
    y = deviation / ((deviation**2).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if scale is None else y * (1 + _per_token(scale))
    return y if shift is None else y + _per_token(shift)


def definition(kind="layer", rounded=None):
    """Takes what `fused` does. The norm reads `rounded` in place of the exact residual."""

    def function(x, weight, bias, scale, shift, *rest):
        *residual, eps = rest
        if not residual:
            return adaln(x, weight, bias, scale, shift, eps, kind)
        branch, gate = residual
        x = x + (branch if gate is None else _per_token(gate) * branch)
        if kind == "none":
            return (x,)
        seen = x if rounded is None else x + (rounded.detach().cpu() - x.detach())
        return x, adaln(seen, weight, bias, scale, shift, eps, kind)

    return function


def inputs(shape, dtype=torch.float32, device="cpu", layouts=("BH", "BH"), affine="wb", other=None):
    """x, weight, bias, scale and shift; with a third layout, the gate's, also branch and gate.

    All but x and branch have the dtype `other`, if it is given. A layout of None leaves one out.
    """
    sizes = dict(zip("BSH1", (*shape, 1), strict=True))

    def random(axes, dtype=other or dtype, spread=0.5):
        return axes and (torch.randn([sizes[axis] for axis in axes]) * spread).to(device, dtype)

    weight, bias = (random("H") if letter in affine else None for letter in "wb")
    tensors = [random("BSH", dtype, 1.0), weight, bias, *map(random, layouts[:2])]
    return [*tensors, random("BSH", dtype, 1.0), random(layouts[2])] if layouts[2:] else tensors


def leaves(tensors, wanted=ALL):
    pairs = zip(tensors, wanted, strict=False)
    return [None if t is None else t.detach().requires_grad_(want) for t, want in pairs]


def module(x, weight, bias, eps=1e-5, kind=torch.nn.LayerNorm):
    """A norm that holds these very tensors."""
    norm = kind(x.shape[-1], eps)
    norm._parameters.update(weight=weight, bias=bias)
    return norm


def fused(x, weight, bias, scale, shift, *rest, kind="layer"):
    """The public function for these `inputs`, which eps may follow."""
    eps = rest[-1] if len(rest) % 2 else 1e-5
    if kind == "none":
        return (gated_residual(x, *rest[:2]),)
    norm = module(x, weight, bias, eps, torch.nn.RMSNorm if kind == "rms" else torch.nn.LayerNorm)
    if len(rest) < 2:
        return layernorm_scale_shift(norm, x, scale, shift)
    return gated_residual_norm(norm, x, *rest[:2], scale, shift)


def passes(function, tensors, grad, eps=1e-5, wanted=ALL):
    """The results as "residual" and "y", and the wanted gradients by name."""
    tensors = leaves(tensors, wanted)
    results = function(*tensors, eps)
    results = (
        dict(zip(("residual", "y"), results, strict=False)) if len(tensors) > 5 else {"y": results}
    )
    named = {
        n: t for n, t in zip(NAMES, tensors, strict=False) if t is not None and t.requires_grad
    }
    used = [result for result in results.values() if result.requires_grad]
    upstream = [grad.flip(-1), grad][2 - len(used) :]
    grads = torch.autograd.grad(used, list(named.values()), upstream) if named else ()
    return results | dict(zip(named, grads, strict=True))


def check(
    tensors, eps=1e-5, wanted=ALL, grad=None, function=None, roundings=1, noise=1, kind="layer"
):
    """Compare both passes with float64. `noise` multiplies the allowance for fp32 arithmetic."""
    x = tensors[0]
    grad = torch.randn(x.shape).to(x) if grad is None else grad
    found = passes(function or (lambda *args: fused(*args, kind=kind)), tensors, grad, eps, wanted)
    exact = [None if t is None else t.cpu().double() for t in tensors]
    formula = definition(kind, found.get("residual"))
    expected = passes(formula, exact, grad.cpu().double(), eps, wanted)
    like = dict(zip(NAMES, tensors, strict=False), y=x, residual=x)
    assert list(found) == list(expected)
    for name, value in found.items():
        assert value.dtype == like[name].dtype, name
        assert value.is_contiguous() or name in NAMES
        terms = x.numel() // max(value.numel(), 1)
        assert_rounded(value, expected[name], roundings, 4 * terms * noise**2)
    return found


def inside_nan(tensor, view):
    """`tensor`'s values as `view` of a larger tensor of NaNs, which any stray read would spread."""
    if tensor is None:
        return None
    *leading, hidden = tensor.shape
    match view:
        case "chunk":
            room = tensor.new_full((*leading, 6 * hidden), torch.nan).chunk(6, -1)[1]
        case "unaligned":
            room = tensor.new_full((*leading, hidden + 3), torch.nan)[..., 1:-2]
        case "spaced":
            room = tensor.new_full((*leading, 2 * hidden), torch.nan)[..., ::2]
        case "transposed":
            axes = range(tensor.dim() - 1, -1, -1)
            room = tensor.new_empty(tensor.shape[::-1]).permute(*axes)
    return room.copy_(tensor)


VIEWS = ("chunk", "unaligned", "spaced", "transposed")
