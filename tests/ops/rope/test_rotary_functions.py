"""`rotary_position_embedding`, `rotary_mul` and `rotary_mul_backward` against float64 and peers."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_rope import (
    ParametersInvalid,
    rotary_mul,
    rotary_mul_backward,
    rotary_position_embedding,
)
from tests import reference
from tests.reference import assert_rounded, assert_same_bits
from tests.targets import counting

ORDERS = ("half", "interleaved")
MUL_MODES = dict(zip(ORDERS, ("half", "interleave"), strict=True))
SIZES = {"B": 2, "S": 5, "N": 3, "D": 64, "1": 1}

# x, the tables as given, and the tables as they broadcast
LAYOUTS = [
    ("BNSD", "SD", "11SD"),
    ("BNSD", "11SD", "11SD"),
    ("BNSD", "B1SD", "B1SD"),
    ("BSND", "SD", "1S1D"),
    ("BSND", "1S1D", "1S1D"),
    ("BSND", "BS1D", "BS1D"),
    ("SBND", "S11D", "S11D"),
    ("SBND", "SB1D", "SB1D"),
    ("SND", "SD", "S1D"),
    ("SND", "S1D", "S1D"),
    ("SND", "1S1D", "S1D"),
    ("NSD", "SD", "1SD"),
]


def sized(axes):
    return [SIZES[axis] for axis in axes]


def random(x, cos, sin=None, dtype=torch.float32, table_dtype=torch.float32, device="cpu"):
    """x, and tables whose paired entries differ, from their shapes."""
    tables = (torch.rand(shape) * 2 - 1 for shape in (cos, sin or cos))
    return [torch.randn(x).to(device, dtype), *(t.to(device, table_dtype) for t in tables)]


def expected_passes(tensors, grad, order):
    exact = [t.detach().cpu().double().requires_grad_() for t in tensors]
    y = reference.rotate(*exact, order)
    return y, *torch.autograd.grad(y, exact, grad.cpu().double())


def compare(found, expected, like, roundings=1):
    for value, exact, tensor in zip(found, expected, like, strict=True):
        assert value.dtype == tensor.dtype
        terms = like[0].numel() // max(value.numel(), 1)
        assert_rounded(value, exact.view_as(value), roundings, terms)


def check(function, tensors, order, roundings=1, broadcast=None):
    """Both passes. `broadcast` is the tables' shape as the reference must see it."""
    tensors = [t.detach().requires_grad_() for t in tensors]
    y = function(*tensors)
    grad = torch.randn_like(y)
    seen = [tensors[0], *(t.view(broadcast or t.shape) for t in tensors[1:])]
    found = y, *torch.autograd.grad(y, tensors, grad)
    assert y.shape == tensors[0].shape and y.is_contiguous()
    compare(found, expected_passes(seen, grad, order), [tensors[0], *tensors], roundings)


def embedding(order, head_first=False, fused=True):
    return lambda *t: rotary_position_embedding(*t, f"rotated_{order}", head_first, fused)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
def test_every_layout_on_every_back_end(target, layout, order):
    x, given, broadcast = map(sized, layout)
    tensors, function = random(x, given, device=target.device), embedding(order, "NS" in layout[0])
    with counting() as calls:
        check(function, tensors, order, target.roundings, broadcast)
    assert list(calls) == [target.backend]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
def test_the_unfused_formula_runs_no_kernel(layout, order):
    x, given, broadcast = map(sized, layout)
    function = embedding(order, "NS" in layout[0], fused=False)
    with counting() as calls:
        check(function, random(x, given, dtype=torch.bfloat16), order, broadcast=broadcast)
    assert not calls


@pytest.mark.parametrize(
    ("dtype", "table_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float64),
        (torch.float64, torch.float32),
    ],
)
def test_tables_of_any_float_dtype(dtype, table_dtype):
    x, cos, sin = random(sized("BSND"), sized("SD"), dtype=dtype, table_dtype=table_dtype)
    y = rotary_position_embedding(x, cos, sin)
    assert y.dtype == dtype
    assert_rounded(y, reference.rotate(x, cos[:, None], sin[:, None]))


def test_fp32_tables_are_not_narrowed_for_a_bf16_input():
    x, cos, sin = random((1, 2048, 4, 64), (2048, 64), dtype=torch.bfloat16)
    with counting() as calls:
        y = rotary_position_embedding(x, cos, sin)
    assert y.dtype == torch.bfloat16 and calls == {"numba": 1}
    assert_rounded(y, reference.rotate(x, cos[:, None], sin[:, None]))


def test_three_axes_equal_a_batch_of_one():
    x, cos, sin = random((16, 4, 64), (16, 64))
    batched = rotary_position_embedding(x[None], cos, sin)
    assert_same_bits(rotary_position_embedding(x, cos, sin), batched[0])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("x", "cos", "sin"),
    [
        ("BSND", "1S1D", "BSND"),
        ("BNSD", "SD", "1N1D"),
        ("BSND", "D", "B11D"),
        ("SND", "S1D", "ND"),
        ("SD", "SD", "1D"),
        ("D", "D", "D"),
        ("BBSND", "B1S1D", "S1D"),
    ],
)
def test_rotary_mul_and_its_backward_with_any_broadcast(target, order, x, cos, sin):
    tensors = random(sized(x), sized(cos), sized(sin), device=target.device)
    check(lambda *t: rotary_mul(*t, MUL_MODES[order]), tensors, order, target.roundings)
    grad = torch.randn_like(tensors[0])
    with counting() as calls:
        found = rotary_mul_backward(grad, *tensors, MUL_MODES[order])
    assert list(calls) == [target.backend]
    assert [value.shape for value in found] == [tensor.shape for tensor in tensors]
    compare(found, expected_passes(tensors, grad, order)[1:], tensors, target.roundings)


@pytest.mark.parametrize(("size", "order"), [(2, "half"), (6, "interleaved"), (1026, "half")])
def test_any_even_head_size(size, order):
    check(lambda *t: rotary_mul(*t, MUL_MODES[order]), random((2, 3, size), (3, size)), order)


@settings(max_examples=25)
@given(data=st.data())
def test_any_broadcast_and_order_in_memory(data):
    torch.manual_seed(0)
    shape = data.draw(st.lists(st.integers(1, 4), max_size=4))
    order = data.draw(st.sampled_from(ORDERS))

    def table():
        kept = shape[data.draw(st.integers(0, len(shape))) :]
        return [*(n if data.draw(st.booleans()) else 1 for n in kept), 64]

    def shuffled(tensor):
        axes = data.draw(st.permutations(range(tensor.dim())))
        return torch.empty_permuted(tensor.shape, axes).copy_(tensor)

    tensors = map(shuffled, random([*shape, 64], table(), table()))
    check(lambda *t: rotary_mul(*t, MUL_MODES[order]), tensors, order)


@pytest.mark.parametrize("learned", [1, 2], ids=["cos", "sin"])
def test_a_table_that_alone_needs_a_gradient_gets_it(learned):
    tensors = random(sized("BSND"), sized("1S1D"))
    tensors[learned].requires_grad_()
    grad = torch.randn_like(tensors[0])
    expected = expected_passes(tensors, grad, "half")[1:]
    rotary_mul(*tensors).backward(grad)
    assert_rounded(tensors[learned].grad, expected[learned], terms=6)
    compare(rotary_mul_backward(grad, *tensors), expected, tensors)


def test_long_sums_of_table_gradients_run_in_fp32():
    tensors = random((8, 2, 512, 64), (1, 2, 1, 64), None, torch.bfloat16, torch.bfloat16)
    grad = tensors[0].abs_().clone()
    found = rotary_mul_backward(grad, *tensors)
    compare(found, expected_passes(tensors, grad, "half")[1:], tensors)


@pytest.mark.parametrize("mode", MUL_MODES.values())
def test_second_derivatives(mode):
    tensors = [t.double().requires_grad_() for t in random((2, 3, 4), (3, 4), (2, 1, 4))]
    assert torch.autograd.gradgradcheck(lambda *t: rotary_mul(*t, mode), tensors)
    grad = torch.randn_like(tensors[0], requires_grad=True)
    assert torch.autograd.gradcheck(lambda *t: rotary_mul_backward(*t, mode), [grad, *tensors])


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("order", ORDERS)
def test_empty_input(axis, order):
    shape = [0 if i == axis else n for i, n in enumerate((2, 5, 3, 8))]
    tensors = [t.requires_grad_() for t in random(shape, (1, shape[1], 1, shape[3]))]
    for function in (embedding(order), embedding(order, fused=False), rotary_mul):
        y = function(*tensors)
        assert y.shape == tensors[0].shape
        for grads in (torch.autograd.grad(y.sum(), tensors), rotary_mul_backward(y, *tensors)):
            for grad, tensor in zip(grads, tensors, strict=True):
                assert torch.equal(grad, torch.zeros_like(tensor))


@pytest.mark.parametrize(("order", "unbind"), [("interleaved", -1), ("half", -2)])
@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_matches_diffusers(order, unbind, layout, dtype):
    from diffusers.models.embeddings import apply_rotary_emb

    x, cos, sin = random(sized(layout), sized("SD"), dtype=dtype)
    x.requires_grad_()
    ours = embedding(order, layout == "BNSD")(x, cos, sin)
    options = {"use_real_unbind_dim": unbind, "sequence_dim": layout.index("S")}
    torch.testing.assert_close(ours, apply_rotary_emb(x, (cos, sin), **options))
    grad, wide = torch.randn_like(x), x.detach().float().requires_grad_()
    (expected,) = torch.autograd.grad(apply_rotary_emb(wide, (cos, sin), **options), wide, grad)
    torch.testing.assert_close(torch.autograd.grad(ours, x, grad)[0], expected.to(dtype))


@pytest.mark.parametrize(("layout", "axis"), [("BNSD", 1), ("BSND", 2)])
def test_it_matches_transformers(layout, axis):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    tensors = x, cos, sin = [t.requires_grad_() for t in random(sized(layout), sized("BSD"))]
    tables, grad = (cos.unsqueeze(axis), sin.unsqueeze(axis)), torch.randn_like(x)
    theirs, _ = apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=axis)
    expected = theirs, *torch.autograd.grad(theirs, tensors, grad)
    for function in (rotary_mul, embedding("half", axis == 1)):
        y = function(x, *tables)
        torch.testing.assert_close((y, *torch.autograd.grad(y, tensors, grad)), expected)


def _arguments(function):
    x, cos, sin = random((2, 5, 3, 8), (1, 5, 1, 8))
    grad = {"grad": x} if function is rotary_mul_backward else {}
    return {"x": x, "cos": cos, "sin": sin} | grad


def _bad_tables(name):
    yield {name: None}, f"{name} is a NoneType"
    yield {name: torch.ones(1, 5, 1, 8, dtype=torch.complex64)}, f"{name} has dtype"
    yield {name: torch.ones(1, 5, 1, 8, device="meta")}, f"{name} is on device meta"
    yield {name: torch.ones(1, 5, 1, 4)}, f"{name} has width 4"
    for shape in [(), (1, 4, 1, 8), (3, 5, 1, 8), (1, 1, 5, 1, 8)]:
        yield {name: torch.ones(shape)}, f"{name} has shape"


BAD = [
    *itertools.product(
        (rotary_position_embedding, rotary_mul, rotary_mul_backward),
        [
            ({"x": [1.0]}, "x is a list"),
            ({"x": torch.ones(2, 5, 3, 8, dtype=torch.int64)}, "x has dtype"),
            ({"x": torch.ones(())}, "x has shape"),
            ({"x": torch.ones(2, 5, 3, 7)}, "at most the head size, 7|x has shape"),
            *_bad_tables("cos"),
            *_bad_tables("sin"),
        ],
    ),
    *itertools.product(
        [rotary_position_embedding],
        [
            ({"rotated_mode": "half"}, "rotated_mode is 'half'.*rotated_half"),
            ({"head_first": 1}, "head_first is 1"),
            ({"fused": None}, "fused is None"),
            ({"x": torch.ones(5, 8)}, "3 or 4 axes"),
            ({"x": torch.ones(1, 2, 5, 3, 8)}, "3 or 4 axes"),
            ({"cos": torch.ones(5, 1, 8)}, r"must be \[S,D\]"),
            ({"cos": torch.ones(5, 8), "head_first": True}, "follows axis 2"),
            ({"x": torch.ones(5, 2, 3, 8), "cos": torch.ones(5, 8)}, r"SBND.*\[S,1,1,D\]"),
        ],
    ),
    (rotary_mul, ({"rotary_mode": "interleaved"}, "rotary_mode is 'interleaved'")),
    (rotary_mul_backward, ({"rotary_mode": 1}, "rotary_mode is 1")),
    (rotary_mul_backward, ({"grad": None}, "grad is a NoneType")),
    (rotary_mul_backward, ({"grad": torch.ones(2, 5, 1, 8)}, "grad has shape")),
    (rotary_mul_backward, ({"grad": torch.ones(2, 5, 3, 8, device="meta")}, "grad is on device")),
]


@pytest.mark.parametrize(("function", "case"), BAD, ids=[case[1] for _, case in BAD])
def test_bad_input_is_named(function, case):
    with pytest.raises(ParametersInvalid, match=case[1]):
        function(**_arguments(function) | case[0])
