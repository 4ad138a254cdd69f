"""Functions and modules that only look like the usual ones, and code that changes after a patch."""

import importlib.util
import sys

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch import nn

from mindspeed_rope import patch_model
from tests.models.comparing import (
    assert_same,
    launches,
    outputs_and_gradients,
    patch_and_compare,
    randomized,
)

CALLS = []


def turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def oddly_named(x, cos, sin):
    return x * cos + turn(x) * sin


def swapped(x, sin, cos):
    return x * cos - turn(x) * sin


def scaled(x, cos, sin):
    return oddly_named(x, cos, sin) * 1.001


def detached(x, cos, sin):
    return x * cos + turn(x.detach()) * sin


def clamped(x, cos, sin):
    return oddly_named(x, cos, sin) * (x < 4)


def by_length(x, cos, sin):
    return oddly_named(x, cos, sin) if x.shape[-2] < 8 else x


def by_short_length(x, cos, sin):
    return oddly_named(x, cos, sin) if x.shape[-2] < 4 else x * 2


def counting(x, cos, sin):
    CALLS.append(1)
    return oddly_named(x, cos, sin)


def in_place(x, cos, sin):
    x[...] = oddly_named(x.clone(), cos, sin)
    return x


apply_rope = oddly_named


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(32)), 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class EpsilonOutsideRMSNorm(RMSNorm):
    def forward(self, x):
        return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


class OverTokensRMSNorm(RMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.eps) * self.weight


def rms_norm(x, eps):
    return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + eps)


class FamiliarFunctionRMSNorm(RMSNorm):
    def forward(self, x):
        return rms_norm(x, self.eps).pow(1) * self.weight


class FamiliarMethodRMSNorm(RMSNorm):
    def rms_norm(self, x):
        return rms_norm(x, self.eps)

    def forward(self, x):
        return self.rms_norm(x) * self.weight


class FamiliarBufferRMSNorm(RMSNorm):
    def __init__(self):
        super().__init__()
        self.register_buffer("var", torch.zeros(32))  # Until a checkpoint is loaded.

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight + self.var


class EpsilonOfDtypeRMSNorm(RMSNorm):
    def forward(self, x):
        eps = self.eps if x.dtype is torch.float32 else 0.0078
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * self.weight


class WideningRMSNorm(RMSNorm):
    def forward(self, x):
        y = x.float()
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + self.eps)
        return y.type_as(x) * self.weight


class Attention(nn.Module):
    def __init__(self, norm=RMSNorm):
        super().__init__()
        self.proj, self.norm, self.act = nn.Linear(32, 32), norm(), nn.ReLU(inplace=True)

    def forward(self, x, cos, sin):
        q = self.norm(self.proj(x))
        return apply_rope(q, cos, sin)


class ChangesInputInPlace(Attention):
    def forward(self, x, cos, sin):
        x = x + 1
        q = self.norm(x)
        x.mul_(-1)
        return apply_rope(q, cos, sin)


class HandsInputOn(Attention):
    def forward(self, x, cos, sin):
        x = x + 1
        q = self.norm(x)
        self.act(x)
        return apply_rope(q, cos, sin)


class HandsAViewOn(Attention):
    def forward(self, x, cos, sin):
        x = x + 1
        first = x[:1]
        q = self.norm(x)
        self.act(first.transpose(0, 1))
        return apply_rope(q, cos, sin)


class HandsItsBaseOn(Attention):
    def forward(self, x, cos, sin):
        both = x + 1
        q, _ = both.chunk(2)
        q = self.norm(q)
        self.act(both)
        return apply_rope(q, cos, sin)


class ScalesItsResult(Attention):
    def forward(self, x, cos, sin):
        residual = x = self.proj(x)
        x = apply_rope(self.norm(x), cos, sin)
        x *= 2
        return x + residual


class AddsToItsResidual(Attention):
    def forward(self, x, cos, sin):
        x = self.proj(x)
        residual = x
        x = apply_rope(self.norm(x), cos, sin)
        residual += x
        return residual


class ChangesResultInPlace(Attention):
    def forward(self, x, cos, sin):
        q = self.norm(x)
        self.act(q)
        q = apply_rope(q, cos, sin)
        return q


class MaySkipRotation(Attention):
    def forward(self, x, cos, sin):
        x = x + 1
        q = self.norm(x)
        if cos.shape[0] > 100:
            q = apply_rope(q, cos, sin)
        x *= -1
        return q


class ViewsResult(Attention):
    def forward(self, x, cos, sin):
        q = apply_rope(self.norm(x.transpose(1, 2).contiguous()).transpose(1, 2), cos, sin)
        return q.transpose(1, 2).view(-1)


class TwoCalls(Attention):
    def forward(self, x, cos, sin):
        q, k, v = self.norm(x), self.proj(x), x[:, :1] * 2
        q = apply_rope(q, cos, sin)
        k = apply_rope(k, cos, sin)
        again = apply_rope(x, sin, cos)
        again = apply_rope(again, sin, cos)
        x = apply_rope(x, cos=cos, sin=sin)
        v = apply_rope(v, cos=cos, sin=sin)
        return q, k, again, x, v


class ScalesEveryResult(Attention):
    def forward(self, x, cos, sin):
        q, k = self.proj(x), self.proj(x * 2)
        q = apply_rope(q, cos, sin)
        k = apply_rope(k, cos, sin)
        stream, gate = q.flatten(1, 2) + 1, self.proj(cos[0])
        stream = stream + gate * self.proj(k).flatten(1, 2).clone()
        y = self.norm(stream) * (1 + gate) + gate
        q *= 2
        y *= 3
        return q, k, stream, y


def inputs(batch=2, heads=2, tokens=9):
    cos, sin = torch.randn(2, tokens, 32)
    return {"x": torch.randn(batch, heads, tokens, 32) * 3, "cos": cos, "sin": sin}


@pytest.fixture
def use(monkeypatch):
    return lambda name, value: monkeypatch.setitem(globals(), name, value)


@pytest.mark.parametrize("function", [oddly_named, swapped])
def test_a_rotation_is_found_whatever_its_name_and_its_tables(function, use):
    use("apply_rope", function)
    report, counts = patch_and_compare(randomized(Attention()), inputs())
    assert counts == {"RoPE": 1, "QK norm": 1} and not report.left


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (scaled, "none of the rotations"),
        (clamped, "none of the rotations"),
        (detached, "uses detach"),
        (by_length, "the number 8"),
        (counting, "uses CALLS"),
        (in_place, "changes its inputs"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_lookalike_is_left_with_its_reason(function, reason, use):
    use("apply_rope", function)
    CALLS.clear()
    report, counts = patch_and_compare(randomized(Attention()), inputs())
    assert reason in report.left[""] and not counts["RoPE"]
    assert len(CALLS) == (2 if function is counting else 0)


def test_each_kind_of_call_is_proved_and_a_refusal_is_logged(use, caplog):
    use("apply_rope", by_short_length)
    assert patch_and_compare(Attention(), inputs(tokens=3))[1]["RoPE"] == 1
    assert patch_and_compare(Attention(), inputs(tokens=40))[1]["RoPE"] == 0
    assert "a call of apply_rope is not fused" in caplog.text


@pytest.mark.parametrize(
    "norm",
    [
        EpsilonOutsideRMSNorm,
        OverTokensRMSNorm,
        FamiliarFunctionRMSNorm,
        FamiliarMethodRMSNorm,
        FamiliarBufferRMSNorm,
    ],
)
def test_a_lookalike_norm_is_called(norm):
    assert patch_and_compare(randomized(Attention(norm)), inputs())[1] == {"RoPE": 1}


@pytest.mark.parametrize(
    "cls",
    [
        ChangesInputInPlace,
        HandsInputOn,
        HandsAViewOn,
        HandsItsBaseOn,
        ChangesResultInPlace,
        MaySkipRotation,
    ],
)
def test_a_norm_does_not_wait_past_a_change_in_place(cls):
    model, given = randomized(cls()), inputs()
    with torch.no_grad():
        expected = model(**given)
        assert "RoPE" in patch_model(model).fused[""]
        torch.testing.assert_close(model(**given), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("cls", "norms"), [(ScalesItsResult, 1), (AddsToItsResidual, 0)])
def test_training_may_change_a_norms_input_or_a_result_in_place(cls, norms):
    given = {name: tensor.bfloat16() for name, tensor in inputs().items()}
    report, counts = patch_and_compare(cls(WideningRMSNorm).bfloat16(), given, tolerance=0.05)
    assert (counts["RoPE"], counts["QK norm"], counts["norm"]) == (1, norms, 0)
    assert ("changed in place" in report.left.get("norm", "")) == (not norms)


def test_one_result_of_a_launch_may_be_changed_in_place_while_training():
    counts = patch_and_compare(randomized(ScalesEveryResult()), inputs())[1]
    assert counts == {"RoPE": 1, "norm": 1, "modulation": 1, "residual": 1}


def test_an_epsilon_that_depends_on_the_dtype_is_kept():
    norm, x = EpsilonOfDtypeRMSNorm().bfloat16(), torch.randn(2, 9, 32).bfloat16() / 50
    expected = norm(x)
    patch_model(norm)
    assert torch.equal(norm(x), expected)


def test_float64_angles_keep_their_precision(use):
    def by_angles(x, angles, _):
        return oddly_named(x, angles.cos().float(), angles.sin().float())

    use("apply_rope", by_angles)
    given = inputs() | {"cos": torch.rand(9, 32, dtype=torch.float64) * 1e6, "sin": None}
    assert "angles are in float64" in patch_and_compare(Attention(), given)[0].left[""]


def test_the_report_follows_the_probes_of_later_calls(use):
    use("apply_rope", by_short_length)
    report = patch_model(model := Attention())
    assert report.fused[""] == ("RoPE", "QK norm") and not report.left
    model(**inputs(tokens=40))
    assert list(report.fused) == ["norm"] and "a call of apply_rope is not" in report.left[""]
    model(**inputs(tokens=3))
    assert report.fused[""] == ("RoPE", "QK norm") and list(report.left) == [""]


def test_a_model_in_float64_ends_up_reported_as_left():
    report = patch_model(model := Attention().double())
    model(**{name: tensor.double() for name, tensor in inputs().items()})
    assert not report.fused and list(report.left) == ["", "norm"]


def test_a_probe_is_small_when_tokens_are_as_many_as_channels(monkeypatch):
    patch_model(norm := nn.RMSNorm(512))
    shapes, stock = [], nn.functional.rms_norm
    monkeypatch.setattr(
        nn.functional, "rms_norm", lambda x, *rest: shapes.append(x.shape) or stock(x, *rest)
    )
    with launches() as counts:
        norm(torch.randn(2, 512, 512))
    assert counts == {"norm": 1} and set(shapes) == {(2, 5, 512)}


def test_a_weight_may_be_sharded_away_at_patch_time():
    model = randomized(Attention())
    expected = outputs_and_gradients(model, given := inputs())
    whole, model.norm.weight.data = model.norm.weight.data, torch.empty(0)
    assert not patch_model(model).left
    model.norm.weight.data = whole
    with launches() as counts:
        assert_same(outputs_and_gradients(model, given), expected)
    assert counts["QK norm"] == 1


def test_two_calls_share_a_launch_only_if_they_are_alike_and_independent():
    assert patch_and_compare(randomized(TwoCalls()), inputs())[1]["RoPE"] == 1 + 2 + 2


def test_the_output_keeps_the_layout_that_the_model_relies_on():
    assert patch_and_compare(randomized(ViewsResult()), inputs())[1]["QK norm"] == 1


@pytest.mark.parametrize("change", ["function", "helper", "eps", "norm", "forward", "float64"])
def test_a_change_after_the_patch_is_followed(change, use, monkeypatch):
    stock, given = randomized(Attention()), inputs()
    model = Attention()
    model.load_state_dict(stock.state_dict())
    patch_model(model)
    model(**given)
    for each in stock, model:
        if change == "function":
            use("apply_rope", scaled)
        elif change == "helper":
            use("turn", torch.neg)
        elif change == "eps":
            each.norm.eps = 0.5
        elif change == "norm":
            each.norm = nn.Tanh()
        elif change == "forward":
            monkeypatch.setattr(RMSNorm, "forward", OverTokensRMSNorm.forward)
        else:
            each.double()
            given = {name: tensor.double() for name, tensor in given.items()}
    with launches():
        assert_same(outputs_and_gradients(model, given), outputs_and_gradients(stock, given))


def test_learned_tables_get_their_gradients():
    model = randomized(Attention())
    model.cos, model.sin = map(nn.Parameter, torch.randn(2, 9, 32))
    expected = outputs_and_gradients(
        model, given := inputs() | {"cos": model.cos, "sin": model.sin}
    )
    patch_model(model)
    assert_same(outputs_and_gradients(model, given), expected)


@hypothesis.given(
    batch=st.integers(1, 6),
    tokens=st.sampled_from([1, 2, 5, 6, 32, 33]),
    order=st.permutations(range(3)),
    table_axes=st.sets(st.sampled_from([0, 2])),
)
def test_any_layout_of_inputs_and_tables(batch, tokens, order, table_axes):
    shape = batch, 2, tokens
    x = torch.randn([shape[axis] for axis in order] + [32]).permute(*map(order.index, range(3)), 3)
    cos, sin = torch.randn(2, *(n if a in table_axes else 1 for a, n in enumerate(shape)), 32)
    model = randomized(Attention())
    model.proj = nn.Identity()
    expected = model(x, cos, sin)
    patch_model(model)
    with launches() as counts:
        found = model(x, cos, sin)
    assert counts == {"RoPE": 1, "QK norm": 1}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert found.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_source_that_is_not_what_was_imported_is_left(change, tmp_path, monkeypatch):
    path = tmp_path / f"{change}.py"
    text = f"""from {__name__} import Attention, apply_rope
class Layer(Attention):
    def forward(self, x, cos, sin):
        return apply_rope(self.norm(x), cos, sin) + 1
"""
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(change, path)
    monkeypatch.setitem(sys.modules, change, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    path.write_text(text.replace("+ 1", "- 1")) if change == "edited" else path.unlink()
    report, counts = patch_and_compare(module.Layer(), inputs())
    assert "source" in report.left[""] and not counts["RoPE"]
