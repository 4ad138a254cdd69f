"""`patch_model` and `unpatch_model`."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import ParametersInvalid
from . import aliasing, instance, source
from .norms import ProvenNorm
from .probing import Prover
from .report import Entry, PatchReport, small_calls
from .rewrite import MODULATION, RESIDUAL, Region, Rewritten, is_torch, rewrite
from .source import Unfusable

RMS_NORM = "RMSNorm"
_OVERWRITTEN = "its input is later changed in place, and a kernel's backward pass would need it"


def patch_model(model: torch.nn.Module) -> PatchReport:
    """Fuse the rotations, norms and gated residuals of this transformers or diffusers model.

    No class, global, parameter or other instance changes. Calling it again starts afresh.
    """
    unpatch_model(model)
    report, analysis = PatchReport(), _Analysis()
    found = [(name, module, analysis.of(module)) for name, module in model.named_modules()]
    # Elsewhere a gate is rarely one of a sample's or a token's channels.
    modulated = any(r.kind == MODULATION for _, _, rewritten in found for r in rewritten.fused)
    norms = {id(module): analysis.norm(module) for module in model.modules()}  # As yet unpatched.
    has_large_only = False
    for name, module, (forward, regions, left, _) in found:
        entry = Entry(report, name, [], [f"{what}: {reason}" for what, reason in left.items()])
        if regions := [region for region in regions if modulated or region.kind != RESIDUAL]:
            try:
                instance.install(module, forward)
            except Unfusable as reason:
                entry.reasons.append(f"{type(module).__name__}: {reason}")
                regions = []
        for kind, rotary, norm_name in regions:
            provers: list[Prover] = [rotary] if rotary else []
            if norm_name is not None:
                norm: Any = norms[id(child := module.get_submodule(norm_name))]
                if norm_name and not norm.can_bypass(child):
                    entry.reasons.append(f"{kind}: {norm_name} has a hook or another forward")
                    continue
                provers.append(norm)
                has_large_only |= norm.is_native
            has_large_only |= kind in (MODULATION, RESIDUAL)
            entry.regions.append((kind, provers))
        entry.publish()
    if report.fused:
        report.small_calls = small_calls(has_large_only)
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
        self._overwrites: dict[type, set[str]] = {}
        self._overwritten: set[int] = set()

    def of(self, module: torch.nn.Module) -> Rewritten:
        """A module must come before its children."""
        if id(module) in self._overwritten:
            return Rewritten(None, [], {type(module).__name__: _OVERWRITTEN})
        children = {name: self.norm(child) for name, child in module.named_children()}
        norms = {name: norm for name, norm in children.items() if isinstance(norm, ProvenNorm)}
        for name in norms.keys() & self._overwritten_inputs(type(module)) if norms else ():
            if norms.pop(name).kind == "rms":  # A LayerNorm is not patched itself.
                self._overwritten.add(id(module.get_submodule(name)))
        key = type(module), *norms.items(), type(getattr(module, "processor", None))
        if key not in self._forwards:
            found = self._look_at(module, norms)
            is_native = getattr(self.norm(module), "is_native", False)
            large_only = is_native or all(r.kind in (MODULATION, RESIDUAL) for r in found.fused)
            forward = found.function and instance.make_forward(
                type(module), found.function, large_only
            )
            self._forwards[key] = found._replace(function=forward)
        return self._forwards[key]

    def _overwritten_inputs(self, cls: Any) -> set[str]:
        """The children whose inputs `forward` changes in place.

        A norm that widens its input saves the copy and so allows that. A kernel saves the input.
        """
        if cls not in self._overwrites:
            try:
                body = source.parse(source.undecorated(cls.forward)).body
            except (Unfusable, AttributeError):  # A ScriptModule's class has no forward to read.
                body = []
            self._overwrites[cls] = aliasing.overwritten_arguments(body)
        return self._overwrites[cls]

    def _look_at(self, module: Any, norms: dict[str, ProvenNorm]) -> Rewritten:
        cls, norm = type(module), self.norm(module)
        if isinstance(norm, ProvenNorm):
            if norm.kind != "rms":  # torch has a LayerNorm kernel.
                return Rewritten(None, [], {})
            return Rewritten(norm.alone, [Region(RMS_NORM, norm="")], {})
        if isinstance(module, torch.jit.ScriptModule) or is_torch(cls.forward):
            return Rewritten(None, [], {})
        try:
            found = rewrite(cls.forward, module, norms)
        except Unfusable as reason:
            return Rewritten(None, [], {cls.__name__: str(reason)})
        if norm and "RMSNorm" in cls.__name__:
            found.left[cls.__name__] = norm
        return found

    def norm(self, module: Any) -> ProvenNorm | str:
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
