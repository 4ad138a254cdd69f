"""The back ends that the conformance suite runs on, and proof that one ran."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import mindspeed_rope


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    roundings: int = 1
    """See `reference.assert_rounded`."""
    eager: bool = True
    """Whether it serves `rounding="eager"`."""


TARGETS = [Target("torch"), Target("numba"), Target("triton")]


def _surroundings(target):
    if target[:2] == ("triton", "cpu"):
        from accelerators.triton_interpreter import interpreting

        return interpreting()
    return nullcontext()


@contextmanager
def running_on(target):
    with _surroundings(target), mindspeed_rope.configure(backend=target.backend):
        yield target


@contextmanager
def counting():
    """A dictionary that, after the block, holds the block's kernel calls by back end."""
    before, calls = Counter(mindspeed_rope.call_counts()), {}
    yield calls
    calls.update(Counter(mindspeed_rope.call_counts()) - before)
