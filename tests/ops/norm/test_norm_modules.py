"""Which modules are fused, and that every other one is called."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn import LayerNorm, RMSNorm
from torch.nn.modules import module as all_modules

from mindspeed_rope import gated_residual_norm, layernorm_scale_shift
from tests.ops.norm.norm_reference import inputs, module
from tests.reference import assert_rounded, assert_same_bits
from tests.targets import counting

COMPILED = [False, pytest.param(True, marks=pytest.mark.slow)]


def _entry(compiled):
    if not compiled:
        return layernorm_scale_shift
    torch.compiler.reset()
    return torch.compile(layernorm_scale_shift, backend="aot_eager", fullgraph=True)


def _assert_called(norm, compiled=False):
    x, _, _, scale, shift, branch, gate = inputs((2, 3, 32), layouts=("B1H",) * 3)
    with counting() as calls:
        y = _entry(compiled)(norm, x, scale, shift)
        residual, after = gated_residual_norm(norm, x, branch, gate, scale, shift)
    assert not calls
    assert_same_bits(y, norm(x) * (1 + scale) + shift)
    assert_same_bits(residual, x + gate * branch)
    assert_same_bits(after, norm(residual) * (1 + scale) + shift)


class Widening(LayerNorm):
    """As in Wan's own repository."""

    def forward(self, x):
        return super().forward(x.float()).type_as(x)


def _of_diffusers():
    from diffusers.models.normalization import FP32LayerNorm

    return FP32LayerNorm


@pytest.mark.parametrize("compiled", COMPILED)
@pytest.mark.parametrize(
    "find", [pytest.param(_of_diffusers, marks=pytest.mark.slow), lambda: Widening]
)
def test_a_subclass_that_only_widens_is_fused(find, compiled):
    x, weight, bias, scale, shift = inputs((2, 3, 32), torch.bfloat16, other=torch.float32)
    layernorm = module(x, weight, bias, kind=find())
    with counting() as calls:
        y = _entry(compiled)(layernorm, x, scale, shift)
    assert calls == {"numba": 1}
    assert_rounded(y, layernorm(x.float()) * (1 + scale[:, None]) + shift[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_rms_norm_without_eps_takes_torchs(dtype):
    norm, x = RMSNorm(32, dtype=dtype), (torch.randn(2, 3, 32) * 1e-3).to(dtype)
    with counting() as calls:
        y = layernorm_scale_shift(norm, x, None, None)
    assert calls == {"numba": 1}
    torch.testing.assert_close(y, norm(x), rtol=0.02, atol=1e-4)


def test_a_parametrized_weight_is_fused():
    norm, x = LayerNorm(32), torch.randn(2, 3, 32)
    torch.nn.utils.parametrize.register_parametrization(norm, "weight", torch.nn.Tanh())
    with counting() as calls:
        torch.testing.assert_close(layernorm_scale_shift(norm, x, None, None), norm(x))
    assert calls == {"numba": 1}


def _layer_norm(self, x, **changed):
    given = {"weight": self.weight, "bias": self.bias, "eps": self.eps}
    return F.layer_norm(x, self.normalized_shape, **given | changed)


FORWARDS = {
    "1 + weight": lambda s, x: F.layer_norm(x, s.normalized_shape, 1 + s.weight, s.bias, s.eps),
    "no bias": lambda s, x: F.layer_norm(x, s.normalized_shape, s.weight, None, s.eps),
    "own eps": lambda s, x: F.layer_norm(x, s.normalized_shape, s.weight, s.bias, 0.5),
    "default eps": lambda s, x: F.layer_norm(x, s.normalized_shape, s.weight, s.bias),
    "swapped": lambda s, x: F.layer_norm(x, s.normalized_shape, s.bias, s.weight, s.eps),
    "rms": lambda s, x: F.rms_norm(x, s.normalized_shape, s.weight, s.eps),
    "narrowed": lambda s, x: _layer_norm(s, x.bfloat16().float()),
    "by a flag": lambda s, x: _layer_norm(s, x, **{"eps": 0.5} if hasattr(s, "wide") else {}),
    "identity": lambda s, x: x,
}


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_class_is_not_trusted_for_its_name(forward):
    norm = type("FP32LayerNorm", (LayerNorm,), {"forward": FORWARDS[forward]})(32, eps=0.1)
    norm.wide = torch.nn.init.normal_(norm.bias) is not None
    _assert_called(norm)


@pytest.mark.parametrize("kind", [LayerNorm, Widening, RMSNorm])
def test_a_patched_forward_is_noticed_and_so_is_its_removal(kind, monkeypatch):
    norm, x, base = kind(32), torch.randn(2, 3, 32), RMSNorm if kind is RMSNorm else LayerNorm
    layernorm_scale_shift(norm, x, None, None)
    with monkeypatch.context() as patch:
        patch.setattr(base, "forward", lambda self, x, stock=base.forward: 2 * stock(self, x))
        _assert_called(norm)
    with counting() as calls:
        layernorm_scale_shift(norm, x, None, None)
    assert calls == {"numba": 1}


def test_a_patched_functional_is_noticed(monkeypatch):
    monkeypatch.setattr(F, "layer_norm", lambda *args, stock=F.layer_norm: 2 * stock(*args))
    _assert_called(LayerNorm(32))


@pytest.mark.parametrize("change", ["hook", "pre-hook", "forward", "call"])
@pytest.mark.parametrize("compiled", COMPILED)
def test_a_module_that_does_more_is_called(change, compiled):
    class Doubling(LayerNorm):
        def __call__(self, x):
            return 2 * self.forward(x)

    norm = Doubling(32) if change == "call" else LayerNorm(32)
    if change == "hook":
        norm.register_forward_hook(lambda _, args, y: y + 1)
    elif change == "pre-hook":
        norm.register_forward_pre_hook(lambda _, args: args[0].abs())
    elif change == "forward":
        norm.forward = torch.tanh
    _assert_called(norm, compiled)


def test_global_hooks_run():
    with all_modules.register_module_forward_hook(lambda _, args, y: y + 1):
        _assert_called(LayerNorm(32))
    with all_modules.register_module_forward_pre_hook(lambda _, args: args[0].abs()):
        _assert_called(RMSNorm(32))


def test_a_backward_hook_on_the_module_runs():
    layernorm, (x, _, _, scale, shift) = LayerNorm(32), inputs((2, 3, 32))
    layernorm.register_full_backward_hook(lambda _, given, __: (given[0] * 0,))
    y = layernorm_scale_shift(layernorm, x.requires_grad_(), scale, shift)
    assert not torch.autograd.grad(y, x, torch.randn_like(y))[0].any()
