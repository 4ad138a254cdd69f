"""RMSNorm and the gated residual against float64, on each back end."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_rope.ops.norm import residual_norm, scale_shift_norm
from tests.ops.norm.norm_reference import NAMES, VIEWS, adaln, check, inputs, inside_nan
from tests.ops.norm.norm_targets import on_targets, on_trainable
from tests.reference import DTYPES, assert_rounded
from tests.targets import counting

AFFINE = {"layer": "wb", "rms": "w", "none": ""}


def _inputs(target, kind, layouts, shape=(2, 3, 40), dtype=torch.float32, **options):
    layouts = (None, None, *layouts[2:]) if kind == "none" else layouts
    return inputs(shape, dtype, target.device, layouts, AFFINE[kind], **options)


@on_trainable
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["BH", "BSH", None])
def test_rms_norm_with_and_without_modulation(target, dtype, layout):
    tensors = _inputs(target, "rms", (layout, layout), (2, 3, 70), dtype)
    tensors[0] += 3
    with counting() as calls:
        check(tensors, kind="rms")
    assert calls == {target.backend: 2}


@on_trainable
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", AFFINE)
@pytest.mark.parametrize("layout", ["B1H", "BSH"])
def test_a_gated_residual_alone_and_with_each_norm(target, dtype, kind, layout):
    with counting() as calls:
        check(_inputs(target, kind, (layout,) * 3, (2, 3, 64), dtype), kind=kind)
    assert calls == {target.backend: 2}


@on_trainable
@pytest.mark.parametrize("present", [*itertools.product((None, "BH"), repeat=3)][:-1], ids=str)
def test_scale_shift_and_gate_are_each_optional(target, present):
    check(_inputs(target, "layer", present, dtype=torch.bfloat16))


@on_trainable
def test_a_residual_without_a_gate_is_a_sum(target):
    check(_inputs(target, "none", (None,) * 3), kind="none")


@on_trainable
@pytest.mark.parametrize("layout", ["H", "1H", "11H", "1SH"])
def test_modulation_that_the_samples_share(target, layout):
    check(_inputs(target, "layer", (layout,) * 3, dtype=torch.bfloat16))


@on_trainable
@pytest.mark.parametrize("kind", ["layer", "none"])
@pytest.mark.parametrize("layout", ["B1H", "BSH"])
def test_fp32_modulation_beside_bf16_as_in_wan(target, kind, layout):
    tensors = _inputs(target, kind, (layout,) * 3, dtype=torch.bfloat16, other=torch.float32)
    check(tensors, kind=kind)


@on_trainable
@pytest.mark.parametrize("kind", ["rms", "none"])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_a_branch_of_another_dtype_as_under_autocast(target, kind, dtypes):
    tensors = _inputs(target, kind, ("BH",) * 3, dtype=dtypes[0])
    tensors[5] = tensors[5].to(dtypes[1])
    check(tensors, kind=kind, wanted=[name != "gate" for name in NAMES])


@on_trainable
@pytest.mark.parametrize("kind", ["layer", "none"])
@pytest.mark.parametrize("name", ["x", "branch", "gate"])
@pytest.mark.parametrize("layout", ["BH", "BSH"])
def test_each_gradient_alone(target, kind, name, layout):
    tensors = _inputs(target, kind, ("BH", "BH", layout), (2, 2, 40))
    assert name in check(tensors, wanted=[n == name for n in NAMES], kind=kind)


@on_trainable
@pytest.mark.parametrize("shape", [(3, 1, 8), (2, 37, 8), (0, 3, 8), (2, 0, 8), (2, 3, 0)])
@pytest.mark.parametrize("kind", ["rms", "none"])
def test_sums_over_blocks_and_empty_input(target, shape, kind):
    check(_inputs(target, kind, ("BH",) * 3, shape), eps=0.1, kind=kind)


@on_trainable
def test_a_residual_with_a_large_mean(target):
    tensors = _inputs(target, "layer", ("BH",) * 3, (1, 3, 100))
    tensors[0] += 1e6
    check(tensors)


@on_trainable
def test_rms_norm_with_a_bias_at_tensor_level(target):
    def function(x, weight, bias, scale, shift, branch, gate, eps):
        return residual_norm(x, branch, gate, weight, bias, scale, shift, eps, "rms")

    check(_inputs(target, "layer", ("BH", "BSH", "BH")), function=function, kind="rms")


@on_trainable
@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 2, 24), (0, 24)])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_plain_norm_takes_any_number_of_axes(target, shape, kind):
    x, weight = torch.randn(shape, device=target.device), torch.randn(24, device=target.device)
    expected = adaln(x.double(), weight.double(), None, None, None, 1e-5, kind)
    assert_rounded(scale_shift_norm(x, weight, kind=kind), expected, terms=4)


@on_targets("numba")
@pytest.mark.parametrize(
    ("kind", "layout", "dtype"),
    [
        ("layer", "BH", torch.bfloat16),
        ("rms", "BSH", torch.float32),
        ("none", "BSH", torch.float16),
    ],
)
def test_results_that_are_written_past_the_caches(target, kind, layout, dtype, monkeypatch):
    monkeypatch.setattr("mindspeed_rope.backends.numba.norm._STREAMED_BYTES", 0)
    tensors = _inputs(target, kind, (layout,) * 3, (2, 7, 96), dtype, other=torch.float32)
    tensors[0][0] += 100
    check(tensors, kind=kind)


@on_targets("numba", "triton")
@settings(max_examples=15)
@given(data=st.data())
def test_any_mix_of_operands_shapes_dtypes_and_strides(target, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    kind, shape = pick(*AFFINE), (pick(1, 2, 3), pick(1, 2, 5), data.draw(st.integers(4, 700)))
    layouts = [pick("BSH", "BH", "B1H", "11H", "1SH", "H", None) for _ in range(3)]
    tensors = _inputs(target, kind, layouts, shape)
    tensors = [t if t is None else inside_nan(t.to(pick(*DTYPES)), pick(*VIEWS)) for t in tensors]
    if tensors[6] is None:  # The branch then gets x's gradient, which has x's precision.
        tensors[5] = tensors[5].to(tensors[0].dtype)
    check(tensors, eps=0.01, wanted=[pick(True, False) for _ in NAMES], kind=kind)
