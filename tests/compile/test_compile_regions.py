"""The regions that take in a neighbour, the libraries' own spellings, and later writes."""

import importlib
import logging
import operator
from functools import partial
from unittest.mock import ANY

import pytest
import torch
import torch.nn.functional as F

import mindspeed_rope
from tests.compile import spellings
from tests.compile.compiling import (
    IN_FP32,
    assert_like_eager,
    fused,
    matching,
    norm_inputs,
    rope_inputs,
)
from tests.compile.spellings import half_chunk, narrow, norm, norm_plain, rms
from tests.targets import counting

QK_NORM = {"half": 1, "qk_norm": 1}


def check(function, inputs, expected, learned=1, calls=None, options=None, **settings):
    with matching() as found, counting() as counted:
        compiled = fused(function, options, fullgraph=True, **settings)
        assert_like_eager(compiled, function, inputs, learned)
    assert found == expected
    assert calls is None or counted == {"numba": calls}


def library(module, name):
    return getattr(importlib.import_module(module), name)


def deepseek(rotation, x, cos, sin):
    q, k = rotation(x.transpose(1, 2), x[:, None, :, 0], cos[:, :, 0], sin[:, :, 0])
    return q + k


def ltx2(rotation, x, cos, sin):
    """Each head has its own angles."""
    tables = (t.reshape(1, 4, 4, 64)[..., :32].repeat(2, 1, 4, 1) for t in (cos, sin))
    return rotation(x.flatten(2), tuple(tables))


def flux_matrices(rotation, x, cos, sin):
    return torch.sub(*rotation(x, 2 * x, spellings.matrices(cos, sin)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype, learned", [(torch.float32, 3), (torch.bfloat16, 1)])
@pytest.mark.parametrize(
    "caller, module, name, expected",
    [
        (
            deepseek,
            "transformers.models.deepseek_v3.modeling_deepseek_v3",
            "apply_rotary_pos_emb_interleave",
            {"interleaved": 2},
        ),
        (
            ltx2,
            "diffusers.models.transformers.transformer_ltx2",
            "apply_split_rotary_emb",
            {"strided_writes": 1},
        ),
        (
            flux_matrices,
            "diffusers.models.transformers.transformer_hidream_image",
            "apply_rope",
            {"matrix": 2},
        ),
    ],
)
def test_rotations_of_the_libraries(caller, module, name, expected, dtype, learned):
    function, inputs = partial(caller, library(module, name)), rope_inputs(dtype)
    check(function, inputs, expected, learned, (1 + min(learned, 2)) * sum(expected.values()))


# These take x [B,S,N,D], a weight and a bias [N·D], and the tables.


def per_head(x, weight, bias, cos, sin):
    normed = weight[:64] * rms(x.float()).to(x.dtype)
    return half_chunk(*(t.transpose(1, 2) for t in (normed, cos, sin)))


def heads_first_with_partial_rotary(x, weight, bias, cos, sin):
    x, cos, sin = (t.transpose(1, 2) for t in (x, cos, sin))
    return spellings.half_partial((rms(x) * (1 + weight[::4])).type_as(x), cos, sin)


def layer_norm_per_head(x, weight, bias, cos, sin):
    return half_chunk(norm(x, weight[:64], bias[:64]), cos, sin)


def across_heads(x, weight, bias, cos, sin):
    normed = F.rms_norm(x.flatten(2), (256,), weight, 1e-3).unflatten(2, (4, -1))
    return spellings.half_head_first(normed, cos, sin)


def qk_inputs(dtype=torch.float32, shape=(2, 16, 4, 64)):
    x, cos, sin = rope_inputs(dtype, shape=shape)
    return x, torch.randn(256).to(dtype), torch.randn(256).to(dtype), cos, sin


@pytest.mark.parametrize(
    "function", [per_head, heads_first_with_partial_rotary, layer_norm_per_head, across_heads]
)
def test_qk_norm_with_rope(function):
    check(function, qk_inputs(), QK_NORM, learned=2 + (function is layer_norm_per_head), calls=2)


def test_qk_norm_in_bf16():
    check(per_head, qk_inputs(torch.bfloat16), QK_NORM, calls=2)


def heads_of_a_key(x, weight, bias, cos, sin):
    q, k = (rms(t) * w[:64] for t, w in ((x, weight), (x[:, :, :1] + 1, bias)))
    return torch.sub(*(spellings.half_head_first(t, cos, sin) for t in (q, k)))


def key_from_the_query(x, weight, bias, cos, sin):
    return half_chunk(half_chunk(x, cos, sin), cos, sin)


def key_written_after_the_query(x, weight, bias, cos, sin):
    k = x + 1
    q = half_chunk(x, cos, sin)
    k += 1
    return q - half_chunk(k, cos, sin)


def key_with_other_tables(x, weight, bias, cos, sin):
    return half_chunk(x, cos, sin) - half_chunk(x, sin, cos)


@pytest.mark.parametrize(
    "function, calls",
    [
        (heads_of_a_key, 1),
        (key_from_the_query, 2),
        (key_written_after_the_query, 2),
        (key_with_other_tables, 2),
    ],
)
def test_query_and_key_share_a_launch_in_inference(function, calls):
    check(function, qk_inputs(), ANY, 0, calls)


def norm_read_elsewhere(x, weight, bias, cos, sin):
    normed = rms(x)
    return half_chunk(normed, cos, sin) * normed.sin()


def norm_of_two_heads(x, weight, bias, cos, sin):
    return half_chunk(rms(x.view(2, 16, 2, 128)).view(x.shape), cos, sin)


def norm_along_tokens(x, weight, bias, cos, sin):
    return half_chunk(rms(x.transpose(1, 3)).transpose(1, 3).contiguous(), cos, sin)


def norm_across_heads_with_their_own_angles(x, weight, bias, cos, sin):
    return half_chunk(rms(x.flatten(2)).view(x.shape), cos * weight.view(4, 64), sin)


def norm_of_more_than_is_rotated(x, weight, bias, cos, sin):
    return half_chunk(rms(x)[..., :32], *narrow(cos, sin))


def norm_with_a_weight_for_each_head(x, weight, bias, cos, sin):
    return half_chunk(rms(x) * weight.view(4, 64), cos, sin)


def norm_input_overwritten(x, weight, bias, cos, sin):
    x = x + 1
    normed = rms(x)
    x += 1
    return half_chunk(normed, cos, sin)


@pytest.mark.parametrize(
    "function",
    [
        norm_read_elsewhere,
        norm_of_two_heads,
        norm_along_tokens,
        norm_across_heads_with_their_own_angles,
        norm_of_more_than_is_rotated,
        norm_with_a_weight_for_each_head,
        norm_input_overwritten,
    ],
)
def test_a_norm_that_stays_outside_the_rotation(function):
    check(function, qk_inputs(), {"half": 1}, 0, options={"mindspeed_rope.compiler": "eager"})


def test_learned_tables_switches_and_eager_rounding_leave_the_norm_outside():
    check(layer_norm_per_head, qk_inputs(), {"half": 1}, learned=5)
    check(per_head, qk_inputs(), {"half": 1}, 0, options={"mindspeed_rope.qk_norm": False})
    with mindspeed_rope.configure(rounding="eager"):
        check(per_head, qk_inputs(), {"half": 1}, 0)


# These take x and branch [B,S,H], and gate, scale and shift [B,H].


def residual_alone(x, branch, gate, scale, shift):
    return x + gate[:, None] * branch


def residual_and_modulated_norm(x, branch, gate, scale, shift):
    x = (x.float() + branch * gate[:, None].float()).type_as(x)
    return norm_plain(x.float(), scale, shift).type_as(x) * x


def residual_per_token_and_rms(x, branch, gate, scale, shift):
    x = torch.addcmul(x, branch, gate[:, None] * branch.cos())
    return (rms(x) * (1 + scale[:, None]) + shift[:, None]) * x


def ungated_residual(x, branch, gate, scale, shift):
    x = x + branch
    return norm_plain(x, scale, shift) * x * gate[0]


def residual_and_plain_norm(x, branch, gate, scale, shift):
    x = x + gate[0] * branch
    return F.linear(norm(x, scale[0], shift[0]), torch.eye(32, dtype=x.dtype)) * x


def residual_inputs(dtype=torch.float32, shape=(2, 6, 32)):
    (x, scale, shift), (branch, gate, _) = norm_inputs(dtype, shape), norm_inputs(dtype, shape)
    return x, branch, gate, scale, shift


WITH_SUM = {"adalayernorm": 1, "residual_norm": 1}


@pytest.mark.parametrize(
    "function, expected, learned",
    [
        (residual_alone, {"gated_residual": 1}, 3),
        (residual_and_modulated_norm, WITH_SUM, 5),
        (residual_per_token_and_rms, {"adarmsnorm": 1, "residual_norm": 1}, 5),
        (ungated_residual, WITH_SUM, 5),
        (residual_and_plain_norm, {"residual_norm": 1}, 5),
    ],
)
def test_residual(function, expected, learned):
    options = {
        f"mindspeed_rope.{name}": True
        for name in expected.keys() & {"gated_residual", "adarmsnorm"}
    }
    check(function, residual_inputs(), expected, learned, calls=2, options=options)


def test_a_lone_residual_and_a_lone_rms_are_left_to_inductor_where_that_wins(monkeypatch):
    check(spellings.rms_builtin, norm_inputs(), {}, 1)
    monkeypatch.setattr("mindspeed_rope.compile.norm._LEAST_RMS_BYTES", 0)
    check(spellings.rms_builtin, norm_inputs(), {}, 0)
    check(spellings.rms_builtin, norm_inputs(), {"adarmsnorm": 1}, 1)
    check(residual_alone, residual_inputs(), {}, 0)


def test_residual_in_bf16():
    check(residual_and_modulated_norm, residual_inputs(torch.bfloat16), WITH_SUM, 2, calls=2)


def residual_and_weighted_rms(x, branch, gate, scale, shift):
    return scale[0] * rms(x + gate[0] * branch)


@pytest.mark.parametrize(
    "function, inputs",
    [
        (spellings.rms_builtin, norm_inputs),
        (residual_and_weighted_rms, residual_inputs),
        (per_head, qk_inputs),
    ],
)
def test_a_region_leaves_no_arithmetic_behind(function, inputs):
    left = set()

    def compiler(module, _):
        left.update(node.target for node in module.graph.nodes)
        return module

    check(
        function,
        inputs(),
        ANY,
        0,
        calls=1,
        options={"mindspeed_rope.compiler": compiler, **IN_FP32},
    )
    assert left.isdisjoint({operator.add, operator.mul})


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, inputs, expected",
    [
        (layer_norm_per_head, qk_inputs, QK_NORM),
        (residual_and_modulated_norm, residual_inputs, WITH_SUM),
    ],
)
def test_a_number_of_tokens_that_depends_on_data(function, inputs, expected):
    def of_some_tokens(x, *others):
        kept = (x[0].flatten(1)[:, 0] > 0).nonzero()[:, 0]
        given = [t[:1] if t.dim() > 1 else t for t in (x, *others)]
        return function(*(t[:, kept] if t.dim() > 2 else t for t in given))

    check(of_some_tokens, inputs(), expected, 2)


def residual_read_before_its_norm(x, branch, gate, scale, shift):
    x = x + gate[:, None] * branch.sin()
    return norm_plain(x, x.mean(1), shift)


def residual_with_a_hook(x, branch, gate, scale, shift):
    x = x + gate[:, None] * branch.sin()
    y = norm_plain(x, scale, shift)
    x.register_hook(lambda grad: 3 * grad)
    return y * x


def residual_that_broadcasts(x, branch, gate, scale, shift):
    return norm_plain(x[:1] + gate[:, None] * branch, scale, shift)


def residual_subtracted(x, branch, gate, scale, shift):
    return norm_plain(x - gate[:, None] * branch, scale, shift)


@pytest.mark.parametrize(
    "function",
    [
        residual_read_before_its_norm,
        residual_with_a_hook,
        residual_that_broadcasts,
        residual_subtracted,
    ],
)
def test_a_residual_that_stays_outside_the_norm(function):
    check(function, residual_inputs(), {"adalayernorm": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, inputs, width, expected",
    [
        (across_heads, qk_inputs, (4, 64), QK_NORM),
        (residual_and_modulated_norm, residual_inputs, (32,), WITH_SUM),
    ],
)
def test_one_graph_serves_every_length(function, inputs, width, expected):
    compiled = fused(function, dynamic=True, fullgraph=True)
    with matching() as found:
        for leading in ((3, 17), (2, 4), (4, 32), (5, 64)):
            assert_like_eager(compiled, function, inputs(shape=(*leading, *width)))
    assert found == expected


# Eager code saves a cast of the tensor that each of these overwrites, or nothing of it.


def norm_input_written(x, scale, shift):
    x = x * 2
    h = spellings.norm_in_fp32(x, scale, shift)
    x += h
    return x


def scale_written_through_a_view(x, scale, shift):
    scale = scale * 2
    h = norm_plain(x, scale, shift)
    scale[0].mul_(2)
    return h + scale[:, None]


def residual_operands_written(x, scale, shift):
    x, branch = x * 2, x.sin()
    h = norm_plain(x + branch, scale, shift)
    x.neg_()
    return h + x + F.relu(branch, inplace=True)


def rotated_in_place_by_learned_angles(x, cos, sin):
    x = x * 2
    x[:, :, 2:] = spellings.half_in_fp32(x[:, :, 2:], cos, sin)
    return x


def tables_written(x, cos, sin):
    cos = cos * 2
    y = spellings.half_in_fp32(x, cos, sin)
    cos += 1
    return y * cos


def qk_norm_input_written(x, cos, sin):
    x = x * 2
    x[:, :, 2:] = half_chunk(rms(x[:, :, 2:].float()).to(x.dtype), cos, sin)
    return x


def result_of_an_earlier_site_written(x, cos, sin):
    x = spellings.half_in_fp32(x, cos, sin)
    x[:, :, 2:] = spellings.half_in_fp32(x[:, :, 2:], cos, sin)
    return x


@pytest.mark.parametrize(
    "function, inputs, learned, expected",
    [
        (norm_input_written, norm_inputs, 3, {"adalayernorm": 1}),
        (scale_written_through_a_view, norm_inputs, 3, {"adalayernorm": 1}),
        (residual_operands_written, norm_inputs, 1, WITH_SUM),
        (rotated_in_place_by_learned_angles, rope_inputs, 3, {"half": 1}),
        (tables_written, rope_inputs, 1, {"half": 1}),
        (qk_norm_input_written, rope_inputs, 1, QK_NORM),
        (result_of_an_earlier_site_written, rope_inputs, 3, {"half": 2}),
    ],
)
def test_a_later_write_to_an_input(function, inputs, learned, expected):
    check(function, inputs(torch.bfloat16), expected, learned)


@pytest.fixture
def cuda_defaults(monkeypatch):
    monkeypatch.setattr("mindspeed_rope.compile.site.FUSING_DEVICES", ("cpu",))


def attention(x, weight, cos, sin, before=lambda q: q, after=lambda q: q):
    q = F.linear(x.flatten(2), weight).view(x.shape)
    q = after(spellings.half_head_first(before(q), cos, sin))
    return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize(
    "neighbours, expected",
    [
        ({}, {"half": 1}),
        ({"before": rms}, QK_NORM),
        ({"before": torch.sin}, {}),
        ({"after": lambda q: torch.cat((q, q), 2)}, {}),
    ],
)
def test_cuda_takes_a_rotation_only_with_all_its_neighbours(
    cuda_defaults, caplog, neighbours, expected
):
    x, cos, sin = rope_inputs()
    with caplog.at_level(logging.INFO, "mindspeed_rope.compile"):
        check(partial(attention, **neighbours), (x, torch.eye(256) / 4, cos, sin), expected, 0)
    assert ("Inductor can fuse it with" in caplog.text) == (not expected)


def test_cuda_takes_a_norm_with_its_residual_but_not_after_it(cuda_defaults):
    def block(x, weight, gate, scale, shift):
        x = x + gate[:, None] * F.dropout(F.linear(x, weight), 0.0)
        return F.linear(norm_plain(x, scale, shift), weight) * x

    x, _, *modulation = residual_inputs()
    inputs = x, torch.randn(32, 32), *modulation
    check(block, inputs, WITH_SUM, 0)
    check(block, inputs, {}, 0, options={"mindspeed_rope.residual_norm": False})
    forced = {"mindspeed_rope.residual_norm": False, "mindspeed_rope.adalayernorm": True}
    check(block, inputs, {"adalayernorm": 1}, 0, options=forced)
