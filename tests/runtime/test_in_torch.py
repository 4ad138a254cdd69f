"""The public functions under torch's modes and compiler, and without Megatron."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mindspeed_rope import (
    configure,
    gated_residual,
    layernorm_scale_shift,
    qk_norm_rope,
    rotary_mul,
    rotary_mul_backward,
    rotary_position_embedding,
)
from tests.ops.norm.norm_reference import inputs, leaves
from tests.reference import assert_same_bits
from tests.targets import counting


def _rotary(tokens, *table):
    shapes = (2, tokens, 4, 64), (*table, 64), (*table, 64)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def _qk_norm(tokens):
    q, k, cos, sin = _rotary(tokens, 1)[0], *_rotary(tokens, tokens, 1)
    return [q, k, cos.detach(), sin.detach(), *(torch.rand(64).requires_grad_() for _ in range(2))]


def _norm(tokens, scale, shift, layernorm):
    x, _, _, scale, shift = leaves(inputs((2, tokens, 48), layouts=(scale, shift)))
    return [layernorm, x, scale, shift]


_AFFINE, _PLAIN = torch.nn.LayerNorm(48), torch.nn.LayerNorm(48, 1e-6, elementwise_affine=False)

# A function, and its arguments for a number of tokens.
CALLS = {
    "embedding": (rotary_position_embedding, lambda n: [*_rotary(n, n), "rotated_interleaved"]),
    "rotary_mul": (rotary_mul, lambda n: _rotary(n, 2, n, 1)),
    "rotary_mul_backward": (rotary_mul_backward, lambda n: _rotary(n, 1)[:1] + _rotary(n, n, 1)),
    "qk_norm_rope": (qk_norm_rope, _qk_norm),
    "norm": (layernorm_scale_shift, lambda n: _norm(n, "BH", "B1H", _AFFINE)),
    "norm-per-token": (layernorm_scale_shift, lambda n: _norm(n, "BSH", "BSH", _PLAIN)),
}
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def outputs(function, arguments):
    found = function(*arguments)
    return list(found) if isinstance(found, tuple) else [found]


def passes(function, arguments):
    """The outputs, and every input's gradient from the same random ones each time."""
    results, tensors = outputs(function, arguments), []
    for argument in arguments:
        if isinstance(argument, torch.nn.Module):
            tensors += argument.parameters()
        elif isinstance(argument, torch.Tensor) and argument.requires_grad:
            tensors.append(argument)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(result.shape, generator=generator) for result in results]
    return results + list(torch.autograd.grad(results, tensors, grads))


def assert_all_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_same_bits(a, b)


@each_call
def test_autocast_changes_nothing(name):
    function, make = CALLS[name]
    arguments = make(5)
    with torch.autocast("cpu", torch.bfloat16):
        found = passes(function, arguments)
    assert_all_same(found, passes(function, arguments))


@each_call
def test_inference_mode(name):
    function, make = CALLS[name]
    with torch.inference_mode(), counting() as calls:
        arguments = [a.detach() if isinstance(a, torch.Tensor) else a for a in make(5)]
        found = outputs(function, arguments)
    assert list(calls) == ["numba"] and not any(result.requires_grad for result in found)
    with torch.no_grad():
        copies = [a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
        assert_all_same(found, outputs(function, copies))


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    function, make = CALLS[name]
    arguments = make(5)
    tensors = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    results = outputs(lambda *a: checkpoint(function, *a, use_reentrant=reentrant), arguments)
    grads = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, grads)
    expected = torch.autograd.grad(outputs(function, arguments), tensors, grads)
    assert_all_same([tensor.grad for tensor in tensors], expected)


@each_call
def test_one_dynamic_graph_serves_every_length(name):
    function, make = CALLS[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (16, 17, 33):
        arguments = make(tokens)
        with torch._dynamo.config.patch(error_on_recompile=tokens > 16), counting() as calls:
            found = passes(compiled, arguments)
        assert list(calls) == ["numba"]
        torch.testing.assert_close(found, passes(function, arguments))


def _unfused_and_fused(layernorm, x, cos, sin, weight):
    x = gated_residual(x, layernorm_scale_shift(layernorm, x, x, x), x).unflatten(2, (2, 24))
    x = rotary_position_embedding(x, cos, sin, fused=False)
    return qk_norm_rope(x, rotary_mul(x, cos[:, None], sin[:, None]), cos[0], sin[0], weight)


@pytest.mark.parametrize("rounding", ["once", "eager"])
def test_the_plain_formula_and_eager_rounding_compile_into_one_graph(rounding):
    compiled = torch.compile(_unfused_and_fused, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (16, 17):
        x, weight = leaves([torch.randn(3, tokens, 48), torch.rand(24)])
        arguments = _AFFINE, x, *torch.randn(2, tokens, 24), weight
        with (
            configure(backend="torch", rounding=rounding),
            torch._dynamo.config.patch(error_on_recompile=tokens > 16),
        ):
            found, expected = (passes(f, arguments) for f in (compiled, _unfused_and_fused))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_inductor_compiles_a_block_that_uses_both_operators():
    def block(layernorm, x, scale, shift, cos, sin):
        hidden = layernorm_scale_shift(layernorm, x, scale, shift)
        return rotary_position_embedding(hidden.unflatten(2, (4, 64)), cos, sin)

    compiled, layernorm = (
        torch.compile(block, fullgraph=True, dynamic=True),
        torch.nn.LayerNorm(256),
    )
    for tokens in (16, 17, 33):
        x, _, _, scale, shift = leaves(inputs((2, tokens, 256)))
        arguments = layernorm, x, scale, shift, *_rotary(tokens, tokens)[1:]
        with counting() as calls:
            found = passes(compiled, arguments)
        assert calls == {"numba": 5}
        assert_all_same(found, passes(block, arguments))


@pytest.mark.parametrize("name", ["embedding", "norm"])
def test_the_output_may_be_changed_in_place(name):
    function, make = CALLS[name]
    arguments = make(5)
    found = passes(lambda *a: function(*a).mul_(2), arguments)
    assert_all_same(found, passes(lambda *a: function(*a) * 2, arguments))


@pytest.mark.parametrize("name", ["rotary_mul", "norm"])
def test_forward_mode_gives_the_tangent(name):
    function, make = CALLS[name]
    first, second, *rest = make(5)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        direction = torch.randn_like(second)
        y = function(first, torch.autograd.forward_ad.make_dual(second, direction), *rest)
        tangent = torch.autograd.forward_ad.unpack_dual(y).tangent
    ahead, behind = (function(first, second + step * direction, *rest) for step in (0.01, -0.01))
    torch.testing.assert_close(tangent, (ahead - behind) / 0.02, atol=1e-2, rtol=1e-2)


class _Operators(TorchDispatchMode):
    """Collects the calls to our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mindspeed_rope":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["rotary_mul", "qk_norm_rope", "norm"])
def test_the_operators_of_both_passes_pass_opcheck(name):
    function, make = CALLS[name]
    with _Operators() as seen:
        passes(function, make(3))
    assert len(seen.calls) >= 2
    for index, (operator, args) in enumerate(seen.calls):
        args = [
            a.detach().requires_grad_(a.requires_grad and not index) if torch.is_tensor(a) else a
            for a in args
        ]
        torch.library.opcheck(operator, args)


class _Model(torch.nn.Module):
    def __init__(self, function, arguments):
        super().__init__()
        self.function, self.gain = function, torch.nn.Parameter(torch.tensor(1.5))
        self.parts = torch.nn.ModuleList(a for a in arguments if isinstance(a, torch.nn.Module))
        self.rest = [a for a in arguments if isinstance(a, str)]

    def forward(self, x, *tensors):
        return self.function(*self.parts, x * self.gain, *tensors, *self.rest)


@pytest.mark.parametrize("name", ["embedding", "qk_norm_rope", "norm"])
def test_a_decomposed_export_keeps_the_kernel_and_the_gradients(name):
    function, make = CALLS[name]
    arguments = make(5)
    model, tensors = (
        _Model(function, arguments),
        [a.detach() for a in arguments if torch.is_tensor(a)],
    )
    exported = torch.export.export(model, tuple(tensors)).run_decompositions().module()
    grads = []
    for module in (model, exported):
        with counting() as calls:
            loss = sum(y.sin().sum() for y in outputs(module, tensors))
            grads.append(torch.autograd.grad(loss, module.gain))
        assert calls == {"numba": 2}
    torch.testing.assert_close(*grads)


_USE_ALL = """
import sys, torch, mindspeed_rope as ops

x, table = torch.randn(2, 5, 4, 64, requires_grad=True), torch.randn(5, 64)
y = ops.rotary_mul(ops.rotary_position_embedding(x, table, table), table[0], table[1])
ops.rotary_mul_backward(y, x, table[0], table[1])
ops.layernorm_scale_shift(torch.nn.LayerNorm(64), y[0], table, table).sum().backward()
print(list(ops.call_counts()), [name for name in sys.modules if name.startswith("megatron")])
"""


def test_using_them_imports_nothing_of_megatron():
    assert subprocess.check_output([sys.executable, "-c", _USE_ALL], text=True) == "['numba'] []\n"
