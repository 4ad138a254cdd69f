"""The public functions with the tables that models have, and `qk_norm_rope`."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mindspeed_rope import ParametersInvalid, qk_norm_rope, rotary_mul, rotary_position_embedding
from mindspeed_rope.ops.rope import Norm
from tests import reference
from tests.reference import assert_rounded, assert_same_bits
from tests.targets import counting

WIDTH, HEAD = 24, 40
MODES = {"half": "half", "interleave": "interleaved"}


def compare(target, ours, exact, *inputs, calls=2):
    inputs = [t.to(target.device).requires_grad_() for t in inputs]
    doubles = [t.detach().cpu().double().requires_grad_() for t in inputs]
    with counting() as counted:
        outputs = ours(*inputs)
        grads = [torch.randn_like(y) for y in outputs]
        found = torch.autograd.grad(outputs, inputs, grads)
    assert counted[target.backend] >= calls
    expected = exact(*doubles)
    wanted = torch.autograd.grad(expected, doubles, [grad.cpu().double() for grad in grads])
    for value, want in zip((*outputs, *found), (*expected, *wanted), strict=True):
        assert_rounded(value, want, target.roundings, terms=200)


def widen(table, mode):
    return table.repeat_interleave(2, -1) if mode == "interleave" else table.tile(2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", ["narrow", "per pair", "complex", "conjugate", "ids"])
def test_each_form_with_gradients_to_the_tables(target, form, mode):
    ids = torch.randint(5, (2, 5, 1))

    def ours(x, cos, sin):
        if form in ("complex", "conjugate"):
            table = (
                torch.complex(cos, sin) if form == "complex" else torch.complex(cos, -sin).conj()
            )
            return [rotary_mul(x, table[:, None], rotary_mode=mode)]
        if form == "ids":
            return [rotary_mul(x, cos, sin, mode, position_ids=ids.to(x.device))]
        return [rotary_mul(x, cos[:, None], sin[:, None], mode, per_pair=form == "per pair")]

    def exact(x, *tables):
        tables = tables if form in ("narrow", "ids") else [widen(table, mode) for table in tables]
        tables = [table[ids] if form == "ids" else table[:, None] for table in tables]
        return [reference.rotate(x, *tables, MODES[mode])]

    tables = torch.randn(2, 5, WIDTH if form in ("narrow", "ids") else WIDTH // 2)
    compare(target, ours, exact, torch.randn(2, 5, 3, HEAD), *tables)


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["S", "BS"])
def test_position_ids_follow_the_sequence_axis(head_first, fused, batch):
    x, (cos, sin), ids = (
        torch.randn(2, 5, 5, HEAD),
        torch.randn(2, 9, WIDTH),
        torch.randint(9, (*batch, 5)),
    )
    y = rotary_position_embedding(x, cos, sin, head_first=head_first, fused=fused, position_ids=ids)
    tables = (table[ids].unsqueeze(-3 if head_first else -2) for table in (cos, sin))
    assert_rounded(y, reference.rotate(x, *tables))


@pytest.mark.parametrize(
    "options",
    [{}, {"zero_centered": True}, {"across_heads": True}, {"rotary_mode": "interleave"}],
    ids=str,
)
def test_qk_norm_rope(target, options):
    cos, sin = torch.randn(2, 5, 1, WIDTH).to(target.device)
    norm = Norm("rms", 1e-6, "zero_centered" in options, "across_heads" in options)
    order = MODES[options.get("rotary_mode", "half")]

    def exact(q, k, *weights):
        normalized = map(reference.normalize, (q, k), (norm, norm), weights)
        return [reference.rotate(x, cos, sin, order) for x in normalized]

    compare(
        target,
        lambda q, k, *weights: qk_norm_rope(q, k, cos, sin, *weights, **options),
        exact,
        *(torch.randn(2, 5, heads, HEAD) for heads in (4, 2)),
        *(torch.rand(HEAD * (heads if norm.across_heads else 1)) for heads in (4, 2)),
    )


@pytest.mark.parametrize(
    ("key", "dtype", "calls"),
    [((2, 1, 5), torch.float32, 1), ((1, 2, 5), torch.float32, 2), ((2, 4, 5), torch.bfloat16, 2)],
    ids=["fewer heads", "another batch", "another dtype"],
)
def test_keys_unlike_the_queries_and_without_a_weight(key, dtype, calls):
    q, k = torch.randn(2, 4, 5, HEAD), torch.randn(*key, HEAD).to(dtype)
    (cos, sin), weight = torch.randn(2, 5, WIDTH), torch.rand(2 * HEAD)[::2]
    with counting() as counted:
        query, found = qk_norm_rope(q, k, cos, sin, weight)
    assert counted == {"numba": calls}
    normalized = reference.normalize(q.double(), Norm("rms", 1e-6), weight)
    assert_rounded(query, reference.rotate(normalized, cos, sin), terms=4)
    assert_rounded(found, reference.rotate(k, cos, sin))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": None}, "k is a NoneType"),
        ({"sin": None}, "sin is a NoneType"),
        ({"q_weight": torch.ones(8)}, r"q_weight has shape \[8\]"),
        ({"k_weight": [1.0]}, "k_weight is a list"),
        ({"eps": None}, "eps is None"),
        ({"across_heads": True, "head_axis": 3}, "head_axis is 3"),
        ({"per_pair": True}, "rotates 48 channels"),
        ({"position_ids": torch.tensor([0, 1, 5, 2, 2])}, "runs from 0 to 5; cos has 5 rows"),
        ({"position_ids": torch.tensor([0, 1, 2])}, "position_ids has shape"),
        ({"position_ids": torch.zeros(5)}, "position_ids has dtype"),
    ],
)
def test_bad_input_is_named(change, message):
    x, table = torch.ones(2, 3, 5, HEAD), torch.ones(5, WIDTH)
    with pytest.raises(ParametersInvalid, match=message):
        qk_norm_rope(**{"q": x, "k": x, "cos": table, "sin": table} | change)


@pytest.mark.parametrize("ids", [(2, 1, 5, 1), ()], ids=["five axes", "one axis"])
def test_position_ids_suit_any_rank(ids):
    x = torch.randn(*(2, 3, 5, 2)[: len(ids)], HEAD)
    (cos, sin), ids = torch.randn(2, 9, WIDTH), torch.randint(9, ids)
    y = rotary_mul(x, cos, sin, position_ids=ids)
    assert_rounded(y, reference.rotate(x, cos[ids], sin[ids]))


def test_position_ids_with_a_norm_across_heads():
    x, (cos, sin), ids = torch.randn(5, 5, HEAD), torch.randn(2, 9, WIDTH), torch.randperm(5)
    options = {"q_weight": torch.rand(5 * HEAD), "across_heads": True}
    found = qk_norm_rope(x, x, cos, sin, **options, head_axis=0, position_ids=ids)
    assert_same_bits(found[0], qk_norm_rope(x, x, cos[ids], sin[ids], **options, head_axis=0)[0])
    with pytest.raises(ParametersInvalid, match="all heads must share a position"):
        qk_norm_rope(x, x, cos, sin, **options, position_ids=ids)


def test_position_ids_whose_values_cannot_be_read():
    x, (cos, sin) = torch.randn(2, 5, HEAD), torch.randn(2, 9, WIDTH)
    ids = torch.randint(9, (2, 5))

    def rotated(x, ids, cos=cos, sin=sin):
        return rotary_mul(x, cos, sin, position_ids=ids)

    assert_rounded(torch.vmap(rotated)(x, ids), reference.rotate(x, cos[ids], sin[ids]))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        torch.vmap(rotated)(x, ids + 9)
    with FakeTensorMode() as mode:
        assert rotated(*map(mode.from_tensor, (x, ids, cos, sin))).shape == x.shape


def test_a_learned_row_that_many_tokens_read_rounds_its_gradient_once():
    x, ids = torch.ones(1000, HEAD), torch.zeros(1000, dtype=torch.int64)
    cos, sin = torch.ones(2, 3, WIDTH, dtype=torch.bfloat16)
    y = rotary_mul(x, cos.requires_grad_(), sin, position_ids=ids)
    assert torch.autograd.grad(y.sum(), cos)[0][0].tolist() == [1000] * WIDTH


def test_a_compiled_call_refuses_an_id_outside_the_table():
    x, (cos, sin) = torch.randn(3, HEAD), torch.randn(2, 5, WIDTH)
    compiled = torch.compile(rotary_mul, fullgraph=True, backend="aot_eager")
    ids = torch.tensor([4, 0, 2])
    assert_rounded(compiled(x, cos, sin, position_ids=ids), reference.rotate(x, cos[ids], sin[ids]))
    with pytest.raises(RuntimeError, match="outside the tables"):
        compiled(x, cos, sin, position_ids=ids + 1)
    torch.compiler.reset()
