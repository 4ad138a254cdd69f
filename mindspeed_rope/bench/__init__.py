"""`mindspeed-rope bench`: time each feature beside its peers and a copy of the same bytes."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import platform
import random
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import samples
from ..errors import ParametersInvalid
from .case import Case, Plan
from .timing import Result, measure

MODULES = ("dispatcher", "layers", "standalone", "norms", "patterns", "models")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mindspeed-rope bench", description=__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="every size, dtype and layout, on 1 thread too")
    add("--only", nargs="+", choices=MODULES, default=MODULES, help="the interfaces to time")
    add("--match", default="", metavar="TEXT", help="only cases whose group or name holds TEXT")
    add("--seed", type=int, default=0, help="draws the shapes that are not a model's")
    add("--threads", type=int, nargs="+", help="CPU thread counts (default: torch's)")
    add("--device", help="default: the accelerator, if there is one")
    add("--device-time", action="store_true", help="on CUDA, leave the host's time out")
    add("--out", type=Path, default=Path("bench-results"), help="for the table, JSON and plot")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    device = _device(args.device)
    if args.device_time and device.type != "cuda":
        raise ParametersInvalid(f"--device-time needs CUDA, and the device is {device}")
    counts = args.threads or [torch.get_num_threads()]
    if args.full and not args.threads and device.type == "cpu":
        counts = sorted({*counts, 1}, reverse=True)
    if min(counts) < 1:
        raise ParametersInvalid(f"--threads is {min(counts)}; it must be at least 1")
    warnings.simplefilter("ignore")  # Megatron's, about what is not installed.
    for threads in counts:
        folder = args.out if threads == counts[0] else args.out / f"threads-{threads}"
        _run(args, device, threads, folder)
    return 0


def _run(args: argparse.Namespace, device: torch.device, threads: int, folder: Path) -> None:
    from . import report  # Matplotlib is slow to import, and --help does not need it.

    cases = [
        (case.group, module, index)
        for module in args.only
        for index, case in enumerate(_cases(module, args, device))
        if args.match in f"{case.group} {case.name}"
    ]
    if not cases:
        raise ParametersInvalid(f"--match is {args.match!r}; no case's group or name holds that")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ParametersInvalid(f"--out cannot be used: {error}") from error
    setting = {
        "device": _describe(device),
        "threads": threads,
        "torch": torch.__version__,
        "seed": args.seed,
        "time": "device" if args.device_time else "wall clock",
    }
    results = []
    try:
        for group, module, index in (progress := tqdm(cases, unit="case", leave=False)):
            progress.set_description_str(group)
            task = _measure, module, index, args, device, threads
            results.append(_in_new_process(*task) if device.type == "cpu" else _measure(*task[1:]))
    finally:  # An interrupted run keeps what it has measured.
        if results:
            report.save(results, setting, folder)
            print(report.table(results, setting), f"Saved in {folder}", sep="\n")


def _cases(module: str, args: argparse.Namespace, device: torch.device) -> list[Case]:
    plan = Plan(device, args.full, random.Random(args.seed))
    return list(importlib.import_module(f"{__name__}.{module}").cases(plan))


def _measure(
    module: str, index: int, args: argparse.Namespace, device: torch.device, threads: int
) -> Result:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.manual_seed(args.seed)
    case = _cases(module, args, device)[index]
    with case.around():
        return measure(case, device, args.device_time)


def _in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    """On a CPU, what earlier cases left of the heap decides who pays for page faults."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__name__}.preload"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def _device(name: str | None) -> torch.device:
    if name is None:
        return samples.default_device()
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ParametersInvalid(f"--device {name} cannot be used: {error}") from error


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    return torch.get_device_module(device.type).get_device_name(device)
