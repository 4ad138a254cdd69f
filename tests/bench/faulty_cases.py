"""Cases whose contenders go wrong in each way that a kernel can."""

import os
import time

import torch

from mindspeed_rope.bench import timing
from mindspeed_rope.bench.case import OURS, Case, contenders

_FUNCTIONS = {
    "a peer crashes": {OURS: torch.exp, "bad": lambda x: os._exit(1), "good": torch.exp},
    "a peer hangs": {OURS: torch.exp, "bad": lambda x: time.sleep(600), "good": torch.exp},
    "ours raises": {OURS: torch.linalg.inv},
    "large": {OURS: torch.neg},
}


def cases(plan):
    timing._ROUNDS = 3
    for name, functions in _FUNCTIONS.items():
        x = torch.ones(10 << 20 if name == "large" else 9)
        yield Case("faulty", name, lambda f=functions, x=x: contenders(f, [x], backward=False))
