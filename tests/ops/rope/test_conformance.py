"""The one rotation against float64, on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import mindspeed_rope
from mindspeed_rope.ops.rope import Rotation, rotate
from tests import reference
from tests.reference import DTYPES, ORDERS, assert_rounded, assert_same_bits
from tests.targets import counting

# Every order and dtype meet. Few widths, because each is compiled.
WIDTH = 24
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
orders = pytest.mark.parametrize("order", ORDERS)
main_orders = pytest.mark.parametrize("order", ["half", "interleaved", "mla"])


def options(order, mscale=1.0, inverse=False):
    return Rotation(*ORDERS[order], cos_scale=mscale, sin_scale=-mscale if inverse else mscale)


def randn(target, *shape, dtype=torch.float32):
    return torch.randn(shape).to(target.device, dtype)


def uniform(target, *shape, dtype=torch.float32):
    return (torch.rand(shape) * 2 - 1).to(target.device, dtype)


def check(target, x, tables, order="half", mscale=1.0, inverse=False, rows=None, grad=None):
    """Compare the output and every gradient with the reference, and prove that the kernel ran."""
    x = x.detach().requires_grad_()
    grad = torch.randn(x.shape).to(x) if grad is None else grad
    inputs = [t for t in (x, *tables) if t.requires_grad]
    before = [t.detach().clone() for t in (x, grad, *tables)]
    with counting() as calls:
        y = rotate(x, tables, options(order, mscale, inverse), rows)
        grads = torch.autograd.grad(y, inputs, grad)
    assert calls == {target.backend: 2 + (len(inputs) > 1)}
    assert y.dtype == x.dtype and y.is_contiguous()
    for now, then in zip((x, grad, *tables), before, strict=True):
        assert torch.equal(now, then)

    exact = [t.detach().cpu().double().requires_grad_(t.requires_grad) for t in (x, *tables)]
    read = [t if rows is None else t[rows.cpu()] for t in exact[1:]]
    if len(read) == 1:
        read = [read[0].cos(), read[0].sin()]
    cos, sin = read[0] * mscale, read[1] * (-mscale if inverse else mscale)
    expected = reference.rotate(exact[0], cos, sin, order)
    wanted = [t for t in exact if t.requires_grad]
    expected_grads = torch.autograd.grad(expected, wanted, grad.cpu().double())
    assert_rounded(y, expected, target.roundings)
    for found, want, source in zip(grads, expected_grads, inputs, strict=True):
        assert found.dtype == source.dtype
        terms = 1 if source is x else 4 * x.numel() / source.numel()
        assert_rounded(found, want, target.roundings, max(terms, 1))


@dtypes
@orders
def test_every_order_from_angles(target, order, dtype):
    x = randn(target, 19, 2, 3, 38, dtype=dtype)
    check(target, x, (randn(target, 19, 1, 1, WIDTH) * 30,), order, mscale=1.2, inverse=True)
    check(target, x[..., :WIDTH], (randn(target, 19, 2, 1, WIDTH),), order)


@dtypes
@main_orders
def test_cos_and_sin_whose_paired_entries_differ(target, order, dtype):
    tables = tuple(uniform(target, 5, 1, 1, WIDTH) for _ in range(2))
    check(target, randn(target, 5, 2, 3, WIDTH, dtype=dtype), tables, order)


@main_orders
def test_model_sized_heads_with_paired_angles(target, order):
    half = torch.outer(torch.arange(217.0), 1e4 ** -torch.linspace(0, 1, 32))
    angles = half.repeat_interleave(2, -1) if order == "interleaved" else half.repeat(1, 2)
    x = randn(target, 217, 1, 5, 192, dtype=torch.bfloat16)
    check(target, x, (angles[:, None, None].to(target.device),), order)


@pytest.mark.parametrize(("width", "order"), [(2, "half"), (6, "mla-interleaved"), (10, "half")])
def test_an_odd_number_of_pairs_in_an_odd_head(target, width, order):
    x = randn(target, 3, 1, 2, width + 3, dtype=torch.bfloat16)
    check(target, x, (randn(target, 3, 1, 1, width),), order)


def test_tables_in_half_precision(target):
    tables = tuple(uniform(target, 4, 1, 1, WIDTH, dtype=torch.bfloat16) for _ in range(2))
    check(target, randn(target, 4, 2, 3, WIDTH, dtype=torch.bfloat16), tables)


def test_angles_of_a_very_long_context(target):
    angles = uniform(target, 64, 1, 1, WIDTH) * torch.logspace(0, 7, WIDTH).to(target.device)
    check(target, randn(target, 64, 1, 1, WIDTH), (angles,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("order", ["half", "interleaved", "mla", "mla-restored"])
def test_gradients_to_learned_angles(target, order, dtype):
    angles = randn(target, 7, 1, 1, WIDTH).requires_grad_()
    check(target, randn(target, 7, 2, 3, 30, dtype=dtype), (angles,), order, 1.3, inverse=True)


@pytest.mark.parametrize("learned", [(True, False), (False, True), (True, True)], ids=str)
def test_gradients_to_tables_of_different_shapes(target, learned):
    cos = uniform(target, 6, 1, 1, WIDTH).requires_grad_(learned[0])
    sin = uniform(target, 1, 2, 1, WIDTH).requires_grad_(learned[1])
    check(target, randn(target, 6, 2, 3, WIDTH), (cos, sin))


@pytest.mark.parametrize("learned", [False, True])
def test_rows_pick_each_tokens_angles(target, learned):
    rows = torch.randint(5, (37,)).to(target.device)
    angles = randn(target, 5, 1, WIDTH).requires_grad_(learned)
    check(target, randn(target, 37, 3, 32), (angles,), rows=rows)


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=0, max_size=3))
    table = [n if draw(st.booleans()) else 1 for n in shape][draw(st.integers(0, len(shape))) :]
    axes = st.permutations(range(len(shape) + 1))
    return shape, table, draw(st.sampled_from([0, 8])), draw(axes), draw(axes), draw(st.booleans())


def scattered(target, shape, axes):
    """A slice of a larger tensor whose axes lie in memory in the order `axes`."""
    whole = randn(target, *(shape[axis] + 1 for axis in axes))
    return whole.permute([axes.index(axis) for axis in range(len(axes))])[
        (slice(1, None),) * len(axes)
    ]


@given(layouts())
def test_any_strides_and_broadcast(target, layout):
    shape, table, tail, x_axes, grad_axes, learned = layout
    x, grad = (scattered(target, [*shape, WIDTH + tail], axes) for axes in (x_axes, grad_axes))
    check(target, x, (randn(target, *table, WIDTH).requires_grad_(learned),), grad=grad)


def test_five_axes_strided_angles_and_an_expanded_gradient(target):
    x = randn(target, 2, 3, 2, 4, WIDTH)
    angles = randn(target, 3, 1, 4, 2 * WIDTH)[..., ::2]
    check(target, x, (angles,), grad=randn(target, 1).expand(x.shape))


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (4, 2, 0)], ids=str)
def test_empty_input(target, shape):
    x = randn(target, *shape, WIDTH).requires_grad_()
    angles = randn(target, shape[0], 1, 1, WIDTH).requires_grad_()
    y = rotate(x, (angles,), Rotation())
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    assert torch.equal(angles.grad, torch.zeros_like(angles))


@dtypes
def test_nan_and_infinity_stay_in_their_pair(target, dtype):
    x, angles = randn(target, 3, 1, 1, WIDTH, dtype=dtype), randn(target, 3, 1, 1, WIDTH)
    x[0, 0, 0, 1], x[1, 0, 0, 2] = torch.nan, torch.inf
    # This NaN's payload carries into the sign bit when it is rounded without care.
    angles.view(torch.int32)[2, 0, 0, 3] = 0x7FFFFFFF
    broken = ~rotate(x, (angles,), Rotation()).isfinite()
    assert broken[:, 0, 0].nonzero().tolist() == [[0, 1], [0, 13], [1, 2], [1, 14], [2, 3]]


def test_table_gradients_beyond_the_range_of_float16(target):
    x = torch.full((4, 2, 32, WIDTH), 30.0).to(target.device, torch.float16)
    cos, sin = (uniform(target, 1, 2, 1, WIDTH).requires_grad_() for _ in range(2))
    rotate(x, (cos, sin), Rotation()).backward(x)
    assert cos.grad.eq(4 * 32 * 900).all()


def test_a_gradient_with_no_memory_behind_it(target):
    x, angles = randn(target, 3, 1, 2, WIDTH), randn(target, 3, 1, 1, WIDTH)
    y = rotate(x.requires_grad_(), (angles.requires_grad_(),), Rotation())
    assert not any(grad.any() for grad in torch.autograd.grad(y.sgn().sum(), (x, angles)))


def test_second_derivatives(target):
    inputs = [randn(target, 3, 2, 2, WIDTH), randn(target, 3, 1, 1, WIDTH)]

    def second(function, x, angles):
        x, angles = x.requires_grad_(), angles.requires_grad_()
        dx, dangles = torch.autograd.grad(
            function(x, angles).sin().sum(), (x, angles), create_graph=True
        )
        return torch.autograd.grad(dx.cos().sum() + dangles.sin().sum(), (x, angles))

    found = second(lambda x, angles: rotate(x, (angles,), options("mla")), *inputs)
    exact = [t.detach().cpu().double() for t in inputs]
    expected = second(lambda x, angles: reference.rotate_by(x, angles, "mla"), *exact)
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.cpu().double(), b, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("recomputed", [False, True])
def test_an_input_that_is_used_again_and_an_output_changed_in_place(target, recomputed):
    def block(function, a):
        q = a.exp()
        return function(q).mul_(2) + q

    a, angles = uniform(target, 8, 2, WIDTH).requires_grad_(), randn(target, 8, 1, WIDTH)
    grad = torch.randn_like(a)
    ours = (lambda q: rotate(q, (angles,), Rotation()), a)
    y = checkpoint(block, *ours, use_reentrant=False) if recomputed else block(*ours)
    exact = a.detach().cpu().double().requires_grad_()
    expected = block(lambda q: reference.rotate_by(q, angles), exact)
    (expected_grad,) = torch.autograd.grad(expected, exact, grad.cpu().double())
    assert_rounded(torch.autograd.grad(y, a, grad)[0], expected_grad, target.roundings, terms=64)


def unfused(x, angles, order, mscale):
    """The steps of eager torch code, each of which rounds to x's dtype."""
    interleaved, mla, restore = ORDERS[order]
    part, tail = x[..., :WIDTH], x[..., WIDTH:]
    if mla:
        part = torch.cat((part[..., ::2], part[..., 1::2]), -1)
    first, second = part.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(interleaved - 2)
    turned = torch.stack((-second, first), interleaved - 2).flatten(-2)
    part = part * (angles.cos() * mscale).to(x.dtype) + turned * (angles.sin() * mscale).to(x.dtype)
    if restore:
        part = part.unflatten(-1, (2, -1)).mT.flatten(-2)
    return torch.cat((part, tail), -1)


@dtypes
@pytest.mark.parametrize("order", ["half", "interleaved", "mla", "mla-restored"])
def test_eager_rounding_gives_the_bits_of_unfused_code_or_declines(target, order, dtype):
    x, angles = randn(target, 33, 2, 3, 30, dtype=dtype), randn(target, 33, 1, 1, WIDTH) * 100
    grad = torch.randn_like(x)
    x[0], grad[1], grad[2] = -0.0, -0.0, torch.finfo(dtype).tiny / 4
    x.requires_grad_()
    with mindspeed_rope.configure(rounding="eager"), counting() as calls:
        if not target.eager:
            with pytest.raises(mindspeed_rope.ParametersInvalid, match="eager"):
                rotate(x, (angles,), options(order, 1.2))
            return
        y = rotate(x, (angles,), options(order, 1.2))
    expected = unfused(x, angles, order, 1.2)
    assert calls == {target.backend: 1}
    assert_same_bits(y, expected)
    assert_same_bits(*(torch.autograd.grad(out, x, grad)[0] for out in (y, expected)))
