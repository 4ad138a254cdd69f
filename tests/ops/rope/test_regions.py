"""The regions, with their norms and positions, against float64 on every back end."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_rope import ParametersInvalid, configure
from mindspeed_rope.ops import rope
from mindspeed_rope.ops.rope import HeadNorm, Norm, Packed, Rotation
from tests import reference
from tests.reference import ORDERS, assert_rounded, assert_same_bits
from tests.targets import counting

WIDTH = 24
MLA = Rotation(mla_order=True)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

# A norm, and whether it has a weight and a bias.
NORMS = {
    "rms": (Norm("rms", 1e-6), True, False),
    "l2": (Norm("rms", 1e-3), False, False),
    "layer, minus one": (Norm("layer", 1e-5, zero_centered=True), True, True),
    "rms across heads": (Norm("rms", 1e-6, across_heads=True), True, False),
}


def randn(target, *shape, dtype=torch.float32):
    return torch.randn(shape).to(target.device, dtype)


def check(target, ours, exact, inputs, steps=1):
    """One call each way gives the reference's values. A vendor rounds after each of `steps`."""
    inputs = [t.requires_grad_() for t in inputs]
    doubles = [t.detach().cpu().double().requires_grad_() for t in inputs]
    with counting() as calls:
        outputs = ours(*inputs)
        # Attention hands back gradients in the memory order of its own layout.
        grads = [torch.randn_like(y.transpose(0, -2).contiguous()) for y in outputs]
        grads = [grad.transpose(0, -2) for grad in grads]
        found = torch.autograd.grad(outputs, inputs, grads)
    assert calls == {target.backend: 2}
    expected, roundings = exact(*doubles), 1 if target.roundings == 1 else target.roundings * steps
    for y, want in zip(outputs, expected, strict=True):
        assert y.is_contiguous()
        assert_rounded(y, want, roundings, terms=steps**2)
    wanted = torch.autograd.grad(expected, doubles, [grad.cpu().double() for grad in grads])
    for grad, want in zip(found, wanted, strict=True):
        terms = steps**2 * max(outputs[0].numel() / grad.numel(), 1)
        assert_rounded(grad, want, roundings, terms)


def angles_and_positions(target, kind, tokens=12):
    """The table, the positions argument, and the row that each token reads."""
    angles = randn(target, tokens if kind == "broadcast" else 16, 1, 1, WIDTH)
    if kind == "broadcast":
        return angles, None, angles
    if kind == "ids":
        rows = torch.randint(16, (tokens,)).to(target.device)
        return angles, rows, angles[rows]
    offsets = [0, 16, 16, 24]
    packed = Packed(torch.tensor(offsets, dtype=torch.int32, device=target.device), 2, 1)
    return angles, packed, angles[reference.packed_rows(offsets, False, 2, 1)]


@dtypes
@pytest.mark.parametrize("kind", ["broadcast", "packed"])
@pytest.mark.parametrize("heads", [1, 12])
def test_mla_query(target, dtype, kind, heads):
    angles, positions, read = angles_and_positions(target, kind)
    check(
        target,
        lambda q: [rope.mla_query(q, (angles,), MLA, positions)],
        lambda q: [reference.rotate_by(q, read, "mla", start=40)],
        [randn(target, 12, 2, heads, 40 + WIDTH, dtype=dtype)],
    )


@dtypes
@pytest.mark.parametrize(("kind", "with_query"), [("broadcast", False), ("ids", True)])
@pytest.mark.parametrize("heads", [1, 12])
def test_mla_key_and_value(target, dtype, kind, with_query, heads):
    angles, positions, read = angles_and_positions(target, kind)

    def exact(kv, shared, *query):
        rotary = reference.rotate_by(shared, read, "mla").expand(-1, -1, heads, -1)
        rotated = [reference.rotate_by(q, read, "mla", start=17) for q in query]
        return torch.cat((kv[..., :17], rotary), -1), kv[..., 17:], *rotated

    check(
        target,
        lambda kv, shared, *q: rope.mla_key_value(kv, shared, 17, (angles,), MLA, positions, *q),
        exact,
        [
            randn(target, 12, 2, heads, 49, dtype=dtype),
            randn(target, 12, 2, 1, 64, dtype=dtype)[..., -WIDTH:],
            *[randn(target, 12, 2, heads, 17 + WIDTH, dtype=dtype)] * with_query,
        ],
    )


def parameters(target, name, heads, size, dtype):
    """Those that the norm has, with gains near 1."""
    norm, has_weight, has_bias = NORMS[name]
    size *= heads if norm.across_heads else 1
    weight = randn(target, size, dtype=dtype) / 4 + (not norm.zero_centered)
    return [weight] * has_weight + [randn(target, size, dtype=dtype) / 4] * has_bias


def normalized(x, name, *affine):
    return reference.normalize(x, NORMS[name][0], *affine) if name else x


def check_qkv(target, shape, head, order, kind, name=None, gated=False, dtype=torch.float32):
    *tokens, groups, queries = shape
    angles, positions, read = angles_and_positions(target, kind, tokens[0])
    read = read.reshape(-1, *[1] * len(tokens), WIDTH)
    rotation = Rotation(*ORDERS[order], cos_scale=1.1, sin_scale=1.1)
    affine = [parameters(target, name, groups * n, head, dtype) for n in (queries, 1) if name]
    count = len(affine[0]) if name else 0

    def ours(mixed, *given):
        norms = [HeadNorm(NORMS[name][0], *part) for part in (given[:count], given[count:]) if name]
        return rope.split_qkv(mixed, head, (angles,), rotation, positions, *norms, gated=gated)

    def exact(mixed, *given):
        heads = mixed.unflatten(-1, (-1, head))
        query = normalized(heads[..., :queries, :].flatten(-3, -2), name, *given[:count])
        key = normalized(heads[..., -2, :], name, *given[count:])
        gate = [heads[..., queries:-2, :].flatten(-3, -2)] * gated
        rotated = [reference.rotate_by(x, read, order, 1.1) for x in (query, key)]
        return *rotated, heads[..., -1, :], *gate

    mixed = randn(target, *tokens, groups, ((1 + gated) * queries + 2) * head, dtype=dtype)
    check(target, ours, exact, [mixed, *(t for part in affine for t in part)], 2 if name else 1)


@settings(max_examples=12)
@given(
    batch=st.sampled_from([(), (1,), (2,)]),
    heads=st.tuples(st.sampled_from([1, 2, 7]), st.sampled_from([1, 3])),
    order=st.sampled_from(["half", "interleaved"]),
    kind=st.sampled_from(["broadcast", "ids", "packed"]),
    gated=st.booleans(),
)
def test_qkv(target, batch, heads, order, kind, gated):
    check_qkv(target, (12, *batch, *heads), 32, order, kind, gated=gated)


@pytest.mark.parametrize(
    ("name", "head", "order", "kind", "gated", "dtype"),
    [
        ("rms", WIDTH, "half", "packed", False, torch.bfloat16),
        ("rms", 40, "interleaved", "broadcast", True, torch.float32),
        ("l2", 40, "interleaved", "ids", False, torch.float32),
        ("layer, minus one", 27, "half", "packed", True, torch.float32),
        ("layer, minus one", WIDTH, "half", "broadcast", False, torch.float16),
        ("rms across heads", WIDTH, "half", "broadcast", False, torch.bfloat16),
    ],
    ids=str,
)
def test_qkv_with_norms(target, name, head, order, kind, gated, dtype):
    check_qkv(target, (12, 2, 2, 3), head, order, kind, name, gated, dtype)


@pytest.mark.parametrize("name", ["rms", "rms across heads"])
@pytest.mark.parametrize("tables", ["complex", "none"])
def test_heads_before_tokens_with_a_norm_of_the_query_alone(target, name, tables):
    cos, sin = torch.view_as_real(randn(target, 2, 1, 5, 2 * WIDTH).view(torch.complex64)).unbind(
        -1
    )
    cos, sin = cos[..., : WIDTH // 2], sin[..., : WIDTH // 2]
    given_tables = (cos, sin) if tables == "complex" else ()

    def ours(q, k, weight):
        q_norm, rotation = HeadNorm(NORMS[name][0], weight), Rotation(True, per_pair=True)
        return rope.rotate_qk(q, k, given_tables, rotation, q_norm=q_norm, head_axis=-3)

    def exact(q, k, weight):
        q = normalized(q.transpose(1, 2), name, weight).transpose(1, 2)
        wide = [table.repeat_interleave(2, -1) for table in given_tables]
        return [reference.rotate(x, *wide, "interleaved") if wide else x for x in (q, k)]

    q, k = (randn(target, 2, 5, heads, 40).transpose(1, 2) for heads in (3, 1))
    check(target, ours, exact, [q, k, *parameters(target, name, 3, 40, torch.float32)], 2)


@settings(max_examples=15)
@given(
    chunks=st.lists(st.integers(0, 4), min_size=1, max_size=6).filter(any),
    size=st.integers(1, 3),
    rank=st.integers(0, 2),
    extra_rows=st.integers(0, 1),
    per_token=st.sampled_from([True, False, None]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_packed_rows_follow_the_chunks(target, chunks, size, rank, extra_rows, per_token, dtype):
    offsets, rank = [0, *accumulate(2 * size * chunk for chunk in chunks)], rank % size
    angles = randn(target, offsets[-1] + extra_rows, 1, 1, WIDTH)
    in_order = not extra_rows if per_token is None else per_token
    read = angles[reference.packed_rows(offsets, in_order, size, rank), 0]
    spaced = torch.tensor(offsets, dtype=dtype, device=target.device).repeat_interleave(2)[::2]
    check(
        target,
        lambda x: [rope.rotate(x, (angles,), Rotation(), Packed(spaced, size, rank, per_token))],
        lambda x: [reference.rotate_by(x, read)],
        [randn(target, offsets[-1] // size, 2, WIDTH)],
    )


def test_position_ids_of_each_sample(target):
    angles, ids = randn(target, 9, WIDTH), torch.randint(9, (2, 1, 5)).to(target.device)
    check(
        target,
        lambda x: [rope.rotate(x, (angles,), Rotation(), ids)],
        lambda x: [reference.rotate_by(x, angles[ids])],
        [randn(target, 2, 3, 5, WIDTH)],
    )


def test_the_backward_pass_undoes_the_reordering_every_time(target):
    q = randn(target, 16, 1, 12, 40 + WIDTH, dtype=torch.bfloat16).requires_grad_()
    query = rope.mla_query(q, (torch.zeros(16, 1, 1, WIDTH, device=target.device),), MLA)
    for _ in range(10):
        assert torch.equal(torch.autograd.grad(query, q, query, retain_graph=True)[0], q)


def _region(name, x, angles, weight):
    norm = HeadNorm(Norm("rms", 1e-6), weight)
    return {
        "query": lambda: [rope.mla_query(x, (angles,), MLA)],
        "key and value": lambda: rope.mla_key_value(x, x[..., :1, :WIDTH], 8, (angles,), MLA),
        "qkv": lambda: rope.split_qkv(x, WIDTH, (angles,), Rotation(), None, norm, norm),
    }[name]()


def _region_inputs(dtype):
    shapes = (3, 1, 2, 3 * WIDTH), (3, 1, 1, WIDTH), (WIDTH,)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


regions = pytest.mark.parametrize("name", ["query", "key and value", "qkv"])


@regions
def test_learned_angles_and_second_derivatives(name):
    inputs = _region_inputs(torch.float64)
    assert torch.autograd.gradcheck(lambda *t: tuple(_region(name, *t)), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *t: tuple(_region(name, *t)), inputs, fast_mode=True)


@regions
def test_a_gradient_with_no_memory_and_outputs_changed_in_place(target, name):
    x, angles, weight = (t.detach().to(target.device) for t in _region_inputs(torch.float32))
    before, outputs = x.clone(), _region(name, x.requires_grad_(), angles, weight)
    flat = sum(y.mul_(2).sgn().sum() for y in outputs)
    assert not torch.autograd.grad(flat, x)[0].any() and torch.equal(x, before)


@regions
def test_no_tokens(name):
    x, angles, weight = _region_inputs(torch.float32)
    sum(y.sum() for y in _region(name, x[:0], angles[:0].detach(), weight)).backward()
    assert not x.grad.any() and (weight.grad is None or not weight.grad.any())


@regions
def test_eager_rounding_gives_the_bits_of_torch(target, name):
    if not target.eager:
        pytest.skip("the back end declines eager rounding")
    x, angles, weight = (t.detach().to(target.device) for t in _region_inputs(torch.bfloat16))

    def passes(backend):
        with configure(backend=backend, rounding="eager"), counting() as calls:
            outputs = _region(name, x.requires_grad_(), angles.float(), weight)
        assert list(calls) == [backend]
        return *outputs, *torch.autograd.grad(outputs, x, outputs)

    for found, expected in zip(passes(target.backend), passes("torch"), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_size": 20}, "last axis must hold a group's queries"),
        ({"gated": True}, "as many gates"),
        ({"tables": (torch.ones(3, 1, 2, WIDTH),)}, "all heads must share"),
        ({"tables": (torch.ones(3, 1, 1, 26),)}, "at most the head size, 24"),
        ({"q_norm": HeadNorm(Norm("rms"), torch.ones(8))}, r"q_weight has shape \[8\]"),
        ({"k_norm": HeadNorm(Norm("rms", -1.0))}, "eps -1.0"),
    ],
)
def test_bad_input_is_named(change, message):
    call = {"head_size": WIDTH, "tables": (torch.ones(3, 1, 1, WIDTH),), "rotation": Rotation()}
    with pytest.raises(ParametersInvalid, match=message):
        rope.split_qkv(torch.ones(3, 1, 2, 3 * WIDTH), **call | change)
