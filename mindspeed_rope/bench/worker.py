"""Run cases in a long-lived child process, which is replaced when a contender ruins it.

A bad kernel can crash a process, hang it, or leave its CUDA context unusable. The case then runs
again without that contender, so nothing else is lost.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import multiprocessing
import random
import signal
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from . import timing
from .case import OURS, Case, Plan
from .timing import Result


class Options(NamedTuple):
    device: torch.device
    full: bool = False
    seed: int = 0
    threads: int = 1
    device_time: bool = False
    timed: bool = True
    """Otherwise each contender runs once, which fills the compilers' caches."""


class Task(NamedTuple):
    """A case by its place, since its functions cannot be pickled."""

    module: str
    position: int
    group: str
    name: str


class _Failure(NamedTuple):
    reason: str
    fatal: bool


def cases(module: str, options: Options) -> list[Case]:
    plan = Plan(options.device, options.full, random.Random(options.seed))
    return list(importlib.import_module(module).cases(plan))


class Worker:
    def __init__(self, patience: float) -> None:
        """`patience` is the seconds that one step of one contender may take."""
        self._patience = patience
        self._process: Any = None
        self._closed, self._lock = False, threading.Lock()

    def measure(self, task: Task, options: Options) -> Result:
        left_out: dict[str, str] = {}
        while True:
            running, outcome = self._attempt(task, options, left_out)
            if isinstance(outcome, Result):
                return outcome
            if outcome.fatal:
                self._kill()
            left_out[running] = outcome.reason
            if running == OURS:
                return Result(task.group, task.name, dropped=left_out)

    def _attempt(
        self, task: Task, options: Options, left_out: dict[str, str]
    ) -> tuple[str, Result | _Failure]:
        """The last contender that ran, and how the case ended."""
        with self._lock:
            if self._closed:
                raise SystemExit  # Quietly ends a thread that was waiting for the child.
            if self._process is None:
                context = multiprocessing.get_context("spawn")
                self._pipe, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,))
                process.start()
                self._process = process
                theirs.close()
        running = OURS
        try:
            self._pipe.send((task, options, left_out))
            while self._pipe.poll(self._patience):
                if not isinstance(message := self._pipe.recv(), str):
                    return running, message
                running = message
        except (EOFError, OSError):
            return running, _Failure("its process died", True)
        return running, _Failure(f"it took more than {self._patience:g} s", True)

    def close(self) -> None:
        """End the child for good. Any thread may call this."""
        self._closed = True
        self._kill()

    def _kill(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent saves its results and stops us.
    warnings.simplefilter("ignore")  # Megatron's, about what is not installed.
    logging.getLogger("mindspeed_rope").setLevel(logging.WARNING)  # Megatron lowers the root's.
    timing.keep_heap_warm()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(_run(pipe, *pipe.recv()))


def _run(pipe: Connection, task: Task, options: Options, left_out: Any) -> Result | _Failure:
    device = options.device
    try:
        torch.set_num_threads(options.threads)
        torch.manual_seed(options.seed)
        if device.type != "cpu":
            accelerator = torch.get_device_module(device.type)
            accelerator.set_device(device.index or 0)
            gc.collect()
            accelerator.empty_cache()
        case = cases(task.module, options)[task.position]
        with case.around():
            pipe.send(OURS)  # Imports are done, so the parent's patience starts again.
            return timing.measure(
                case,
                device,
                options.device_time,
                timed=options.timed,
                left_out=left_out,
                announce=pipe.send,
            )
    except Exception as error:
        traceback.print_exc()
        return _Failure(timing.describe(error), fatal=not _usable(device))


def _usable(device: torch.device) -> bool:
    try:
        timing.synchronize(device)
    except RuntimeError:
        return False
    return True
