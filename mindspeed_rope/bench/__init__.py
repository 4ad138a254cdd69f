"""`mindspeed-rope bench`: time each feature beside its peers and a copy of the same bytes."""

from __future__ import annotations

import argparse
import collections
import os
import platform
import threading
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

from .. import samples
from ..errors import ParametersInvalid
from . import report, worker
from .timing import Result
from .worker import Options, Task, Worker

MODULES = ("layers", "dispatcher", "qk_norm", "norms", "models", "standalone", "patterns")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mindspeed-rope bench", description=__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="every size, dtype and layout, on 1 thread too")
    add("--only", nargs="+", choices=MODULES, default=MODULES, help="the interfaces to time")
    add("--match", nargs="+", default=[""], metavar="TEXT", help="cases whose name holds any TEXT")
    add("--seed", type=int, default=0, help="draws the shapes that are not a model's")
    add("--threads", type=int, nargs="+", help="CPU thread counts (default: torch's)")
    add("--device", help="default: the accelerator, if there is one")
    add("--device-time", action="store_true", help="on CUDA, leave the host's time out")
    add("--patience", type=int, default=600, metavar="SECONDS", help="for one contender's turn")
    add("--out", type=Path, default=Path("bench-results"), help="for the table, JSON and plot")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="name the cases, in the order in which they would run")
    add("--compile-only", type=int, metavar="N", help="fill the compilers' caches in N processes")
    add("--count", action="store_true", help="count GPU launches and bytes; needs no GPU")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    warnings.simplefilter("ignore")  # Megatron's, about what is not installed.
    if args.count:
        from . import counting

        print(counting.table())
        return 0
    device = _device(args.device)
    if args.device_time and device.type != "cuda":
        raise ParametersInvalid(f"--device-time needs CUDA, and the device is {device}")
    counts = args.threads or [torch.get_num_threads()]
    if args.full and not args.threads and device.type == "cpu":
        counts = sorted({*counts, 1}, reverse=True)
    numbers = {"threads": min(counts), "patience": args.patience, "compile-only": args.compile_only}
    for flag, number in numbers.items():
        if number is not None and number < 1:
            raise ParametersInvalid(f"--{flag} is {number}; it must be at least 1")

    options = Options(device, args.full, args.seed, device_time=args.device_time)
    tasks, order = _select(args, options)
    if args.list:
        print(*(f"{task.group}: {task.name}" for task in order), sep="\n")
        return 0
    failed = False
    for threads in counts:
        options = options._replace(threads=threads)
        if args.compile_only:
            results = _compile(order, options._replace(timed=False), args)
        else:
            folder = args.out if threads == counts[0] else args.out / f"threads-{threads}"
            results = _time(tasks, order, options, args.patience, folder)
        failed = failed or any(map(report.has_failed, results))
    return int(failed)


def _select(args: argparse.Namespace, options: Options) -> tuple[list[Task], list[Task]]:
    """The chosen cases in the report's order, and in the order to run them.

    That is the headline cases, and then one of each group in turn.
    """
    turns: dict[Task, int] = {}
    seen: collections.Counter[str] = collections.Counter()
    unused = set(args.match)
    for module in (f"{__name__}.{name}" for name in dict.fromkeys(args.only)):
        for position, case in enumerate(worker.cases(module, options)):
            titles = f"{case.group} {case.name}", f"{case.group}: {case.name}"
            if found := {text for text in args.match if any(text in title for title in titles)}:
                unused -= found
                seen[case.group] += 1
                task = Task(module, position, case.group, case.name)
                turns[task] = 0 if case.headline else seen[case.group]
    if unused:
        raise ParametersInvalid(f"--match is {min(unused)!r}; no case's group or name holds that")
    return list(turns), sorted(turns, key=turns.__getitem__)


def _time(
    tasks: list[Task], order: list[Task], options: Options, patience: int, folder: Path
) -> list[Result]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ParametersInvalid(f"--out cannot be used: {error}") from error
    setting = {
        "device": _describe(options.device),
        "threads": options.threads,
        "torch": torch.__version__,
        "seed": options.seed,
        "time": "device, but for layers and host time" if options.device_time else "wall clock",
    }
    child, done, results = Worker(patience), {}, []
    try:
        for task in (progress := tqdm(order, unit="case", leave=False)):
            progress.set_description_str(task.group)
            done[task] = child.measure(task, options)
            results = [done[task] for task in tasks if task in done]
            report.save(results, setting, folder)  # Even a run that is killed keeps its figures.
    finally:
        child.close()
        if results:
            print(report.table(results, setting), f"Saved in {folder}", sep="\n", flush=True)
            report.save_plot(results, setting, folder)
    return results


def _compile(order: list[Task], options: Options, args: argparse.Namespace) -> list[Result]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Our processes fill the cores.
    waiting, results = iter(order), []
    children = [Worker(args.patience) for _ in order[: args.compile_only]]

    def feed(child: Worker) -> None:
        for task in waiting:
            results.append(result := child.measure(task, options))
            print(f"{task.group}: {task.name}", *report.notes([result]), sep="\n  ", flush=True)

    threads = [threading.Thread(target=feed, args=(child,), daemon=True) for child in children]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        for child in children:
            child.close()
    return results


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
