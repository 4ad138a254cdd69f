"""`mindspeed-rope bench`: time each feature beside its peers and a copy of the same bytes."""

from __future__ import annotations

import argparse
import importlib
import platform
import random
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

from .. import samples
from ..errors import ParametersInvalid
from .case import Plan
from .timing import measure

MODULES = ("dispatcher", "layers", "standalone", "patterns")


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
        torch.set_num_threads(threads)
        _run(args, device, args.out if threads == counts[0] else args.out / f"threads-{threads}")
    return 0


def _run(args: argparse.Namespace, device: torch.device, folder: Path) -> None:
    from . import report  # Matplotlib is slow to import, and --help does not need it.

    cases = [
        case
        for name in args.only
        for case in importlib.import_module(f"{__name__}.{name}").cases(
            Plan(device, args.full, random.Random(args.seed))
        )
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
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "seed": args.seed,
        "time": "device" if args.device_time else "wall clock",
    }
    results = []
    try:
        for case in (progress := tqdm(cases, unit="case", leave=False)):
            progress.set_description_str(case.group)
            torch.manual_seed(args.seed)
            with case.around():
                results.append(measure(case, device, args.device_time))
    finally:  # An interrupted run keeps what it has measured.
        if results:
            report.save(results, setting, folder)
            print(report.table(results, setting), f"Saved in {folder}", sep="\n")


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
