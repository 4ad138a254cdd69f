"""What `pretrain` and `run` do around a job: prepare the process, and sum up at the end."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

import mindspeed_rope
from mindspeed_rope import portable
from mindspeed_rope.megatron.releases import describe
from mindspeed_rope.patching import PatchManager
from mindspeed_rope.portable import adaptors


@contextlib.contextmanager
def launched(flags: set[str], script: Path | None = None) -> Iterator[None]:
    """Run a job whose command line has the flags named in `flags`, and is `script`'s if given."""
    # Registered before the script's own exit handlers, which may use the group, to run after them.
    atexit.register(_leave_group, finished := threading.Event())
    _prepare_environment(flags)
    if script:
        adaptors.import_those_of(script)
    if (parts := portable.enable()) and _speaks():
        print(f"mindspeed-rope: portable mode: {'; '.join(parts)}", flush=True)

    losses = _Losses()
    patches = PatchManager(describe)
    target = "megatron.training.training:train_step"
    patches.register(target, losses.recording, "the closing summary", optional=True)
    patches.apply()
    try:
        yield
    except SystemExit as stop:  # Megatron ends this way at --exit-interval and the like.
        if not stop.code:
            finished.set()
            _summarise(losses)
        raise
    else:
        finished.set()
        _summarise(losses)
    finally:
        patches.undo()


def _leave_group(finished: threading.Event) -> None:
    # After a failure, other ranks may be inside a collective, and NCCL would wait for them.
    if dist.is_initialized() and (finished.is_set() or dist.get_world_size() == 1):
        dist.destroy_process_group()


def _prepare_environment(flags: set[str]) -> None:
    # Megatron asserts on this for these two, on its absence for FSDP, and CUDA reads it only once.
    shares_layers = flags & {"tensor-model-parallel-size", "context-parallel-size"}
    if shares_layers and not any("fsdp" in flag for flag in flags):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def _speaks() -> bool:
    # The last rank has the losses under pipeline parallelism, and prints Megatron's lines too.
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


class _Losses:
    """The first and the latest step's loss, kept as tensors so that no step waits for them."""

    def __init__(self) -> None:
        self.first: Any = None
        self.last: Any = None
        self.steps = 0

    def recording(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(train_step)
        def step(*args: Any, **kwargs: Any) -> Any:
            result = train_step(*args, **kwargs)
            if "lm loss" in result[0]:
                self.last = result[0]["lm loss"]
                self.first = self.first if self.steps else self.last
                self.steps += 1
            return result

        return step


def _summarise(losses: _Losses) -> None:
    if not _speaks():
        return
    if losses.steps:
        first, last = float(losses.first), float(losses.last)
        print(f"mindspeed-rope: loss {first:.6f} -> {last:.6f} in {losses.steps} iterations")
    counts = ", ".join(f"{name} {calls}" for name, calls in mindspeed_rope.call_counts().items())
    print(f"mindspeed-rope: RoPE calls by back end: {counts or 'none (not fused)'}", flush=True)
