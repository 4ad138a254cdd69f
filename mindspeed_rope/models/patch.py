"""`patch_model` and `unpatch_model`."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import ParametersInvalid
from . import instance
from .norms import ProvenNorm
from .rewrite import MODULATION, RESIDUAL, Rewritten, is_torch, rewrite
from .source import Unfusable

RMS_NORM = "RMSNorm"


@dataclass
class PatchReport:
    """Both fields are keyed by a module's name in the model, which for the model itself is ""."""

    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Which of "RoPE", "QK norm", "RMSNorm", "norm with modulation" and "gated residual"."""
    left: dict[str, str] = field(default_factory=dict)
    """What was left in the module, and why."""

    def __str__(self) -> str:
        rows = [("fused", name, ", ".join(kinds)) for name, kinds in self.fused.items()]
        rows += [("left", name, reason) for name, reason in self.left.items()]
        counts = collections.Counter(
            f"{state} {re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name) or 'the model'}: {text}"
            for state, name, text in rows
        )
        return "\n".join(line + f" ({n} modules)" * (n > 1) for line, n in counts.items())


def patch_model(model: torch.nn.Module) -> PatchReport:
    """Fuse the rotations, norms and gated residuals of this transformers or diffusers model.

    No class, global, parameter or other instance changes. Calling it again starts afresh.
    """
    unpatch_model(model)
    report, analysis = PatchReport(), _Analysis()
    found = [(name, module, analysis.of(module)) for name, module in model.named_modules()]
    # Elsewhere a gate is rarely one of a sample's or a token's channels.
    modulated = any(MODULATION in rewritten.fused for _, _, rewritten in found)
    for name, module, (forward, kinds, left, _) in found:
        reasons = [f"{what}: {reason}" for what, reason in left.items()]
        if kinds := [kind for kind in kinds if modulated or kind != RESIDUAL]:
            try:
                instance.install(module, forward)
                report.fused[name] = tuple(dict.fromkeys(kinds))
            except Unfusable as reason:
                reasons.append(f"{type(module).__name__}: {reason}")
        if reasons:
            report.left[name] = "; ".join(reasons)
    if not report.fused and not report.left:
        report.left[""] = "it has no rotary function, RMSNorm or modulation that can be fused"
    return report


def unpatch_model(model: torch.nn.Module) -> list[str]:
    """Undo `patch_model`, and return the names of the modules that were patched."""
    if not isinstance(model, torch.nn.Module):
        raise ParametersInvalid(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as a "
            "pipeline's transformer"
        )
    return [name for name, module in model.named_modules() if instance.remove(module)]


class _Analysis:
    """A model's layers repeat, so each kind of module is looked at once."""

    def __init__(self) -> None:
        self._norms: dict[Any, ProvenNorm | str] = {}
        self._forwards: dict[Any, Rewritten] = {}

    def of(self, module: torch.nn.Module) -> Rewritten:
        children = {name: self._norm(child) for name, child in module.named_children()}
        norms = {name: norm for name, norm in children.items() if isinstance(norm, ProvenNorm)}
        key = type(module), *norms.items(), type(getattr(module, "processor", None))
        if key not in self._forwards:
            found = self._look_at(module, norms)
            is_native = getattr(self._norm(module), "is_native", False)
            large_only = is_native or {*found.fused} <= {MODULATION, RESIDUAL}
            forward = found.function and instance.make_forward(
                type(module), found.function, large_only
            )
            self._forwards[key] = found._replace(function=forward)
        return self._forwards[key]

    def _look_at(self, module: Any, norms: dict[str, ProvenNorm]) -> Rewritten:
        cls, norm = type(module), self._norm(module)
        if isinstance(norm, ProvenNorm):
            alone = norm.kind == "rms"  # torch has a LayerNorm kernel.
            return Rewritten(norm.alone, [RMS_NORM], {}) if alone else Rewritten(None, [], {})
        if isinstance(module, torch.jit.ScriptModule) or is_torch(cls.forward):
            return Rewritten(None, [], {})
        try:
            found = rewrite(cls.forward, module, norms)
        except Unfusable as reason:
            return Rewritten(None, [], {cls.__name__: str(reason)})
        if norm and "RMSNorm" in cls.__name__:
            found.left[cls.__name__] = norm
        return found

    def _norm(self, module: Any) -> ProvenNorm | str:
        """The module's kind of norm, or why it is none. Only a leaf can be one."""
        if next(module.children(), None) is not None or isinstance(module, torch.jit.ScriptModule):
            return ""
        settings = [item for item in vars(module).items() if isinstance(item[1], (int, float))]
        key = type(module), *settings, *(p.shape for p in module.parameters())
        if key not in self._norms:
            try:
                self._norms[key] = ProvenNorm(module)
            except Unfusable as reason:
                self._norms[key] = str(reason)
        return self._norms[key]
