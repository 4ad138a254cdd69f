"""Time a case's contenders side by side."""

from __future__ import annotations

import gc
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from ..runtime.execution import call_counts
from .case import COPY, OURS, Case, Run

_ROUNDS = 7
_ROUND_SECONDS = 0.02
_MOST_CALLS = 200
_HEAD_START_CYCLES = 60_000_000


@dataclass
class Result:
    group: str
    name: str
    seconds: dict[str, float]
    """The median time of one call, by contender."""
    backends: list[str]
    """The back ends that served our calls."""
    dropped: dict[str, str] = field(default_factory=dict)
    """Peers that failed or gave other values, with the reason."""


def measure(case: Case, device: torch.device, device_time: bool = False) -> Result:
    torch.compiler.reset()  # Past eight shapes, a compiled peer would silently run eagerly.
    runs, dropped = case.build(), {}
    before = call_counts()
    ours = runs[OURS]()
    served = [name for name, count in call_counts().items() if count > before.get(name, 0)]
    for name in (name for name in runs if name not in (OURS, COPY)):
        try:
            _check_agreement(runs[name](), ours)
        except Exception as error:  # A peer may lack a compiler, or refuse the shape.
            dropped[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[:1]}"
    del ours
    runs = {name: run for name, run in runs.items() if name not in dropped}
    return Result(case.group, case.name, _medians(runs, device, device_time), served, dropped)


def _check_agreement(theirs: Any, ours: Any) -> None:
    if theirs is None:
        return
    if isinstance(ours, torch.Tensor):
        theirs, ours = [theirs], [ours]
    for a, b in zip(theirs, ours, strict=True):
        error = (a.detach() - b.detach()).norm(dtype=torch.float32)
        if not error <= 0.03 * b.detach().norm(dtype=torch.float32):
            raise ValueError("its values differ from ours")


def _medians(
    runs: dict[str, Run], device: torch.device, device_time: bool = False
) -> dict[str, float]:
    """Contenders take turns, so that a slow spell of the machine hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    gc.collect()
    gc.disable()
    try:
        for _ in range(_ROUNDS):
            for name, run in runs.items():
                # The first call pays for the caches and the heap that the last contender left.
                calls = min(int(_ROUND_SECONDS / _time(run, 1, device)) + 1, _MOST_CALLS)
                if device.type == "cpu":
                    samples[name].append(
                        statistics.median(_time(run, 1, device) for _ in range(calls))
                    )
                elif device_time:
                    samples[name].append(_cuda_time(run, calls))
                else:
                    samples[name].append(_time(run, calls, device))
    finally:
        gc.enable()
    return {name: statistics.median(found) for name, found in samples.items()}


def _time(run: Run, calls: int, device: torch.device) -> float:
    finish = torch.get_device_module(device.type).synchronize
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    finish()
    return (time.perf_counter() - start) / calls


def _cuda_time(run: Run, calls: int) -> float:
    """The GPU idles for longer than a round first, so that it never waits for Python."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
