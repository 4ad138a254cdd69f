"""`configure`, the choice of back end, and callers that must not reach a kernel directly."""

import logging

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from mindspeed_rope import ParametersInvalid, configure
from mindspeed_rope.backends.call import Rotation
from mindspeed_rope.ops import dispatch
from mindspeed_rope.ops.rotation import rotate
from mindspeed_rope.ops.settings import current
from tests import reference
from tests.targets import counting

X, ANGLES = torch.randn(4, 1, 2, 24), torch.randn(4, 1, 1, 24)


def turn(x, angles=ANGLES):
    return rotate(x, (angles,), Rotation())


def test_a_plain_call_lasts_and_a_block_restores():
    with configure():
        configure(backend="torch")
        with pytest.raises(KeyError), configure(rounding="eager"):
            assert (current.backend, current.rounding) == ("torch", "eager")
            raise KeyError
        assert (current.backend, current.rounding) == ("torch", "once")
    assert current.backend == "auto"


def test_a_bad_value_changes_nothing():
    with pytest.raises(ParametersInvalid, match="rounding is 'twice'; it must be one of once, e"):
        configure(backend="torch", rounding="twice")
    assert current.backend == "auto"


def test_backward_uses_the_settings_of_its_forward():
    x = X.clone().requires_grad_()
    with counting() as calls:
        with configure(backend="torch"):
            y = turn(x)
        y.sum().backward()
    assert calls == {"torch": 2}


def test_a_fall_back_is_logged_once_with_its_reason_and_a_named_back_end_raises(caplog):
    x, angles = torch.randn(2, 1, 1, 514), torch.randn(2, 1, 1, 514)
    dispatch._log_once.cache_clear()
    with caplog.at_level(logging.WARNING), counting() as calls:
        for _ in range(3):
            reference.assert_rounded(turn(x, angles), reference.rotate_by(x, angles))
    assert calls == {"torch": 3}
    assert len(caplog.messages) == 1 and "at most 512 channels" in caplog.text
    with configure(backend="numba"), pytest.raises(ParametersInvalid, match="at most 512"):
        turn(x, angles)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["fx", "jit"])
def test_a_trace_holds_the_rotation(trace):
    traced = trace(lambda x: turn(x), torch.zeros_like(X))
    reference.assert_rounded(traced(X), reference.rotate_by(X, ANGLES))


def test_fake_and_meta_tensors_reach_no_kernel():
    with counting() as calls, FakeTensorMode() as mode:
        assert turn(mode.from_tensor(X), mode.from_tensor(ANGLES)).shape == X.shape
    assert calls == {}
    assert turn(X.to("meta"), ANGLES.to("meta")).is_meta


def test_a_lazily_negated_view_keeps_its_sign():
    negated = torch.complex(X, X).conj().imag
    reference.assert_rounded(turn(negated), reference.rotate_by(-X, ANGLES))


def test_a_forward_mode_tangent_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        turn(forward_ad.make_dual(X, X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.vmap])
def test_torch_func_is_right_or_raises(transform):
    reference.assert_rounded(transform(turn)(X[None])[0], reference.rotate_by(X, ANGLES))
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: turn(x).sum())(X)
