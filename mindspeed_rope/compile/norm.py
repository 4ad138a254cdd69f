"""Replace a matched AdaLayerNorm: bring its operands to [B,S,H], and call the operator."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..ops.norm import scale_shift_norm
from ..ops.norm.operations import NORM
from ..runtime.settings import current
from . import nodes
from .nodes import known_same, value
from .site import Site, Unfit


def fuse_norm(site: Site) -> None:
    """The leaves are named as in patterns.py."""
    leaves = site.leaves
    inputs = [site.uncast(leaves[k]) for k in ("x", "weight", "bias", "scale", "shift", "gain")]
    x, shift, gain = (value(leaves[label]) for label in ("x", "shift", "gain"))
    axes = value(leaves["axes"])
    if not isinstance(axes, (int, torch.SymInt)) and len(axes) != 1:
        raise Unfit("it normalizes over more than one axis")
    if not (nodes.broadcasts(gain.shape, x.shape) and nodes.broadcasts(shift.shape, x.shape)):
        raise Unfit("its scale and shift do not broadcast to the input")
    if current().rounding == "eager":
        raise Unfit('no kernel has rounding="eager"')

    # Axes before `split` become the batch. Scale and shift are best constant along the others.
    varying = [
        axis
        for axis in range(-x.dim(), -1)
        if any(m.dim() >= -axis and not known_same(m.shape[axis], 1) for m in (gain, shift))
    ]
    split = x.dim() + varying[-1] + 1 if varying else 0
    if split == x.dim() - 1:
        split = max(split - 1, 0)
    dtype, eps = site.follow()[0], float(value(leaves["eps"]))

    def fused(
        x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor, gain: Tensor
    ) -> Tensor:
        shape, batch = x.shape, math.prod(x.shape[:split])

        def three_axes(tensor: Tensor) -> Tensor:
            tensor = tensor[(None,) * (len(shape) - tensor.dim())]
            shared = all(known_same(size, 1) for size in tensor.shape[split:-1])
            tokens = (tensor.shape if shared else shape)[split:-1]
            spread = tensor.expand(*shape[:split], *tokens, -1)
            return spread.reshape(batch, math.prod(tokens), shape[-1])

        x = three_axes(x).to(torch.promote_types(x.dtype, dtype))
        scale, shift = three_axes(scale.reshape(gain.shape)), three_axes(shift)
        tensors = x, None, None, weight, bias, scale, shift
        site.require_kernel(NORM, ("layer", eps, False, False), tensors)
        return scale_shift_norm(x, weight, bias, scale, shift, eps).to(dtype).view(shape)

    site.replace(fused, inputs)
