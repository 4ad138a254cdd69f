"""The benchmark's patched blocks compute what the eager ones do."""

import random

import pytest
import torch

from mindspeed_rope.bench import models, timing
from mindspeed_rope.bench.case import Plan


@pytest.mark.slow
@pytest.mark.parametrize("group", ["Qwen3 layer", "Flux block", "Wan block"])
def test_eager_agrees_with_ours(group, monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    plan = Plan(torch.device("cpu"), False, random.Random(0))
    case = next(case for case in models.cases(plan) if case.group == group)
    with case.around():
        result = timing.measure(case, plan.device)
    assert (result.dropped, result.backends) == ({}, ["numba"])
