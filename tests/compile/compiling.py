"""Compile with the back end, and compare the result with eager code."""

from collections import Counter
from contextlib import contextmanager

import torch

from mindspeed_rope.compile import match_counts

IN_FP32 = {"mindspeed_rope.complex": True, "mindspeed_rope.adarmsnorm": True}
"""The options under which the lone patterns match in fp32 too."""


def fused(function, options=None, **settings):
    """The whole back end except for Inductor's code generation, which takes seconds a graph."""
    torch.compiler.reset()
    options = {"mindspeed_rope.compiler": "aot_eager", **(options or {})}
    return torch.compile(function, backend="mindspeed_rope", options=options, **settings)


@contextmanager
def matching():
    """A dictionary that, after the block, holds the block's rewrites by pattern."""
    before, found = Counter(match_counts()), {}
    yield found
    found.update(Counter(match_counts()) - before)


def rope_inputs(dtype=torch.float32, table_dtype=None, shape=(2, 16, 4, 64)):
    """The entries of a pair differ, so that reading the wrong one shows."""
    tables = (torch.rand(1, shape[1], 1, shape[3]) * 2 - 1 for _ in "cs")
    return torch.randn(shape).to(dtype), *(table.to(table_dtype or dtype) for table in tables)


def norm_inputs(dtype=torch.float32, shape=(2, 6, 32)):
    modulation = (torch.randn(shape[0], shape[2]) / 2 for _ in "ab")
    return tuple(tensor.to(dtype) for tensor in (torch.randn(shape), *modulation))


def passes(function, inputs, learned):
    """The output, and the gradients of the first `learned` inputs from a seeded random one."""
    given = [t.detach().clone().requires_grad_(i < learned) for i, t in enumerate(inputs)]
    y = function(*given)
    if not learned:
        return [y]
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [y, *torch.autograd.grad(y, given[:learned], grad.to(y.dtype))]


def assert_like_eager(compiled, function, inputs, learned=1):
    """The dtype and layout are eager code's, and the values are those of that code in float64."""
    actual = passes(compiled, inputs, learned)
    eager = passes(function, inputs, learned)
    exact = passes(function, [t.double() for t in inputs], learned)
    assert (actual[0].dtype, actual[0].shape) == (eager[0].dtype, eager[0].shape)
    assert layout(actual[0]) == layout(eager[0])
    for ours, theirs, wanted in zip(actual, eager, exact, strict=True):
        assert_near(ours, wanted, max(torch.finfo(theirs.dtype).eps, 5e-7) * 2)


def layout(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_near(actual, expected, tolerance):
    """`tolerance` is a fraction of the largest value."""
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * largest)
