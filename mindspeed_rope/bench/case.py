"""What a benchmark module provides: a function `cases(plan)` that yields `Case`s."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Run = Callable[[], Any]
Function = Callable[..., Any]
Setting = Callable[[], AbstractContextManager[Any]]

OURS = "ours"
COPY = "copy"
COPY_AND_REREAD = "copy and re-read"

_OVERFLOWS_CACHE = 256 << 20
_MOST_INPUT_SETS = 64


@dataclass(frozen=True)
class Plan:
    device: torch.device
    full: bool
    """Every size, dtype and layout, rather than a sample that takes a few minutes."""
    rng: random.Random
    """The source of fresh shapes."""


@dataclass(frozen=True)
class Case:
    group: str
    """Cases of one group share a geometric mean."""
    name: str
    build: Callable[[], dict[str, Run]]
    """Makes the inputs, and returns the contenders: `OURS`, the peers and perhaps `COPY`.

    A peer that returns tensors is checked against ours before it is timed.
    """
    around: Setting = nullcontext
    """The setting in which the case is built and timed."""
    headline: bool = False
    """It runs before the others, so that a run that is cut short has it."""
    wall_clock: bool = False
    """The host's time counts, even under `--device-time`."""


class Contender(NamedTuple):
    """A function that is made on first use, so that a failure to make it is its own."""

    make: Callable[[], Function]
    setting: Setting = nullcontext
    """In force while it is made and while it runs."""
    trains: bool = False
    """It is a module, whose parameters get gradients too. Those are not compared."""


@dataclass(frozen=True)
class RunWithin:
    """A `Run` that its caller must put in `setting`, which takes too long to enter at each call."""

    run: Run
    setting: Setting

    def __call__(self) -> Any:
        return self.run()


def setting_of(run: Run) -> AbstractContextManager[Any]:
    return run.setting() if isinstance(run, RunWithin) else nullcontext()


def contenders(
    functions: Mapping[str, Function | Contender],
    inputs: Sequence[Tensor],
    *,
    backward: bool,
    copy: bool = True,
    reread: int = 0,
) -> dict[str, Run]:
    """Runs of each function on `inputs`, with a backward pass to them from random gradients.

    A function's first call, which is the one that gets checked, works on copies, since some peers
    overwrite their input or its gradient. On an accelerator, each later call takes the next of
    enough sets of inputs to overflow the cache.

    `COPY` clones the inputs and the gradients. If the backward pass must read `reread` bytes of
    the inputs again, as a norm's does, `COPY_AND_REREAD` moves that many more.
    """
    size = sum(tensor.nbytes for tensor in inputs)
    count = 1 if inputs[0].is_cpu else min(-(-_OVERFLOWS_CACHE // size), _MOST_INPUT_SETS)
    entries = {name: _as_contender(function) for name, function in functions.items()}

    def fresh_inputs() -> list[Tensor]:
        return [_twin(tensor).requires_grad_(backward) for tensor in inputs]

    sets = [fresh_inputs() for _ in range(count)]
    outputs: tuple[Tensor, ...] = ()
    if backward:
        with entries[OURS].setting():
            outputs = _tuple(entries[OURS].make()(*fresh_inputs()))
    grads = [[torch.randn_like(out) for out in outputs] for _ in range(count)]
    del outputs

    def passes(entry: Contender) -> Run:
        turns = itertools.count()
        function: Any = None
        parameters: list[Tensor] = []

        def run() -> Any:
            nonlocal function
            turn = next(turns) % count
            given, grad = sets[turn], grads[turn]
            if function is None:
                function = entry.make()
                parameters.extend(function.parameters() if entry.trains else ())
                given, grad = fresh_inputs(), [tensor.clone() for tensor in grad]
            results = _tuple(function(*given))
            if not backward:
                return results
            return *results, *torch.autograd.grad(results, given + parameters, grad)[: len(given)]

        return run if entry.setting is nullcontext else RunWithin(run, entry.setting)

    runs = {name: passes(entry) for name, entry in entries.items()}
    if copy:
        moved = [[t.detach().contiguous() for t in sets[i]] + grads[i] for i in range(count)]
        runs[COPY] = _cloning(moved)
        if reread and backward:  # A clone reads and writes, so half as many bytes cost the same.
            extra = functools.partial(inputs[0].new_ones, reread // 2, dtype=torch.uint8)
            runs[COPY_AND_REREAD] = _cloning([[*tensors, extra()] for tensors in moved])
    return runs


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function` under `torch.compile`, specialised to its shapes as a model's would be."""
    return torch.compile(function, dynamic=False, **options)


def _as_contender(function: Function | Contender) -> Contender:
    if isinstance(function, Contender):
        return function._replace(make=functools.cache(function.make))
    return Contender(lambda: function)


def _cloning(sets: list[list[Tensor]]) -> Run:
    turns = itertools.cycle(sets)
    return lambda: [tensor.clone() for tensor in next(turns)]


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides, so that a slice stays a slice."""
    twin = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return twin.copy_(tensor.detach())


def _tuple(value: Any) -> tuple[Tensor, ...]:
    return (value,) if isinstance(value, Tensor) else tuple(value)
