"""AdaLayerNorm against float64, on each back end."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.norm.norm_reference import (
    NAMES,
    VIEWS,
    adaln,
    check,
    fused,
    inputs,
    inside_nan,
    leaves,
    passes,
)
from tests.ops.norm.norm_targets import on_targets, on_trainable
from tests.reference import DTYPES, assert_same_bits
from tests.targets import counting

LAYOUTS = ("BH", "B1H", "BSH")


@on_trainable
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "layouts", [*itertools.product(("BH", "BSH"), ("B1H", "BSH"))], ids="-".join
)
def test_values_and_all_five_gradients(target, dtype, layouts):
    with counting() as calls:
        check(inputs((2, 3, 96), dtype, target.device, layouts))
    assert calls == {target.backend: 2}


@on_trainable
@pytest.mark.parametrize("affine", ["", "w", "b"])
@pytest.mark.parametrize("layout", ["B1H", "BSH"])
def test_weight_and_bias_are_each_optional(target, affine, layout):
    check(inputs((2, 3, 40), torch.float32, target.device, (layout, "BH"), affine), eps=0.3)


@on_trainable
@pytest.mark.parametrize(("dtype", "other"), [*itertools.permutations(DTYPES, 2)])
@pytest.mark.parametrize("layout", ["BH", "BSH"])
def test_other_inputs_keep_their_own_precision(target, dtype, other, layout):
    check(inputs((1, 3, 70), dtype, target.device, (layout, layout), other=other))


@on_trainable
@pytest.mark.parametrize("hidden", [1, 2, 31, 33, 1152, 1920, 3072, 5120, 16384])
def test_hidden_sizes(target, hidden):
    # The interpreter takes seconds over the sums of so many channels.
    summed = hidden < 2000 or target[:2] != ("triton", "cpu")
    check(inputs((1, 2, hidden), torch.bfloat16, target.device), 1e-2, (True, *[summed] * 4))


@on_trainable
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (18, 1), (1, 37), (2, 33)])
def test_sums_over_blocks_of_tokens_and_over_samples(target, shape):
    check(inputs((*shape, 8), torch.float32, target.device), eps=0.1)


@on_trainable
@pytest.mark.parametrize("hidden", [64, 100, 768])
@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float32, 1e6), (torch.float16, 1000), (torch.bfloat16, -200)]
)
def test_a_large_mean_costs_no_accuracy(target, dtype, mean, hidden):
    tensors = inputs((1, 3, hidden), dtype, target.device)
    tensors[0][0, ::2] += mean
    check(tensors)


@on_trainable
def test_an_outlier_channel_and_huge_values(target):
    tensors = inputs((1, 3, 100), torch.float32, target.device)
    tensors[0][0, 0, 0] = 1e5
    tensors[0][0, 1] = tensors[0][0, 1] * 1e16 + 1e20
    check(tensors, noise=2)


@on_trainable
@pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
def test_a_constant_row_gives_the_bias(target, value):
    tensors = inputs((1, 2, 100), torch.float32, target.device)
    tensors[0].fill_(value)
    check(tensors, wanted=(False, True, True, True, True))


@on_trainable
@pytest.mark.parametrize("layout", ["BH", "BSH"])
@pytest.mark.parametrize("name", NAMES[:5])
def test_each_gradient_alone(target, name, layout):
    tensors = inputs((2, 2, 40), torch.float32, target.device, (layout, layout))
    assert list(check(tensors, wanted=[n == name for n in NAMES])) == ["y", name]


@on_trainable
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("layout", "hidden"), [("BH", 64), ("BSH", 64), ("BSH", 40)])
def test_any_strides_and_nothing_overwritten(target, view, layout, hidden):
    plain = inputs((2, 3, hidden), torch.bfloat16, target.device, (layout, layout))
    plain.append(torch.randn_like(plain[0]))
    views = [inside_nan(tensor, view) for tensor in plain]
    check(views[:5], grad=views[5])
    for before, after in zip(plain, views, strict=True):
        assert_same_bits(after, before)


@on_trainable
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_expanded_modulation_and_gradient(target, axis):
    tensors = inputs((2, 3, 32), torch.float32, target.device, ("BSH", "BSH"))
    grad, *tensors[3:] = (t.narrow(axis, 0, 1).expand_as(t) for t in (tensors[3] * 2, *tensors[3:]))
    check(tensors, grad=grad)


@on_trainable
@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
@pytest.mark.parametrize("layout", ["BH", "BSH"])
def test_empty_input_has_zero_gradients(target, shape, layout):
    check(inputs(shape, torch.bfloat16, target.device, (layout, layout)))


@on_trainable
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["BH", "BSH"])
def test_nan_and_infinity_reach_what_they_should_and_no_more(target, dtype, layout):
    tensors = inputs((3, 2, 40), dtype, target.device, (layout, layout), other=torch.float32)
    tensors[0][0, 0, 5], tensors[0][0, 1, 39] = torch.nan, torch.inf
    # The NaN of CUDA, which careless rounding to bfloat16 turns into -0.
    tensors[3].view(torch.int32)[1, ..., 7] = tensors[4].view(torch.int32)[1, ..., 9] = 0x7FFFFFFF
    grad = torch.randn_like(tensors[0])
    found = passes(fused, tensors, grad)
    expected = passes(adaln, [t.cpu().double() for t in tensors], grad.cpu().double())
    for name in found:
        assert torch.equal(found[name].isnan().cpu(), expected[name].isnan()), name


@on_trainable
def test_second_derivatives(target):
    tensors = inputs((2, 2, 16), torch.float32, target.device, ("BH", "BSH"))

    def penalty_grads(function, tensors):
        tensors = leaves(tensors)
        loss = function(*tensors, 1e-5).sin().sum()
        grads = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors)

    expected = penalty_grads(adaln, [t.cpu().double() for t in tensors])
    for found, exact in zip(penalty_grads(fused, tensors), expected, strict=True):
        torch.testing.assert_close(found.cpu().double(), exact, rtol=1e-4, atol=1e-4)


@on_targets("numba", "triton")
@settings(max_examples=15)
@given(data=st.data())
def test_any_mix_of_shapes_dtypes_and_strides(target, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    shape = pick(1, 2, 3), pick(1, 2, 5), data.draw(st.integers(4, 700))
    layouts, affine = (pick(*LAYOUTS), pick(*LAYOUTS)), pick("", "w", "b", "wb")
    tensors = inputs(shape, torch.float32, target.device, layouts, affine)
    tensors = [t if t is None else inside_nan(t.to(pick(*DTYPES)), pick(*VIEWS)) for t in tensors]
    check(tensors, eps=0.01, wanted=[pick(True, False) for _ in NAMES])


@on_targets("numba")
@pytest.mark.parametrize("layout", ["BH", "BSH"])
def test_gradients_have_the_same_bits_on_any_number_of_threads(target, layout):
    tensors = inputs((3, 301, 520), layouts=(layout, "BH", "BH"))
    grad, before = torch.randn_like(tensors[0]), torch.get_num_threads()
    expected = check(tensors, grad=grad, noise=2)
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            for name, found in passes(fused, tensors, grad).items():
                assert_same_bits(found, expected[name])
    finally:
        torch.set_num_threads(before)


@on_targets("numba", "triton")
def test_offsets_beyond_32_bits(target):
    tensors = inputs((1, 3, 32), torch.bfloat16, target.device)
    # Only the pages of the three rows are touched.
    room = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=target.device)
    tensors[0] = room.as_strided((1, 3, 32), (0, 2**30 + 1, 1)).copy_(tensors[0])
    check(tensors)
