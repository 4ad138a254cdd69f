"""Replace a matched norm or residual sum: bring its operands to [B,S,H], and call the operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.norm import gated_residual, residual_norm, scale_shift_norm
from ..runtime.settings import current
from . import nodes, norm_forms
from .nodes import known_same, same_shape, source, value
from .norm_forms import FoundNorm, read_norm
from .site import Mismatch, Site, Unfit, attempt
from .terms import Call

_LEAST_RMS_BYTES = 8 << 20
"""On a CPU, the kernel has 0.9 of Inductor's speed at 3 MiB, and 1.8 from 10 MiB up."""


def fuse_modulated(site: Site, pattern: str, forms: tuple[Call, ...]) -> None:
    """A norm in one of these `forms` with its modulation, and if possible the sum before it."""
    site = norm_forms.with_norm(site, site.leaves["normed"], forms)
    modulation = [value(site.leaves[k]) for k in ("gain", "shift") if k in site.leaves]
    if forms is norm_forms.RMS_NORMS and modulation[0].dim() < 2:
        raise Mismatch  # That is the weight of a plain norm, as Gemma writes it.
    site.claim(pattern)
    norm = read_norm(site)
    if not all(nodes.broadcasts(t.shape, value(norm.x).shape) for t in modulation):
        raise Unfit("its scale and shift do not broadcast to the input")
    with attempt("residual_norm", site.anchor):
        return _fuse_with_sum(site, norm, norm_forms.SUMS)
    site.require_alone([norm.x])
    if (norm.kind, site.device) == ("rms", "cpu") and not site.forced:
        x = value(norm.x)
        if x.dtype == torch.float32 and not value(site.result).requires_grad:
            raise Unfit("Inductor's code for it is faster in fp32 inference")
        if nodes.hint(x.numel()) * x.itemsize < _LEAST_RMS_BYTES:
            raise Unfit("Inductor's code for it is faster while the input fits the caches")
    _replace(site, norm)


def fuse_residual_norm(site: Site, pattern: str) -> None:
    """A norm with no modulation, which is worth a kernel only with a gated sum before it."""
    if not any(any(site.extended(form, site.leaves["rows"])) for form in norm_forms.GATED_SUMS):
        raise Mismatch
    _fuse_with_sum(site, read_norm(site), norm_forms.GATED_SUMS)


def fuse_residual(site: Site, pattern: str) -> None:
    _check_sum(site, site.result)
    site.claim(pattern)
    if current().rounding == "eager":
        raise Unfit('no kernel for it has rounding="eager"')
    _replace(site, None)


def _fuse_with_sum(site: Site, norm: FoundNorm, forms: tuple[Call, ...]) -> None:
    refusal: Exception = Mismatch()
    for wider in (w for form in forms for w in site.extended(form, site.leaves["rows"])):
        try:
            _check_sum(wider, norm.x)
            wider.claim("residual_norm")
            residual = _take_casts(wider, norm.x)
            wider.require_alone(_streams(wider), everywhere="gain" not in wider.leaves)
            return _replace(wider, norm, residual)
        except Mismatch:
            pass
        except Unfit as error:
            refusal = refusal if isinstance(refusal, Unfit) else error
    raise refusal


def _check_sum(site: Site, total: Node) -> None:
    shape, gate = value(total).shape, site.leaves.get("gate")
    full = all(same_shape(value(site.leaves[label]).shape, shape) for label in ("skip", "branch"))
    if not (shape and full and (gate is None or nodes.broadcasts(value(gate).shape, shape))):
        raise Mismatch


def _streams(site: Site) -> list[Node]:
    """The operands of a residual sum that Inductor might never write to memory."""
    skip, branch = (site.uncast(site.leaves[label]) for label in ("skip", "branch"))
    # The residual stream is in memory if the branch was computed from it.
    return [branch] if min(nodes.readers(skip)) < branch else [skip, branch]


def _take_casts(site: Site, total: Node) -> Node:
    """Extend the site over the casts between a sum and its norm; return the one that lives on."""
    for leaf in site.uses["rows"]:
        while leaf is not total and nodes.is_cast(leaf):
            site.nodes.add(leaf)
            leaf = source(leaf)
    casts = [total]
    for node in casts:
        casts += [user for user in node.users if user in site.nodes and nodes.is_cast(user)]
    kept = [node for node in casts if not site.nodes.issuperset(nodes.readers(node))]
    residual = kept[0] if kept else total
    dtypes = {value(node).dtype for node in (residual, total, site.uncast(site.leaves["skip"]))}
    if len(dtypes) > 1 or not nodes.holds(value(residual).dtype, site.follow()[0]):
        raise Unfit("its residual changes dtype")
    if value(residual).requires_grad and not site.effects.isdisjoint(residual.users):
        raise Unfit("a hook on its residual would miss the norm's gradient")
    return residual


def _replace(site: Site, norm: FoundNorm | None, residual: Node | None = None) -> None:
    """The leaves are named as in patterns.py and norm_forms.py."""
    leaves = {label: site.uncast(node) for label, node in site.leaves.items()}
    summed = residual or not norm
    x = norm.x if norm and not summed else leaves["skip"]
    given = [leaves.get(label) for label in ("branch", "gate", "scale", "shift", "gain")]
    modulation = [value(leaves[label]) for label in ("gate", "gain", "shift") if label in leaves]
    split, dtype = _batch_axes(value(x).dim(), modulation), site.follow()[0]

    def fused(x: Tensor, weight: Any, bias: Any, *others: Any) -> list[Tensor]:
        (branch, gate, scale, shift, gain), shape = others, x.shape
        scale = None if scale is None else scale.reshape(gain.shape)
        x, branch, gate, scale, shift = (
            _three_axes(tensor, shape, split) for tensor in (x, branch, gate, scale, shift)
        )
        x = x.to(torch.promote_types(x.dtype, dtype))
        if norm is None:
            found: Sequence[Tensor] = [gated_residual(x, branch, gate)]
        elif residual:
            found = residual_norm(x, branch, gate, weight, bias, scale, shift, norm.eps, norm.kind)
        else:
            found = [scale_shift_norm(x, weight, bias, scale, shift, norm.eps, norm.kind)]
        found = [*found[:-1], found[-1].to(dtype)]
        return [y.view(shape) for y in found]

    affine = (norm.weight, norm.bias) if norm else (None, None)
    site.replace(fused, [x, *affine, *given], earlier=[residual] if residual else [])


def _batch_axes(rank: int, modulation: Sequence[Tensor]) -> int:
    """How many leading axes become the batch. The modulation is best constant along the others."""
    varying = [
        axis
        for axis in range(-rank, -1)
        if any(m.dim() >= -axis and not known_same(m.shape[axis], 1) for m in modulation)
    ]
    split = rank + varying[-1] + 1 if varying else 0
    return max(split - 1, 0) if split == rank - 1 else split


def _three_axes(tensor: Tensor | None, shape: torch.Size, split: int) -> Any:
    """A tensor that broadcasts to `shape`, as [B,S,H] or [B,1,H]."""
    if tensor is None:
        return None
    tensor = tensor[(None,) * (len(shape) - tensor.dim())]
    shared = all(known_same(size, 1) for size in tensor.shape[split:-1])
    tokens = (tensor.shape if shared else shape)[split:-1]
    spread = tensor.expand(*shape[:split], *tokens, -1)
    return spread.reshape(math.prod(shape[:split]), math.prod(tokens), shape[-1])
