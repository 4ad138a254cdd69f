"""What `patch_model` fused and left, kept true as the model's calls are probed."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass, field

from . import instance
from .probing import Prover


@dataclass
class PatchReport:
    """`fused` and `left` are keyed by a module's name in the model, which is "" for the model.

    A later call that fails its probe is added to `left`. Its region then leaves `fused`, unless
    another call has passed.
    """

    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Which of "RoPE", "QK norm", "RMSNorm", "norm with modulation" and "gated residual"."""
    left: dict[str, str] = field(default_factory=dict)
    """What was left in the module, and why."""
    small_calls: list[str] = field(default_factory=list)
    """The sizes at which the fused modules still run the library's code."""

    def __str__(self) -> str:
        rows = [("fused", name, ", ".join(kinds)) for name, kinds in self.fused.items()]
        rows += [("left", name, reason) for name, reason in self.left.items()]
        counts = collections.Counter(
            f"{state} {re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name) or 'the model'}: {text}"
            for state, name, text in rows
        )
        lines = [line + f" ({n} modules)" * (n > 1) for line, n in counts.items()]
        return "\n".join(lines + [f"left {text}" for text in self.small_calls])


def small_calls(has_large_only: bool) -> list[str]:
    cpu, accelerator = instance.MIN_ELEMENTS["cpu"], instance.MIN_ELEMENTS["accelerator"]
    decoding = f"on a CPU under {cpu:,} elements: a call with one token a sequence, as in decoding"
    large_only = (
        f"under {cpu:,} elements ({accelerator:,} on an accelerator): gated residuals, and torch's "
        "own norms with their modulation; on a CPU, an RMSNorm before RoPE is still fused"
    )
    native = "on an accelerator at any size: a lone torch.nn.RMSNorm, for which torch has a kernel"
    return [decoding, large_only, native] if has_large_only else [decoding]


@dataclass
class Entry:
    """One module's part of a report."""

    report: PatchReport
    name: str
    regions: list[tuple[str, list[Prover]]]
    """Each region's kind, and the provers that must all accept a call for it to be fused."""
    reasons: list[str]

    def publish(self) -> None:
        self._write()
        for prover in self._provers():
            prover.listeners.append(self._write)

    def _provers(self) -> list[Prover]:
        return list(dict.fromkeys(prover for _, provers in self.regions for prover in provers))

    def _write(self) -> None:
        kinds = [
            kind
            for kind, provers in self.regions
            if all(prover.has_accepted or not prover.refusal for prover in provers)
        ]
        if kinds:
            self.report.fused[self.name] = tuple(dict.fromkeys(kinds))
        else:
            self.report.fused.pop(self.name, None)
        refusals = [prover.refusal for prover in self._provers() if prover.refusal]
        if reasons := dict.fromkeys(self.reasons + refusals):
            self.report.left[self.name] = "; ".join(reasons)
