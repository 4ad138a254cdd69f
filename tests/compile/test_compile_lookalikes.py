"""Code that resembles a pattern, or that cannot safely be replaced, stays and keeps its values."""

import pytest
import torch
import torch.nn.functional as F

from tests.compile import spellings
from tests.compile.compiling import IN_FP32, fused, matching, norm_inputs, passes, rope_inputs
from tests.compile.spellings import narrow, norm, rms, turn_halves, turn_pairs

ROTATIONS, NORMS = [], []


def listed(functions):
    return lambda function: functions.append(function) or function


@listed(ROTATIONS)
def flipped_sign(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((b, -a), -1) * sin


@listed(ROTATIONS)
def subtracted(x, cos, sin):
    return x * cos - turn_pairs(x) * sin


@listed(ROTATIONS)
def halves_not_swapped(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-a, b), -1) * sin


@listed(ROTATIONS)
def another_axis(x, cos, sin):
    a, b = x.chunk(2, 2)
    return x * cos + torch.cat((-b, a), 2) * sin


@listed(ROTATIONS)
def cut_along_another_axis(x, cos, sin):
    a, b = (part.reshape(2, 16, 4, 32) for part in x.chunk(2, 1))
    return x * cos + torch.cat((-b, a), -1) * sin


@listed(ROTATIONS)
def uneven_halves(x, cos, sin):
    return x * cos + torch.cat((-x[..., 30:], x[..., :30]), -1) * sin


@listed(ROTATIONS)
def overlapping_halves(x, cos, sin):
    return x * cos + torch.cat((-x[..., 31:63], x[..., :32]), -1) * sin


@listed(ROTATIONS)
def pairs_joined_as_halves(x, cos, sin):
    return x * cos + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * sin


@listed(ROTATIONS)
def halves_joined_as_pairs(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.stack((-b, a), -1).flatten(-2) * sin


@listed(ROTATIONS)
def pairs_shuffled_when_merged(x, cos, sin):
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).transpose(-1, -2).flatten(-2)
    return x * cos + turned * sin


@listed(ROTATIONS)
def two_inputs(x, cos, sin):
    return x * cos + turn_halves(x.flip(0)) * sin


@listed(ROTATIONS)
def other_heads(x, cos, sin):
    return x[:, :, :2] * cos + turn_halves(x[:, :, 2:]) * sin


@listed(ROTATIONS)
def transposed_square(x, cos, sin):
    x, cos, sin = (t[:, :4] for t in (x, cos, sin))
    return x * cos + turn_halves(x.transpose(1, 2)) * sin


@listed(ROTATIONS)
def scaled_sum(x, cos, sin):
    return torch.add(x * cos, turn_halves(x) * sin, alpha=2)


@listed(ROTATIONS)
def intermediate_used_elsewhere(x, cos, sin):
    turned = turn_halves(x)
    return (x * cos + turned * sin) * turned


@listed(ROTATIONS)
def intermediate_rounded(x, cos, sin):
    return (x * cos).bfloat16() + turn_halves(x) * sin


@listed(ROTATIONS)
def one_side_rounded(x, cos, sin):
    return x * cos + turn_halves(x.bfloat16().float()) * sin


@listed(ROTATIONS)
def one_side_detached(x, cos, sin):
    return x * cos + turn_halves(x.detach()) * sin


@listed(ROTATIONS)
def one_side_without_gradients(x, cos, sin):
    with torch.no_grad():
        turned = turn_halves(x)
    return x * cos + turned * sin


@listed(ROTATIONS)
def input_overwritten_midway(x, cos, sin):
    x = x + 1
    turned = turn_halves(x)
    x += 1
    return x * cos + turned * sin


@listed(ROTATIONS)
def input_overwritten_by_a_flag(x, cos, sin):
    x = x + 1
    turned = turn_halves(x)
    F.relu(x, True)
    return x * cos + turned * sin


@listed(ROTATIONS)
def copy_taken_before_a_write(x, cos, sin):
    x = x + 1
    before = x.clone()
    x[0] = 1
    return x * cos + turn_halves(before) * sin


@listed(ROTATIONS)
def transposed_in_place_later(x, cos, sin):
    x, cos, sin = (t[:, :4].clone() for t in (x, cos, sin))
    y = x * cos + turn_halves(x) * sin
    return y + x.transpose_(1, 2)


@listed(ROTATIONS)
def tables_larger_than_the_input(x, cos, sin):
    return spellings.half_chunk(x[:, :1], cos, sin)


@listed(ROTATIONS)
def one_angle_for_all_channels(x, cos, sin):
    return spellings.half_chunk(x, cos[..., :1], sin[..., :1])


@listed(ROTATIONS)
def two_parts_with_flipped_sign(x, cos, sin):
    (a, b), (cos, sin) = x.chunk(2, -1), narrow(cos, sin)
    return torch.cat((a * cos + b * sin, b * cos - a * sin), -1)


@listed(ROTATIONS)
def two_parts_with_other_tables(x, cos, sin):
    (a, b), (c, s) = x.chunk(2, -1), narrow(cos, sin)
    return torch.cat((a * c - b * s, b * cos[..., 32:] + a * s), -1)


@listed(ROTATIONS)
def two_parts_with_tables_exchanged(x, cos, sin):
    (a, b), (cos, sin) = x.chunk(2, -1), narrow(cos, sin)
    return torch.cat((a * cos - b * sin, a * cos + b * sin), -1)


@listed(ROTATIONS)
def three_parts_with_another_tail(x, cos, sin):
    a, b, (cos, sin) = x[..., :16], x[..., 16:32], narrow(*narrow(cos, sin))
    return torch.cat((a * cos - b * sin, a * sin + b * cos, x[..., :32]), -1)


@listed(ROTATIONS)
def complex_quotient(x, cos, sin):
    freqs = torch.complex(*narrow(cos + 2, sin))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) / freqs)


@listed(ROTATIONS)
def complex_conjugate_of_the_input(x, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs.conj() * torch.complex(*narrow(cos, sin)))


def written(x, cos, sin, first, second, between=lambda out: 0):
    a, b, (cos, sin), out = x[..., ::2], x[..., 1::2], narrow(cos, sin), torch.zeros_like(x)
    out[first] = a * cos - b * sin
    extra = between(out)
    out[second] = a * sin + b * cos
    return out + extra


EVEN, ODD = (..., slice(0, None, 2)), (..., slice(1, None, 2))


@listed(ROTATIONS)
def writes_exchanged(x, cos, sin):
    return written(x, cos, sin, ODD, EVEN)


@listed(ROTATIONS)
def writes_to_one_place(x, cos, sin):
    return written(x, cos, sin, EVEN, EVEN)


@listed(ROTATIONS)
def writes_read_midway(x, cos, sin):
    return written(x, cos, sin, EVEN, ODD, lambda out: out * 2)


@listed(ROTATIONS)
def writes_over_the_input(x, cos, sin):
    x, (cos, sin) = x.detach().clone() + 0 * x, narrow(cos, sin)
    a, b = x[..., ::2], x[..., 1::2]
    x[..., ::2] = a * cos - b * sin
    x[..., 1::2] = a * sin + b * cos
    return x


@listed(ROTATIONS)
def pairs_to_halves_exchanged(x, cos, sin):
    a, b, (cos, sin) = x[..., 1::2], x[..., 0::2], narrow(cos, sin)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@listed(ROTATIONS)
def added_to_the_wrong_halves(x, cos, sin):
    return spellings.added_to_halves(x, cos, sin, first=1)


@listed(ROTATIONS)
def added_without_a_sign(x, cos, sin):
    return spellings.added_to_halves(x, cos, sin, sign=1)


@listed(ROTATIONS)
def added_and_read_midway(x, cos, sin):
    return spellings.added_to_halves(x, cos, sin, between=torch.sin)


@listed(ROTATIONS)
def matrix_of_one_member(x, cos, sin):
    a, both = x[..., ::2, None], spellings.matrices(cos, sin)
    return both[..., 0] * a + both[..., 1] * a


@listed(ROTATIONS)
def matrix_of_halves(x, cos, sin):
    (a, b), both = x[..., None].chunk(2, -2), spellings.matrices(cos, sin)
    return both[..., 0] * a + both[..., 1] * b


@listed(ROTATIONS)
def under_vmap(x, cos, sin):
    return torch.vmap(spellings.half_chunk, (0, None, None))(x, cos[0], sin[0])


@listed(ROTATIONS)
def under_jvp(x, cos, sin):
    return torch.func.jvp(lambda x: spellings.half_chunk(x, cos, sin), (x,), (2 * x,))[1]


@listed(ROTATIONS)
def in_float64(x, cos, sin):
    return spellings.half_chunk(x.double(), cos, sin)


@listed(ROTATIONS)
def one_position(x, cos, sin):
    return spellings.half_chunk(x[:, :1], cos[:, :1], sin[:, :1])


@listed(ROTATIONS)
def no_tokens(x, cos, sin):
    return spellings.half_chunk(x[:, :0], cos[:, :0], sin[:, :0])


@listed(NORMS)
def norm_over_two_axes(x, scale, shift):
    return F.layer_norm(x, x.shape[1:]) * (1 + scale[:, None]) + shift[:, None]


@listed(NORMS)
def norm_minus_scale(x, scale, shift):
    return norm(x) * (1 - scale[:, None]) + shift[:, None]


@listed(NORMS)
def norm_two_plus_scale(x, scale, shift):
    return norm(x) * (2 + scale[:, None]) + shift[:, None]


@listed(NORMS)
def norm_used_elsewhere(x, scale, shift):
    normed = norm(x)
    return (normed * (1 + scale[:, None]) + shift[:, None]) * normed


@listed(NORMS)
def norm_with_part_of_a_gain(x, scale, shift):
    return norm(x) * (1 + scale)[1:, None] + shift[:, None]


@listed(NORMS)
def norm_smaller_than_its_scale(x, scale, shift):
    return norm(x[0]) * (1 + scale[:, None]) + shift[:, None]


@listed(NORMS)
def norm_input_overwritten(x, scale, shift):
    x = x + 1
    normed = norm(x)
    x.mul_(x)
    return normed * (1 + scale[:, None]) + shift[:, None]


def modulated(normed, scale, shift):
    return normed * (1 + scale[:, None]) + shift[:, None]


@listed(NORMS)
def rms_along_tokens(x, scale, shift):
    return modulated(x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3), scale, shift)


@listed(NORMS)
def rms_of_another_tensor(x, scale, shift):
    return modulated(x * torch.rsqrt(x.flip(0).pow(2).mean(-1, True) + 1e-3), scale, shift)


@listed(NORMS)
def rms_of_fourth_powers(x, scale, shift):
    return modulated(x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-3), scale, shift)


@listed(NORMS)
def rms_with_detached_statistics(x, scale, shift):
    return modulated(x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + 1e-3), scale, shift)


@listed(NORMS)
def rms_with_a_tensor_for_eps(x, scale, shift):
    return modulated(rms(x, scale[0].abs()), scale, shift)


@listed(NORMS)
def rms_with_one_weight_for_all_channels(x, scale, shift):
    return modulated(rms(x) * scale[0, :1], scale, shift)


@listed(NORMS)
def rms_with_a_zero_centered_weight(x, scale, shift):
    return rms(x) * (1 + scale[0])


@listed(NORMS)
def residual_and_plain_norm_of_a_branch_that_inductor_computes(x, scale, shift):
    return norm(x + scale[:, None] * x.sin())


@listed(NORMS)
def residual_with_one_gate_for_all_channels(x, scale, shift):
    return norm(x + x[..., :1] * F.linear(x, scale.repeat(16, 1)))


@listed(NORMS)
def ungated_residual_with_a_plain_norm(x, scale, shift):
    return norm(x + F.linear(x, scale.repeat(16, 1)))


@pytest.mark.parametrize("function", ROTATIONS + NORMS, ids=lambda function: function.__name__)
def test_left_alone(function):
    inputs = norm_inputs() if function in NORMS else rope_inputs()
    options = {"mindspeed_rope.compiler": "eager", **IN_FP32}
    with matching() as found:
        actual = fused(function, options, fullgraph=True)(*inputs)
    assert found == {}
    assert torch.equal(actual, function(*inputs))


def test_another_tail_stays_outside_the_rotation():
    def function(x, cos, sin):
        return torch.cat((spellings.half_chunk(x[..., :32], *narrow(cos, sin)), x[..., 31:]), -1)

    inputs = rope_inputs()
    with matching() as found:
        torch.testing.assert_close(fused(function)(*inputs), function(*inputs))
    assert found == {"half": 1}


def test_a_result_that_is_read_before_its_cast_is_not_rounded():
    def function(x, cos, sin):
        y = spellings.half_chunk(x, cos, sin)
        return y.bfloat16(), y

    inputs = rope_inputs(torch.bfloat16, torch.float32)
    with matching() as found:
        torch.testing.assert_close(fused(function)(*inputs), function(*inputs))
    assert found == {"half": 1}


def test_a_result_that_lends_its_dtype_is_not_rounded():
    def function(x, cos, sin):
        y = spellings.half_chunk(x, cos, sin)
        return y.bfloat16(), torch.arange(4096).type_as(y)

    inputs = rope_inputs(torch.bfloat16, torch.float32)
    with matching() as found:
        torch.testing.assert_close(fused(function)(*inputs), function(*inputs))
    assert found == {"half": 1}


def test_a_complex_table_that_comes_first_is_not_taken_for_the_input():
    def function(x, cos, sin):
        table, pairs = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) for t in (cos, x))
        return torch.view_as_real(table * pairs).flatten(3)

    inputs = rope_inputs()
    with matching() as found:
        torch.testing.assert_close(fused(function, IN_FP32)(*inputs), function(*inputs))
    assert found == {"complex": 1}


def test_a_hook_on_a_cast_still_sees_its_gradient():
    def function(x, cos, sin):
        wide = x.float()
        y = spellings.half_chunk(wide, cos, sin).bfloat16()
        wide.register_hook(lambda grad: grad * 3)
        return y

    inputs = rope_inputs(torch.bfloat16, torch.float32)
    torch.testing.assert_close(passes(fused(function), inputs, 1), passes(function, inputs, 1))
