"""The back ends that the conformance suite runs on, and proof that one ran."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

import mindspeed_rope
from mindspeed_rope.runtime import backends


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    roundings: int = 1
    """See `reference.assert_rounded`."""
    eager: bool = True
    """Whether it serves `rounding="eager"`."""


def _targets():
    # Both round their tables to x's dtype, and apex each product too.
    apex, npu = Target("apex", roundings=4, eager=False), Target("npu", roundings=3, eager=False)
    found = [Target("torch"), Target("numba"), Target("triton"), apex]
    if torch.cuda.is_available():
        found += [Target("torch", "cuda"), Target("triton", "cuda")]
        if not isinstance(backends.load("apex"), str):
            found.append(apex._replace(device="cuda"))
    if not hasattr(torch, "npu"):  # The stand-in defines the same operators as torch_npu.
        found.append(npu)
    elif torch.npu.is_available():
        found += [Target("torch", "npu"), npu._replace(device="npu")]
    return found


TARGETS = _targets()
"""On CPU, Triton is interpreted, and apex and torch_npu are stand-ins."""


def _surroundings(target):
    match target.backend, target.device:
        case "triton", "cpu":
            from tests.backends.triton.triton_interpreter import interpreting

            return interpreting()
        case "apex", "cpu":
            from tests.backends.vendor import apex_stand_in, stand_ins

            return stand_ins.standing_in("apex", apex_stand_in.modules([]))
        case "npu", "cpu":
            from tests.backends.vendor import npu_stand_in

            return npu_stand_in.installed()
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
