"""The ways to write a norm, and the residual sum that may come before one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..runtime.settings import current
from .nodes import is_float, is_plain, same, value
from .site import Mismatch, Site, Unfit
from .terms import Call, Leaf, call, mean, power


def _is_vector(argument: Any) -> bool:
    return is_float(argument) and value(argument).dim() == 1


def _is_eps(argument: Any) -> bool:
    return argument is None or isinstance(value(argument), (int, float, torch.SymFloat))


layer_norm = call("layer_norm", "input", "normalized_shape", weight=None, bias=None, eps=1e-5)
rms_norm = call("rms_norm", "input", "normalized_shape", weight=None, eps=None)
addcmul = call("addcmul", "input", "tensor1", "tensor2")

rows, axes, eps = Leaf("rows"), Leaf("axes", lambda t: not is_plain(t)), Leaf("eps", _is_eps)
weight, bias = (Leaf(label, lambda t: t is None or is_float(t)) for label in ("weight", "bias"))
unit = rows * power(mean(power(rows, 2, "square")) + eps, -0.5, "rsqrt")

LAYER_NORMS = (layer_norm(rows, axes, weight, bias, eps),)
# Gemma's `1 + weight` is a weight like any other.
RMS_NORMS = (rms_norm(rows, axes, weight, eps), unit * Leaf("weight", _is_vector), unit)
NORMS = LAYER_NORMS + RMS_NORMS

skip, gate, branch = map(Leaf, ("skip", "gate", "branch"))
GATED_SUMS = (skip + gate * branch, addcmul(skip, gate, branch), addcmul(skip, branch, gate))
SUMS = (*GATED_SUMS, skip + branch)


class FoundNorm(NamedTuple):
    kind: str
    eps: float
    x: Node
    weight: Node | None
    bias: Node | None


def with_norm(site: Site, node: Node, forms: tuple[Call, ...] = NORMS) -> Site:
    """The site, extended over the norm that gives this node."""
    for form in forms:
        for wider in site.extended(form, node):
            return wider
    raise Mismatch


def read_norm(site: Site) -> FoundNorm:
    """The operands of the norm that a site holds."""
    leaves, x = site.leaves, value(site.leaves["rows"])
    shape = value(leaves.get("axes", 1))
    if x.dim() == 0 or not (isinstance(shape, (int, torch.SymInt)) or len(shape) == 1):
        raise Unfit("it does not normalize over one axis")
    weight, bias = (site.uncast(leaves.get(label)) for label in ("weight", "bias"))
    if weight and not same(value(weight).shape[0], x.shape[-1]):
        raise Unfit("its weight does not have an entry for each channel")
    if current().rounding == "eager":
        raise Unfit('no norm kernel has rounding="eager"')
    default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    eps = default if leaves["eps"] is None else float(value(leaves["eps"]))
    if not 0 <= eps < torch.inf:
        raise Unfit(f"its eps is {eps}")
    kind = "layer" if "bias" in leaves else "rms"
    return FoundNorm(kind, eps, site.uncast(leaves["rows"]), weight, bias)
