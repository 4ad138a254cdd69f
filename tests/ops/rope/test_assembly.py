"""The MLA and QKV regions against float64, on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_rope import backends
from mindspeed_rope.backends.call import Assembly, Piece, Rotation
from mindspeed_rope.ops import regions
from tests import reference
from tests.reference import ORDERS, assert_rounded
from tests.targets import counting

WIDTH = 24
MLA = Rotation(mla_order=True)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def randn(target, *shape, dtype=torch.float32):
    return torch.randn(shape).to(target.device, dtype)


def assembles(target):
    return hasattr(backends.load(target.backend), "assemble")


def check(target, ours, exact, inputs, launches=None, summed=()):
    inputs = [t.requires_grad_() for t in inputs]
    doubles = [t.detach().cpu().double().requires_grad_() for t in inputs]
    with counting() as calls:
        outputs = ours(*inputs)
        # Attention hands back gradients in the memory order of its own layout.
        grads = [torch.randn_like(y.permute(1, 2, 0, 3).contiguous()) for y in outputs]
        grads = [grad.permute(2, 0, 1, 3) for grad in grads]
        found = torch.autograd.grad(outputs, inputs, grads)
    assert calls.keys() == {target.backend}
    if launches and assembles(target):
        assert calls[target.backend] == launches
    expected = exact(*doubles)
    for y, want in zip(outputs, expected, strict=True):
        assert_rounded(y, want, target.roundings)
    wanted = torch.autograd.grad(expected, doubles, [grad.cpu().double() for grad in grads])
    for i, (grad, want) in enumerate(zip(found, wanted, strict=True)):
        if i in summed:  # The sum over heads is rounded before it is rotated, as in stock.
            assert_rounded(grad, want, target.roundings + 1, terms=64)
        else:
            assert_rounded(grad, want, target.roundings)


def angles_and_rows(target, tokens, packed):
    angles = randn(target, 5 if packed else tokens, 1, 1, WIDTH)
    rows = torch.randint(5, (tokens,)).to(target.device) if packed else None
    return angles, rows, angles[rows] if packed else angles


@dtypes
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("heads", [1, 12])
def test_mla_query(target, dtype, packed, heads):
    angles, rows, read = angles_and_rows(target, 9, packed)
    check(
        target,
        lambda q: [regions.mla_query(q, (angles,), MLA, rows)],
        lambda q: [reference.rotate_by(q, read, "mla", start=40)],
        [randn(target, 9, 2, heads, 40 + WIDTH, dtype=dtype)],
        launches=2,
    )


@dtypes
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("heads", [1, 12])
def test_mla_key_and_value(target, dtype, packed, heads):
    angles, rows, read = angles_and_rows(target, 9, packed)

    def exact(kv, shared):
        rotary = reference.rotate_by(shared, read, "mla").expand(-1, -1, heads, -1)
        return torch.cat((kv[..., :17], rotary), -1), kv[..., 17:]

    check(
        target,
        lambda kv, shared: regions.mla_key_value(kv, shared, 17, (angles,), MLA, rows),
        exact,
        [
            randn(target, 9, 2, heads, 49, dtype=dtype),
            randn(target, 9, 2, 1, 64, dtype=dtype)[..., -WIDTH:],
        ],
        launches=2,
        summed=[1],
    )


@given(
    shape=st.tuples(*(st.sampled_from([1, 2, 7]) for _ in range(4))),
    head=st.sampled_from([WIDTH, 32]),
    order=st.sampled_from(["half", "interleaved"]),
    tables=st.sampled_from(["shared", "per sample", "key's own", "learned"]),
)
def test_qkv(target, shape, head, order, tables):
    tokens, batch, groups, queries = shape
    angles = randn(target, tokens, batch if tables == "per sample" else 1, 1, WIDTH)
    key_angles = angles + 1 if tables == "key's own" else angles
    angles.requires_grad_(tables == "learned")
    rotation = Rotation(*ORDERS[order], cos_scale=1.1, sin_scale=1.1)
    key_tables = None if key_angles is angles else (key_angles,)

    def exact(mixed):
        heads = mixed.unflatten(-1, (queries + 2, head))
        query = reference.rotate_by(heads[..., :-2, :].flatten(2, 3), angles, order, 1.1)
        return (
            query,
            reference.rotate_by(heads[..., -2, :], key_angles, order, 1.1),
            heads[..., -1, :],
        )

    check(
        target,
        lambda mixed: regions.split_qkv(mixed, head, (angles,), rotation, key_tables),
        exact,
        [randn(target, tokens, batch, groups, (queries + 2) * head)],
        launches=2 if tables in ("shared", "per sample") else None,
    )


@pytest.mark.parametrize("heads", [12, 131])
def test_nothing_is_written_around_a_piece(target, heads):
    if not assembles(target):
        pytest.skip("torch allocates and writes this back end's regions")
    q, angles = randn(target, 4, 1, heads, 64), randn(target, 4, 1, 1, WIDTH)
    whole = torch.full((6, 3, heads + 2, 80), 7.0, device=target.device)
    out = whole[1:-1, 1:-1, 1:-1, 8:-8]
    backends.load(target.backend).assemble(Assembly((Piece(q, out, 32),), (angles,), None, MLA))
    assert_rounded(out, reference.rotate_by(q, angles, "mla", start=32))
    out.fill_(7.0)
    assert whole.eq(7.0).all()


def test_the_backward_pass_undoes_the_reordering_every_time(target):
    q = randn(target, 16, 1, 12, 40 + WIDTH, dtype=torch.bfloat16).requires_grad_()
    query = regions.mla_query(q, (torch.zeros(16, 1, 1, WIDTH, device=target.device),), MLA)
    for _ in range(10):
        assert torch.equal(torch.autograd.grad(query, q, query, retain_graph=True)[0], q)


@pytest.mark.parametrize("region", ["query", "key and value", "qkv"])
def test_gradients_with_no_memory_and_second_derivatives(target, region):
    x, tables = randn(target, 3, 1, 1, 3 * WIDTH).requires_grad_(), (randn(target, 3, 1, 1, WIDTH),)
    outputs = {
        "query": lambda: [regions.mla_query(x, tables, MLA)],
        "key and value": lambda: regions.mla_key_value(x, x[..., :WIDTH], 8, tables, MLA),
        "qkv": lambda: regions.split_qkv(x, WIDTH, tables, Rotation()),
    }[region]()
    flat = sum(y.sgn().sum() for y in outputs)
    assert not torch.autograd.grad(flat, x, retain_graph=True)[0].any()
    loss = sum(y.square().sum() for y in outputs)
    if assembles(target):
        with pytest.raises(RuntimeError, match="no second derivatives"):
            torch.autograd.grad(loss, x, create_graph=True)
    else:
        assert torch.autograd.grad(loss, x, create_graph=True)[0].requires_grad
