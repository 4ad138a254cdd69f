"""What a benchmark module provides: a function `cases(plan)` that yields `Case`s."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Run = Callable[[], Any]

OURS = "ours"
COPY = "copy"


@dataclass(frozen=True)
class Plan:
    device: torch.device
    full: bool
    """Every size, dtype and layout, rather than a sample that takes about a minute."""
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
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The setting in which the case is built and timed."""


def contenders(
    functions: dict[str, Callable[..., Any]],
    inputs: Sequence[Tensor],
    *,
    backward: bool,
    copy: bool = True,
) -> dict[str, Run]:
    """Runs of each function on `inputs`, with a backward pass to them from random gradients.

    `COPY` clones the inputs' bytes once a pass. On an accelerator, each run takes the next of
    enough sets of inputs to overflow the cache.
    """
    size = sum(tensor.nbytes for tensor in inputs)
    count = 1 if inputs[0].is_cpu else min(-(-(256 << 20) // size), 64)
    sets = [[_twin(tensor).requires_grad_(backward) for tensor in inputs] for _ in range(count)]
    with torch.no_grad():
        outputs = _tuple(functions[OURS](*sets[0]))
    grads = [[torch.randn_like(output) for output in outputs] for _ in range(count)]

    def passes(function: Callable[..., Any], given: list[Tensor], grad: list[Tensor]) -> Any:
        results = _tuple(function(*given))
        return (*results, *torch.autograd.grad(results, given, grad)) if backward else results

    def in_turn(step: Callable[[int], Any]) -> Run:
        turn = 0

        def run() -> Any:
            nonlocal turn
            turn = (turn + 1) % count
            return step(turn)

        return run

    runs = {
        name: in_turn(lambda i, function=function: passes(function, sets[i], grads[i]))  # type: ignore[misc]
        for name, function in functions.items()
    }
    if copy:
        plain = [[tensor.detach().contiguous() for tensor in given] for given in sets]
        moved = [given + grad * backward for given, grad in zip(plain, grads, strict=True)]
        runs[COPY] = in_turn(lambda i: [tensor.clone() for tensor in moved[i]])
    return runs


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function` under `torch.compile`, specialised to its shapes as a model's would be."""
    return torch.compile(function, dynamic=False, **options)


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides, so that a slice stays a slice."""
    twin = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return twin.copy_(tensor.detach())


def _tuple(value: Any) -> tuple[Tensor, ...]:
    return (value,) if isinstance(value, Tensor) else tuple(value)
