"""Time a case's contenders side by side."""

from __future__ import annotations

import ctypes
import gc
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..runtime.execution import call_counts
from .case import COPY, COPY_AND_REREAD, OURS, Case, Run, setting_of

_ROUNDS = 7
_ROUND_SECONDS = 0.02
_SLOW_SECONDS = 0.05
_MOST_CALLS = 200
_MOST_QUEUED_CALLS = 24
"""CUDA queues about a thousand launches, and then makes the host wait."""
_SLEEP_CYCLES_A_SECOND = 3e9
"""Above any GPU's clock."""
_HARMLESS_FAULTS = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass
class Result:
    group: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)
    """The median time of one call, by contender. Empty if the case failed."""
    backends: list[str] = field(default_factory=list)
    """The back ends that served our calls."""
    dropped: dict[str, str] = field(default_factory=dict)
    """Contenders that failed or gave other values, with the reason."""
    faults: dict[str, int] = field(default_factory=dict)
    """On a CPU, contenders whose median call still took page faults, with their number."""


def keep_heap_warm() -> None:
    """Make glibc reuse freed blocks of every size, as it can in a long-lived process.

    By default each large tensor gets fresh pages. Their faults cost more than a copy does, and far
    less for our outputs, which ask for huge pages, than for a peer's.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"


def synchronize(device: torch.device) -> None:
    """Raises if a kernel has left the device unusable for this process."""
    torch.get_device_module(device.type).synchronize()


def measure(
    case: Case,
    device: torch.device,
    device_time: bool = False,
    *,
    timed: bool = True,
    left_out: Mapping[str, str] | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> Result:
    """Check and time a case. `announce` learns whose code is about to run."""
    torch.compiler.reset()  # Past eight shapes, a compiled peer would silently run eagerly.
    result = Result(case.group, case.name, dropped=dict(left_out or {}))
    runs, before = case.build(), call_counts()
    with setting_of(runs[OURS]):
        ours = runs[OURS]()
    synchronize(device)
    result.backends = [name for name, n in call_counts().items() if n > before.get(name, 0)]
    for name, run in runs.items():
        if name not in (OURS, COPY, COPY_AND_REREAD, *result.dropped):
            announce(name)
            try:
                with setting_of(run):
                    _check_agreement(run(), ours)
            except Exception as error:  # A peer may be absent, or refuse the shape.
                result.dropped[name] = describe(error)
            synchronize(device)
    del ours
    if timed:
        runs = {name: run for name, run in runs.items() if name not in result.dropped}
        _take_turns(runs, result, device, device_time and not case.wall_clock, announce)
    return result


def _check_agreement(theirs: Any, ours: Any) -> None:
    if theirs is None:
        return
    if isinstance(ours, torch.Tensor):
        theirs, ours = [theirs], [ours]
    for a, b in zip(theirs, ours, strict=True):
        error = (a.detach() - b.detach()).norm(dtype=torch.float32)
        if not error <= 0.03 * b.detach().norm(dtype=torch.float32):
            raise ValueError("its values differ from ours")


def _take_turns(
    runs: dict[str, Run],
    result: Result,
    device: torch.device,
    device_time: bool,
    announce: Callable[[str], None],
) -> None:
    """Contenders take turns, so that a slow spell of the machine hits them all."""
    rounds: dict[str, list[tuple[float, int]]] = {name: [] for name in runs}
    gc.collect()
    gc.disable()
    try:
        for _ in range(_ROUNDS):
            for name, run in runs.items():
                announce(name)
                with setting_of(run):
                    rounds[name].append(_round(run, device, device_time))
    finally:
        gc.enable()
    for name, found in rounds.items():
        result.seconds[name] = statistics.median(seconds for seconds, _ in found)
        if (faults := statistics.median_low(count for _, count in found)) > _HARMLESS_FAULTS:
            result.faults[name] = faults


def _round(run: Run, device: torch.device, device_time: bool) -> tuple[float, int]:
    """The seconds and page faults of one call."""
    # The first call pays for the caches that the last contender left. Only a slow one is counted.
    before = _page_faults()
    first = _time(run, 1, device)
    if device.type == "cpu" and first > _SLOW_SECONDS:
        return first, _page_faults() - before
    calls = min(int(_ROUND_SECONDS / first) + 1, _MOST_CALLS)
    if device_time:
        return _cuda_time(run, min(calls, _MOST_QUEUED_CALLS), first), 0
    if device.type != "cpu":  # Several calls, so that the host can run ahead as it does in a job.
        return _time(run, max(calls, 3), device), 0
    before = _page_faults()
    seconds = statistics.median(_time(run, 1, device) for _ in range(calls))
    return seconds, (_page_faults() - before) // calls


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _time(run: Run, calls: int, device: torch.device) -> float:
    finish = torch.get_device_module(device.type).synchronize
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    finish()
    return (time.perf_counter() - start) / calls


def _cuda_time(run: Run, calls: int, wall_seconds: float) -> float:
    """The GPU first idles for longer than the host needs to queue the calls, so it never waits."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(calls * wall_seconds * _SLEEP_CYCLES_A_SECOND))
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
