"""`configure`, across threads and recomputation."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mindspeed_rope import ParametersInvalid, configure, rotary_mul
from mindspeed_rope.runtime import settings
from mindspeed_rope.runtime.settings import current
from tests.reference import assert_same_bits
from tests.targets import counting

X, COS, SIN = torch.randn(4, 1, 2, 24), *torch.randn(2, 4, 1, 1, 24)
either_checkpoint = pytest.mark.parametrize("reentrant", [False, True])


def test_a_plain_call_lasts_and_a_block_restores():
    with configure():
        configure(backend="torch")
        with pytest.raises(KeyError), configure(rounding="eager"):
            assert current() == ("torch", "eager")
            raise KeyError
        assert current() == ("torch", "once")
    assert current() == ("auto", "once")


def test_a_bad_value_changes_nothing():
    with pytest.raises(ParametersInvalid, match="rounding is 'twice'; it must be one of once, e"):
        configure(backend="torch", rounding="twice")
    assert current().backend == "auto"


def test_plain_calls_do_not_pile_up():
    before = len(settings._calls)
    for _ in range(100):
        configure(rounding="eager")
        configure(backend="auto", rounding="once")
    assert len(settings._calls) <= before + 2 and current() == ("auto", "once")


def test_a_block_reaches_the_threads_that_have_none():
    with ThreadPoolExecutor(1) as pool:
        with configure(rounding="eager"):
            assert pool.submit(current).result().rounding == "eager"
        assert pool.submit(current).result().rounding == "once"


def test_overlapping_blocks_of_two_threads_keep_their_own_settings_and_end_cleanly():
    entered, ended = threading.Event(), threading.Event()

    def other():
        with configure(backend="numba"):
            entered.set()
            assert ended.wait(60)
            return current().backend

    with ThreadPoolExecutor(1) as pool:
        with configure(backend="torch"):
            theirs = pool.submit(other)
            assert entered.wait(60)
            mine = current().backend
        ended.set()
        assert (mine, theirs.result()) == ("torch", "numba")
        assert current() == pool.submit(current).result() == ("auto", "once")


def test_backward_uses_the_settings_of_its_forward():
    x = X.clone().requires_grad_()
    with counting() as calls:
        with configure(backend="torch"):
            y = rotary_mul(x, COS, SIN)
        y.sum().backward()
    assert calls == {"torch": 2}


def gradient(function, forward=nullcontext, backward=nullcontext):
    x = X.bfloat16().requires_grad_()
    with counting() as calls:
        with forward():
            y = function(x)
        with backward():
            y.backward(X.bfloat16())
    return x.grad, set(calls)


def eager_torch():
    return configure(backend="torch", rounding="eager")


def block(x):
    return rotary_mul(x.sin(), COS, SIN).sin()


@either_checkpoint
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_recomputation_uses_the_settings_of_its_forward(reentrant, during):
    expected, backends = gradient(block, **{during: eager_torch})
    found = gradient(
        lambda x: checkpoint(block, x, use_reentrant=reentrant), **{during: eager_torch}
    )
    assert_same_bits(found[0], expected)
    assert found[1] == backends == {"torch" if during == "forward" else "numba"}


@either_checkpoint
def test_a_block_inside_a_checkpointed_function(reentrant):
    def mixed(x):
        x = block(x)
        with eager_torch():
            return block(x)

    found, _ = gradient(lambda x: checkpoint(mixed, x, use_reentrant=reentrant))
    assert_same_bits(found, gradient(mixed)[0])
