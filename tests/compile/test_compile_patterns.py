"""Each spelling is replaced and counted, in training and inference, and keeps its result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import mindspeed_rope
from tests import reference
from tests.compile import spellings
from tests.compile.compiling import (
    IN_FP32,
    assert_like_eager,
    fused,
    matching,
    norm_inputs,
    passes,
    rope_inputs,
)
from tests.targets import counting

EVERY = [(name, f) for name, functions in spellings.ROTATIONS.items() for f in functions]
EVERY += [("adalayernorm", function) for function in spellings.NORMS]
EVERY += [("adarmsnorm", function) for function in spellings.RMS_NORMS]
MAIN = [
    ("half", spellings.half_head_first),
    ("interleaved", spellings.interleaved_in_fp32),
    ("complex", spellings.complex_product),
    ("strided_writes", spellings.strided_writes),
    ("adalayernorm", spellings.norm_plain),
]


def each(pairs, quick=1):
    """All but every `quick`-th pair are slow tests."""
    cases = [
        pytest.param(*pair, id=pair[1].__name__, marks=pytest.mark.slow if i % quick else ())
        for i, pair in enumerate(pairs)
    ]
    return pytest.mark.parametrize("pattern, function", cases)


def inputs_for(pattern, dtype=torch.float32, batch=2, tokens=16):
    if pattern.startswith("ada"):
        return norm_inputs(dtype, (batch, tokens, 32))
    return rope_inputs(dtype, shape=(batch, tokens, 4, 64))


@each(EVERY, quick=3)
def test_spelling_with_gradients_for_every_input(pattern, function):
    compiled = fused(function, IN_FP32, fullgraph=True)
    with matching() as found, counting() as calls:
        assert_like_eager(compiled, function, inputs_for(pattern), learned=3)
    assert found == {pattern: 1}
    assert calls["numba"] >= 2


@each(MAIN, quick=2)
@pytest.mark.parametrize("dtype, learned", [(torch.bfloat16, 1), (torch.float16, 0)])
def test_narrow_dtypes(pattern, function, dtype, learned):
    with matching() as found, counting() as calls:
        assert_like_eager(fused(function), function, inputs_for(pattern, dtype), learned)
    assert found == {pattern: 1}
    assert calls == {"numba": 1 + learned}


@pytest.mark.slow
@each([*MAIN, ("strided_writes", spellings.added_to_halves), ("matrix", spellings.matrix_product)])
def test_one_graph_serves_every_length(pattern, function):
    compiled = fused(function, IN_FP32, dynamic=True, fullgraph=True)
    with matching() as found:
        # 4, 32 and 64 are also the sizes of other axes, on which no guard may depend.
        for batch, tokens in ((3, 17), (2, 4), (4, 32), (5, 64)):
            assert_like_eager(compiled, function, inputs_for(pattern, torch.float32, batch, tokens))
    assert found == {pattern: 1}


@pytest.mark.parametrize(
    "function, order, dtype",
    [
        (spellings.half_chunk, "half", torch.float32),
        (spellings.half_in_fp32, "half", torch.bfloat16),
        (spellings.interleaved_unbind, "interleaved", torch.float32),
        (spellings.interleaved_in_fp32, "interleaved", torch.bfloat16),
    ],
)
def test_bf16_input_with_fp32_tables_is_rounded_once_to_the_original_dtype(function, order, dtype):
    inputs = rope_inputs(torch.bfloat16, torch.float32)
    with counting() as calls:
        y = fused(function)(*inputs)
    assert (y.dtype, calls) == (dtype, {"numba": 1})
    reference.assert_rounded(y, reference.rotate(*inputs, order))


@pytest.mark.parametrize(
    "function, expected",
    [
        (spellings.complex_product, {}),
        (spellings.complex_partial, {"complex": 1}),
        (spellings.complex_conjugate_in_fp64, {"complex": 1}),
    ],
)
def test_complex_in_fp32_is_replaced_only_with_a_cast_or_a_tail(function, expected):
    with matching() as found:
        assert_like_eager(fused(function), function, rope_inputs(), learned=0)
    assert found == expected


def test_norm_with_fp32_modulation_gives_fp32():
    x, scale, shift = norm_inputs()
    inputs = x.bfloat16(), scale, shift
    with matching() as found:
        y = fused(spellings.norm_plain)(*inputs)
    assert (y.dtype, found) == (torch.float32, {"adalayernorm": 1})
    exact = spellings.norm_plain(*(t.double() for t in inputs))
    torch.testing.assert_close(y, exact.float())


@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float32])
def test_eager_rounding_keeps_the_bits_of_the_output(table_dtype):
    def function(x, cos, sin):
        return spellings.half_chunk(x, cos, sin).to(x.dtype)

    inputs = rope_inputs(torch.bfloat16, table_dtype)
    with mindspeed_rope.configure(rounding="eager"), counting() as calls:
        reference.assert_same_bits(fused(function)(*inputs), function(*inputs))
    assert calls == {"numba": 1}


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_any_rank_layout_and_broadcast(data):
    pattern, function = data.draw(
        st.sampled_from(
            [
                ("half", spellings.half_chunk),
                ("half", spellings.half_two_parts),
                ("half", spellings.half_partial),
                ("interleaved", spellings.interleaved_unbind),
                ("strided_writes", spellings.strided_writes),
            ]
        )
    )
    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))
    order = data.draw(st.permutations(range(len(leading))))
    x = torch.randn(*(leading[axis] for axis in order), 64)
    x = x.permute(*(order.index(axis) for axis in range(len(leading))), -1)
    tables = []
    for _ in "cs":
        shape = [data.draw(st.sampled_from([1, size])) for size in leading]
        tables.append(torch.rand(*shape[data.draw(st.integers(0, len(leading))) :], 64))
    with matching() as found:
        compiled = fused(function, {f"mindspeed_rope.{pattern}": True})
        assert_like_eager(compiled, function, (x, *tables))
    assert found == {pattern: 1}


def test_later_code_may_view_and_overwrite_the_result():
    def function(x, cos, sin):
        q, k = (spellings.half_head_first(x, cos, sin) for _ in "qk")
        q[:, 0] = 0
        return (q + k).transpose(1, 2).view(2, 16, -1) + k.transpose(1, 2).view(2, 16, -1)

    with matching() as found:
        assert_like_eager(fused(function), function, rope_inputs())
    assert found == {"half": 2}


def test_caller_may_overwrite_the_result():
    def doubling(function):
        return lambda *inputs: function(*inputs).mul_(2)

    function = spellings.half_head_first
    assert_like_eager(doubling(fused(function)), doubling(function), rope_inputs())


def test_slices_of_one_qkv_tensor():
    def function(qkv, cos, sin):
        q, k, v = qkv.flatten(2).view(2, 16, 2, 2, 64).unbind(3)[0], *qkv.chunk(2, 2)
        return spellings.half_partial(q, cos, sin) + spellings.half_chunk(k, cos, sin) * v

    with matching() as found:
        assert_like_eager(fused(function), function, rope_inputs())
    assert found == {"half": 2}


def test_sites_share_tables_only_while_those_are_unchanged():
    def function(x, cos, sin):
        cos = cos.clone()
        y = spellings.strided_writes(x, cos, sin) + spellings.strided_writes(2 * x, cos, sin)
        y = y + spellings.strided_writes(x, sin, cos)
        cos.mul_(0.5)
        return y + spellings.strided_writes(x, cos, sin)

    with matching() as found:
        assert_like_eager(fused(function), function, rope_inputs(), learned=0)
    assert found == {"strided_writes": 4}


def test_inside_activation_checkpointing():
    def function(x, cos, sin):
        return checkpoint(lambda x: spellings.half_chunk(x, cos, sin).sin(), x, use_reentrant=False)

    inputs = rope_inputs()
    with matching() as found, counting() as calls:
        actual = passes(fused(function, fullgraph=True), inputs, 1)
    assert (found, calls) == ({"half": 1}, {"numba": 3})
    torch.testing.assert_close(actual, passes(function, inputs, 1))


def test_a_number_of_tokens_that_depends_on_data():
    def function(x, cos, sin):
        kept = (cos[0, :, 0, 0] > 0).nonzero()[:, 0]
        return spellings.half_chunk(x[0, kept], cos[0, kept], sin[0, kept])

    with matching() as found:
        assert_like_eager(fused(function, fullgraph=True), function, rope_inputs())
    assert found == {"half": 1}


def test_fp16_tables_under_bf16_autocast():
    inputs = rope_inputs(torch.float32, torch.float16)
    with torch.autocast("cpu", torch.bfloat16), matching() as found:
        assert_like_eager(fused(spellings.strided_writes), spellings.strided_writes, inputs, 0)
    assert found == {"strided_writes": 1}


@pytest.mark.slow
def test_inside_nested_regions_and_branches():
    region = torch.compiler.nested_compile_region(spellings.half_chunk)

    def function(x, cos, sin):
        y = region(region(x, cos, sin), cos, sin)
        branches = spellings.interleaved_unbind, spellings.strided_writes
        return torch.cond(cos.sum() > 0, *branches, (y, cos, sin))

    inputs = rope_inputs()
    with matching() as found, counting() as calls:
        torch.testing.assert_close(fused(function, fullgraph=True)(*inputs), function(*inputs))
    assert found.keys() == {"half", "interleaved", "strided_writes"}
    assert calls == {"numba": 3}


def test_heads_and_pairs_split_in_one_reshape():
    def function(x, cos, sin):
        pairs = torch.view_as_complex(x.float().reshape(2, 16, 4, -1, 2))
        turned = pairs * torch.complex(*spellings.narrow(cos.float(), sin.float()))
        return torch.view_as_real(turned).flatten(2).type_as(x)

    x, cos, sin = rope_inputs(torch.bfloat16)
    with matching() as found:
        assert_like_eager(fused(function), function, (x.flatten(2), cos, sin))
    assert found == {"complex": 1}


def test_special_methods_elsewhere_in_the_graph():
    def function(x, cos, sin):
        mask = torch.Tensor.__ne__(cos, 0).__and__(sin.__eq__(sin))
        return spellings.half_chunk(x, cos, sin) * mask

    with matching() as found:
        assert_like_eager(fused(function), function, rope_inputs(), learned=0)
    assert found == {"half": 1}
