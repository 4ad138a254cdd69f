"""The choice of back end, and tensors and callers that must not reach a kernel directly."""

import logging
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from mindspeed_rope import ParametersInvalid, configure, qk_norm_rope, rotary_mul
from mindspeed_rope.ops.rope import Packed, Rotation, rotate
from mindspeed_rope.runtime import backends, plans
from mindspeed_rope.runtime.operation import BuildFailed
from tests import reference
from tests.reference import assert_rounded
from tests.targets import counting

X, COS, SIN = torch.randn(4, 1, 2, 24), *torch.randn(2, 4, 1, 1, 24)


def rotated(x):
    return rotary_mul(x, COS, SIN)


def exact(x):
    return reference.rotate(x, COS, SIN)


@pytest.fixture
def warnings(caplog):
    """What is logged, with no plan or warning left over from another test."""
    plans.forget()
    plans.warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        yield caplog
    plans.forget()


def test_a_fall_back_is_logged_once_with_its_reason_and_a_named_back_end_raises(warnings):
    x, cos, sin = X.double(), COS.double(), SIN.double()
    with counting() as calls:
        for tokens in (2, 3, 4):
            assert_rounded(rotary_mul(x[:tokens], cos[:tokens], sin[:tokens]), exact(x)[:tokens])
    assert calls == {"torch": 3}
    assert len(warnings.messages) == 1 and "float64" in warnings.text
    with configure(backend="numba"), pytest.raises(ParametersInvalid, match="float64"):
        rotary_mul(x, cos, sin)


@pytest.mark.parametrize("step", ["plan", "bind", "launch"])
def test_a_failed_build_falls_back_once_and_for_all(step, warnings, monkeypatch):
    attempts = []

    def fail(*_):
        attempts.append(step)
        raise (BuildFailed if step == "launch" else EOFError)("the compiler broke")

    plan = {"plan": fail, "bind": lambda _: fail, "launch": lambda _: lambda _: fail}[step]
    monkeypatch.setattr(backends.load("numba"), "plan_rope", plan)
    with counting() as calls:
        for batch in (1, 2, 2):
            x = X.repeat(1, batch, 1, 1).requires_grad_()
            assert_rounded(rotated(x), exact(x))
    assert calls == {"torch": 3} and len(attempts) == len(warnings.messages) == 1
    assert "the compiler broke" in warnings.text
    with configure(backend="numba"), pytest.raises(ParametersInvalid, match="the compiler broke"):
        rotated(X)


def test_a_new_token_count_is_no_plan_miss(warnings):
    for tokens in (1, 2, 7, 217):
        x, angles = torch.randn(tokens, 3, 24, requires_grad=True), torch.randn(tokens, 1, 1, 24)
        offsets = torch.tensor([0, *range(1, tokens, 5), tokens])
        for positions in (None, Packed(offsets, max_seqlen=tokens)):
            rotate(x, (angles,), Rotation(cos_scale=tokens), positions).sum().backward()
        assert len(plans._plans) == 4


@pytest.mark.parametrize("freed", ["q", "cos", "weight"])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("left", [0, 16])
def test_freed_memory_is_an_error(freed, when, left):
    # Slices, since their addresses are not 0 once the memory has gone.
    whole = {
        "q": torch.randn(5, 1, 2, 24),
        "cos": torch.randn(5, 1, 1, 24),
        "weight": torch.randn(25),
    }
    q, cos, weight = (tensor[1:].requires_grad_(name != "cos") for name, tensor in whole.items())
    y, _ = qk_norm_rope(q, X, cos, SIN, weight)
    whole[freed].untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="freed or offloaded"):
        qk_norm_rope(q, X, cos, SIN, weight) if when == "forward" else y.sum().backward()


def test_a_saved_tensor_hook_that_changes_the_dtype():
    x = X.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda saved: saved):
        y, (normalized, _) = rotated(x), qk_norm_rope(x, x, COS, SIN, torch.ones(24))
    expected = torch.autograd.grad(
        reference.rotate(x, COS.bfloat16(), SIN.bfloat16()), x, X.double()
    )
    assert_rounded(torch.autograd.grad(y, x, X)[0], expected[0])
    with pytest.raises(ParametersInvalid, match="saved-tensor hook"):
        normalized.sum().backward()


def test_a_table_made_under_inference_mode_can_be_trained_with():
    with torch.inference_mode():
        cos, sin = COS.clone(), SIN.clone()
    x = X.clone().requires_grad_()
    found, expected = (
        torch.autograd.grad(y.sum(), x)[0] for y in (rotary_mul(x, cos, sin), exact(x))
    )
    assert_rounded(found, expected)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_batched_gradients(mode):
    x, grads = X.clone().requires_grad_(), torch.randn(3, *X.shape)
    y, _ = qk_norm_rope(x, X, COS, SIN, torch.rand(24), rotary_mode=mode)
    each = [torch.autograd.grad(y, x, grad, retain_graph=True)[0] for grad in grads]
    (found,) = torch.autograd.grad(y, x, grads, is_grads_batched=True)
    torch.testing.assert_close(found, torch.stack(each))


def test_batched_gradients_of_a_learned_table_after_a_norm():
    cos, grads = COS.clone().requires_grad_(), torch.randn(3, *X.shape)
    with configure(backend="torch"):
        y, _ = qk_norm_rope(X, X, cos, SIN, torch.rand(24))
    each = [torch.autograd.grad(y, cos, grad, retain_graph=True)[0] for grad in grads]
    (found,) = torch.autograd.grad(y, cos, grads, is_grads_batched=True)
    torch.testing.assert_close(found, torch.stack(each))


def test_a_dtensor_sharded_over_heads():
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        x = distribute_tensor(X, mesh, [Shard(2)]).requires_grad_()
        tables = [distribute_tensor(table, mesh, [Replicate()]) for table in (COS, SIN)]
        y = rotary_mul(x, *tables)
        y.sum().backward()
        assert y.placements == (Shard(2),)
        compiled = torch.compile(rotary_mul, fullgraph=True, backend="aot_eager")
        assert_rounded(compiled(x, *tables).full_tensor(), exact(X))
        assert_rounded(y.full_tensor(), exact(X))
        assert_rounded(x.grad.full_tensor(), torch.func.grad(lambda x: exact(x).sum())(X))
    finally:
        dist.destroy_process_group()
        torch.compiler.reset()


def test_five_axes_round_their_table_gradients_once():
    x, grad = torch.randn(2, 9, 7, 4, 3, 24).bfloat16()
    cos, sin = (table[:, 0].bfloat16().requires_grad_() for table in (COS, SIN))
    found = torch.autograd.grad(rotary_mul(x, cos, sin), (cos, sin), grad)
    doubles = [table.detach().double().requires_grad_() for table in (cos, sin)]
    expected = torch.autograd.grad(reference.rotate(x, *doubles), doubles, grad.double())
    for table_grad, want in zip(found, expected, strict=True):
        assert_rounded(table_grad, want, terms=200)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["fx", "jit"])
def test_a_trace_holds_the_rotation(trace):
    traced = trace(lambda x: rotated(x), torch.zeros_like(X))
    assert_rounded(traced(X), exact(X))


def test_fake_and_meta_tensors_reach_no_kernel():
    with counting() as calls, FakeTensorMode() as mode:
        assert rotary_mul(*map(mode.from_tensor, (X, COS, SIN))).shape == X.shape
    assert calls == {}
    assert rotary_mul(*(tensor.to("meta") for tensor in (X, COS, SIN))).is_meta


def test_a_lazily_negated_view_keeps_its_sign():
    assert_rounded(rotated(torch.complex(X, X).conj().imag), exact(-X))


def test_forward_mode_and_torch_func():
    with forward_ad.dual_level():
        assert_rounded(
            forward_ad.unpack_dual(rotated(forward_ad.make_dual(X, X))).tangent, exact(X)
        )
    for transform in (torch.func.functionalize, torch.vmap):
        assert_rounded(transform(rotated)(X[None])[0], exact(X))
    found, expected = (torch.func.grad(lambda x, f=f: f(x).sum())(X) for f in (rotated, exact))
    assert_rounded(found, expected)


# Torch needs its own names, so each is gone only while the package binds them.
_WITHOUT_PRIVATE_NAMES = """
import importlib, re, sys, torch
from pathlib import Path
from torch.autograd import forward_ad
from tests import reference

source = Path(importlib.util.find_spec("mindspeed_rope.runtime.torch_private").origin).read_text()
owners = torch._C, torch.autograd, forward_ad, torch.nn.modules.module
words = set(re.findall(r"\\b_[A-Za-z]\\w+", source))
names = [(owner, name) for name in words for owner in owners if name in vars(owner)]
assert len(names) >= 7, names
x, cos, sin = torch.randn(3, 4, 2, 24)
x.requires_grad_()
expected = reference.rotate(x, cos, sin)
for owner, name in names:
    sys.modules["mindspeed_rope.runtime.execution"]._library._destroy()
    for module in [m for m in sys.modules if re.match(r"mindspeed_rope(?!.backends.numba.)", m)]:
        del sys.modules[module]
    value = getattr(owner, name)
    delattr(owner, name)
    package = importlib.import_module("mindspeed_rope")
    setattr(owner, name, value)
    y = package.rotary_mul(x, cos, sin)
    reference.assert_rounded(y, expected)
    grads = [torch.autograd.grad(t.sum(), x, retain_graph=True)[0] for t in (y, expected)]
    reference.assert_rounded(*grads)
    norm = torch.nn.LayerNorm(24)
    modulated = package.layernorm_scale_shift(norm, x, cos, sin)
    torch.testing.assert_close(modulated, norm(x) * (1 + cos) + sin)
"""


@pytest.mark.slow
def test_each_private_name_of_torch_may_be_missing():
    subprocess.run([sys.executable, "-c", _WITHOUT_PRIVATE_NAMES], check=True)
