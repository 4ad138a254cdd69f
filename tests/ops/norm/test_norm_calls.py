"""How the norm family treats settings and bad input."""

from functools import partial

import pytest
import torch
from torch.nn import LayerNorm

from mindspeed_rope import (
    ParametersInvalid,
    configure,
    gated_residual,
    gated_residual_norm,
    layernorm_scale_shift,
)
from mindspeed_rope.ops.norm import residual_norm, scale_shift_norm
from tests.ops.norm.norm_reference import adaln, check, fused, inputs, leaves, module, passes
from tests.reference import assert_rounded, assert_same_bits
from tests.targets import counting


def expression(x, weight, bias, scale, shift, eps):
    return module(x, weight, bias, eps)(x) * (1 + scale) + shift


def unfused(x, weight, bias, scale, shift, eps):
    return layernorm_scale_shift(module(x, weight, bias, eps), x, scale, shift, fused=False)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
def test_the_modules_eps_and_parameters_are_honoured(options):
    layernorm = LayerNorm(32, eps=0.5, **options)
    for parameter in layernorm.parameters():
        torch.nn.init.normal_(parameter)
    x, _, _, scale, shift = inputs((2, 3, 32))
    with counting() as calls:
        y = layernorm_scale_shift(layernorm, x, scale, shift)
    assert calls == {"numba": 1}
    assert_rounded(y, adaln(x.double(), layernorm.weight, layernorm.bias, scale, shift, 0.5))
    assert y.requires_grad == layernorm.elementwise_affine


@pytest.mark.parametrize("function", [scale_shift_norm, unfused])
def test_the_other_forms_agree(function):
    check(inputs((2, 3, 32), layouts=("BH", "BSH")), function=function)


def test_the_unfused_result_has_the_dtype_of_x():
    tensors = inputs((2, 3, 32), torch.bfloat16, affine="", other=torch.float32)
    assert unfused(*tensors, 1e-5).dtype == torch.bfloat16


@pytest.mark.parametrize("function", [fused, scale_shift_norm])
def test_eager_rounding_gives_the_bits_of_the_expression(function):
    tensors = inputs((2, 5, 64), torch.bfloat16, layouts=("B1H", "BSH"))
    grad = torch.randn_like(tensors[0])
    with configure(backend="numba", rounding="eager"):
        found = passes(function, tensors, grad)
    for name, expected in passes(expression, tensors, grad).items():
        assert_same_bits(found[name], expected)


def test_choosing_apex_leaves_this_operator_on_auto():
    with configure(backend="apex"), counting() as calls:
        check(inputs((2, 3, 32)))
    assert calls == {"numba": 2}


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize(
    ("hidden", "dtype", "reason"), [(16385, torch.float32, "16384"), (8, torch.float64, "float64")]
)
def test_beyond_a_kernels_limits_auto_uses_torch_and_a_name_raises(backend, hidden, dtype, reason):
    tensors = inputs((1, 2, hidden), dtype)
    with counting() as calls:
        check(tensors)
    assert calls == {"torch": 2}
    with configure(backend=backend), pytest.raises(ParametersInvalid, match=reason):
        fused(*tensors)


def test_backward_uses_the_back_end_of_its_forward_pass():
    with configure(backend="torch"):
        y = fused(*leaves(inputs((2, 3, 32))))
    with counting() as calls:
        y.sum().backward()
    assert calls == {"torch": 1}


@pytest.mark.parametrize("shift", ["BH", "BSH"])
def test_only_x_the_parameters_and_scale_are_saved(shift):
    tensors, saved = leaves(inputs((2, 3, 32), layouts=("BH", shift))), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fused(*tensors)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in tensors[:4]]


def test_a_residual_with_a_frozen_gate_saves_only_the_gate():
    (x, *_, branch, gate), saved = inputs((2, 3, 32), layouts=(None, None, "BH")), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gated_residual(*leaves([x, branch]), gate)
    assert [t.data_ptr() for t in saved] == [gate.data_ptr()]


@pytest.mark.parametrize("kind", ["layer", "rms", "none"])
def test_eager_rounding_gives_the_bits_of_a_residual_and_its_norm(kind):
    x, weight, _, scale, shift, branch, gate = inputs(
        (2, 5, 64), torch.bfloat16, layouts=("B1H",) * 3
    )
    residual = x + gate * branch
    with configure(rounding="eager"):
        if kind == "none":
            return assert_same_bits(gated_residual(x, branch, gate), residual)
        found = residual_norm(x, branch, gate, weight, None, scale, shift, 1e-6, kind)
    norm = module(x, weight, None, 1e-6, torch.nn.RMSNorm if kind == "rms" else LayerNorm)
    assert_same_bits(found[0], residual)
    assert_same_bits(found[1], norm(residual) * (1 + scale) + shift)


def _with(layernorm, **attributes):
    for name, value in attributes.items():
        setattr(layernorm, name, value)
    return layernorm


BAD = [
    ("layernorm", torch.nn.GroupNorm(2, 8), "layernorm is a GroupNorm"),
    ("layernorm", LayerNorm(6), r"normalized_shape \[6\]; it must be \[8\]"),
    ("layernorm", LayerNorm((3, 8)), r"normalized_shape \[3, 8\]"),
    ("layernorm", LayerNorm(8, device="meta"), "weight is on device meta"),
    ("layernorm", LayerNorm(8, eps=-1.0), "eps is -1.0"),
    ("layernorm", LayerNorm(8, eps=None), "eps is None"),
    ("layernorm", _with(LayerNorm(8), bias=LayerNorm(4).bias), r"bias has shape \[4\]"),
    ("x", [1.0], "x is a list"),
    ("x", torch.ones(2, 8), "x has shape .* 3 axes"),
    ("x", torch.ones(2, 3, 1, 8), "x has shape .* 3 axes"),
    ("x", torch.ones(2, 3, 8, dtype=torch.int32), "x has dtype torch.int32"),
    ("fused", 1, "fused is 1"),
    *(
        (name, value, f"{name} {message}")
        for name in ("scale", "shift")
        for value, message in [
            (1.0, "is a float"),
            (torch.ones(2, 8, device="meta"), "is on device meta"),
            (torch.ones(2, 8, dtype=torch.complex64), "has dtype"),
            *(
                (torch.ones(shape), "has shape")
                for shape in [(), (7,), (3, 8), (2, 1), (2, 2, 8), (2, 3, 7), (2, 1, 1, 8)]
            ),
        ]
    ),
]


@pytest.mark.parametrize(("name", "value", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input_is_named_fused_or_not(name, value, message):
    x, _, _, scale, shift = inputs((2, 3, 8))
    for flag in (True, False):
        given = {"layernorm": LayerNorm(8), "x": x, "scale": scale, "shift": shift, "fused": flag}
        with pytest.raises(ParametersInvalid, match=message):
            layernorm_scale_shift(**given | {name: value})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", None, "x is a NoneType"),
        ("x", torch.ones(6, 8), "x has shape .* 3 axes"),
        ("branch", None, "branch is a NoneType"),
        ("branch", torch.ones(2, 1, 8), r"branch has shape .* must be \[2, 3, 8\]"),
        ("branch", torch.ones(2, 3, 8, dtype=torch.int64), "branch has dtype"),
        ("gate", 0.5, "gate is a float"),
        ("gate", torch.ones(3, 8), "gate has shape"),
        ("gate", torch.ones(2, 8, device="meta"), "gate is on device meta"),
    ],
)
def test_a_bad_residual_is_named(name, value, message):
    given = {"x": torch.ones(2, 3, 8), "branch": torch.ones(2, 3, 8), "gate": torch.ones(2, 8)}
    with_module = [partial(gated_residual_norm, LayerNorm(8), fused=flag) for flag in (True, False)]
    for function in (gated_residual, residual_norm, *with_module):
        with pytest.raises(ParametersInvalid, match=message):
            function(**given | {name: value})


def test_an_unknown_kind_is_named():
    with pytest.raises(ParametersInvalid, match="kind is 'none'; it must be one of layer, rms"):
        scale_shift_norm(torch.ones(2, 3, 8), kind="none")
