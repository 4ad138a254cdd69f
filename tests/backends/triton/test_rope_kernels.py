"""What only the Triton back end can get wrong, under the interpreter and on a GPU if present."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import mindspeed_rope
from mindspeed_rope.backends.triton import launcher
from mindspeed_rope.backends.triton.rope import MAX_HEAD_SIZE
from mindspeed_rope.backends.triton.rope_norm import sum_rows
from mindspeed_rope.ops.rope import HeadNorm, Norm, Packed, Rotation, positions, rotate, rotate_qk
from mindspeed_rope.runtime import plans
from mindspeed_rope.runtime.operation import Layout, Output
from tests import reference
from tests.reference import assert_rounded
from tests.targets import TARGETS, counting, running_on

from .model_calls import MODELS


@contextmanager
def checked_addresses():
    """Fail any interpreted load outside the launch's inputs, or store outside its outputs."""
    allowed, run = {}, launcher.Launch.run_public

    def launch(self, inputs, outputs):
        for name, tensors in (("create_masked_load", inputs), ("create_masked_store", outputs)):
            present = [t for t in tensors if t is not None]
            allowed[name] = [(t.data_ptr(), Layout.of(t).span * t.itemsize) for t in present]
        run(self, inputs, outputs)

    def checked(name, mask_index):
        access = getattr(InterpreterBuilder, name)

        def wrapper(self, *args):
            used = args[0].data[np.broadcast_to(args[mask_index].data, args[0].data.shape)]
            inside = [(at <= used) & (used < at + size) for at, size in allowed[name]]
            assert np.any(inside, 0).all(), f"{name} leaves its tensors"
            return access(self, *args)

        return mock.patch.object(InterpreterBuilder, name, wrapper)

    loads, stores = checked("create_masked_load", 1), checked("create_masked_store", 2)
    with mock.patch.object(launcher.Launch, "run_public", launch), loads, stores:
        yield


@pytest.fixture(params=[t for t in TARGETS if t.backend == "triton"], ids=lambda t: t.device)
def device(request):
    with running_on(request.param), checked_addresses():
        yield request.param.device


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("Qwen3", "DeepSeek-V3")])
def test_the_heads_of_real_models(device, name):
    MODELS[name].check(3, device)


@pytest.mark.parametrize(
    ("name", "shapes", "tokens"),
    [
        ("Llama", [(5, 128)], 9),
        pytest.param("Qwen3", [(1, 19 * 128), (128,), (128,)], 9, marks=pytest.mark.slow),
        pytest.param("Wan", [(3, 128), (3, 128), (384,), (384,)], 35, marks=pytest.mark.slow),
        pytest.param("DeepSeek-V3", [(17, 256), (1, 64), (17, 192)], 2, marks=pytest.mark.slow),
    ],
)
def test_the_last_of_several_programs_is_partly_empty(device, name, shapes, tokens):
    MODELS[name]._replace(shapes=shapes).check(tokens, device)


def test_partial_sums_of_more_rows_than_one_block(device):
    parts = [torch.randn(shape, device=device) for shape in ((37, 20), (3, 5))]
    outputs = Output((20,), torch.float32), Output((5,), torch.bfloat16)
    constants = (20, 5), 16, 8
    launch = launcher.Launch(sum_rows, parts[0].device, 6, outputs, ((37, 3),), constants)
    for found, part in zip(launch(*parts), parts, strict=True):
        assert_rounded(found, part.double().sum(0), terms=37)


def test_rows_of_padding_stay_out_of_the_weights_gradient_when_eps_is_0(device):
    x, weight = torch.randn(3, 2, 24, device=device), torch.ones(24, device=device)
    norm = HeadNorm(Norm("rms", 0.0), weight.requires_grad_())
    (y,) = rotate_qk(x, None, (), Rotation(), None, norm, head_axis=-2)
    assert_rounded(torch.autograd.grad(y.sum(), weight)[0], y.double().sum((0, 1)), terms=6)


@pytest.fixture
def unchecked_offsets():
    """As on a GPU, where `cu_seqlens` is never read back."""
    plans.bound_calls.clear()
    with mock.patch.object(positions, "value_check", lambda *args: None):
        yield
    plans.bound_calls.clear()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_malformed_offsets_and_ids_read_only_the_table(device, dtype, unchecked_offsets):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    guarded = torch.full((3, 4, 1, 8), torch.nan, device=device)
    x, angles = torch.randn(6, 1, 8, device=device), guarded[1].normal_()
    ids = torch.tensor([least, -1, 0, 3, 4, most], dtype=dtype, device=device)
    expected = reference.rotate_by(x, angles[ids.clamp(0, 3)])
    assert_rounded(rotate(x, (angles,), Rotation(), ids), expected)
    for offsets in ([5, 9], [0, 600], [6, 3, 0, 1], [least, most, least], [most, -7, least, 2, 2]):
        cu_seqlens = torch.tensor(offsets, dtype=dtype, device=device)
        for options in ((1, 0, False), (4, 3, True), (2, 0, None)):
            assert rotate(x, (angles,), Rotation(), Packed(cu_seqlens, *options)).isfinite().all()


def test_a_tile_of_tokens_spans_many_sequences_and_the_padding_after_them(device):
    offsets = [0, *torch.randint(3, (100,)).cumsum(0).tolist()]
    x, angles = torch.randn(offsets[-1] + 3, 1, 8), torch.randn(8, 1, 8)
    packed = Packed(torch.tensor(offsets, device=device))
    rows = reference.packed_rows([*offsets[:-1], len(x)], per_token=False)
    y = rotate(x.to(device), (angles.to(device),), Rotation(), packed)
    assert_rounded(y, reference.rotate_by(x, angles[rows]))


@pytest.mark.parametrize("axis", range(4))
def test_offsets_beyond_32_bits(device, axis):
    """The storage is 4.3 GB, of which a CPU only touches a few pages."""
    shape, strides = [1, 1, 1, 4], [4, 4, 4, 1]
    shape[axis], strides[axis] = 4, 2**31 // 3 + 3
    x = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=device)
    x.copy_(torch.randn(shape))
    angles = torch.randn(shape[0], 1, 1, 4, device=device)
    assert_rounded(rotate(x, (angles,), Rotation()), reference.rotate_by(x, angles))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cos_and_sin_are_accurate_up_to_1e8_radians(device, dtype):
    angles = (torch.rand(16, 512, dtype=dtype) * 2 - 1) * torch.logspace(-3, 8, 512, dtype=dtype)
    x = torch.cat((torch.ones(16, 512), torch.zeros(16, 512)), 1).to(device)
    y = rotate(x, (angles.repeat(1, 2).to(device),), Rotation()).cpu()
    expected = torch.cat((angles.double().cos(), angles.double().sin()), 1)
    assert (y - expected).abs().max() < 1.5e-7


def test_the_fast_reduction_of_angles_is_accurate_up_to_1e8_radians(device):
    """x is so large, and the angles so near the zeros of sin, that fp16 shows the error."""
    angles = (torch.logspace(0, 7.5, 4096, dtype=torch.float64).round() * torch.pi).float()
    x = torch.tensor([2.0**15, 0.0], dtype=torch.half, device=device).expand(4096, 2)
    y = rotate(x, (angles[:, None].to(device),), Rotation(per_pair=True)).cpu().double()
    torch.testing.assert_close(y[:, 1] / 2**15, angles.double().sin(), atol=1.4e-6, rtol=2**-11)


def test_table_gradients_over_more_heads_than_one_program_sums(device):
    x, grad = torch.randn(2, 3, 2, 67, 16, device=device)
    cos, sin = torch.rand(2, 3, 1, 1, 16, device=device)
    found = [mindspeed_rope.rotary_mul_backward(grad, x, cos, sin)[1:] for _ in range(2)]
    exact = [table.cpu().double().requires_grad_() for table in (cos, sin)]
    expected = torch.autograd.grad(reference.rotate(x, *exact), exact, grad.cpu().double())
    for first, second, want in zip(*found, expected, strict=True):
        assert torch.equal(first, second)
        assert_rounded(first, want, terms=4 * 134)


def test_the_largest_head_is_served_and_larger_ones_are_refused(device):
    x = torch.randn(2, MAX_HEAD_SIZE + 2, device=device)
    angles = torch.randn(2, 64, device=device)
    with counting() as calls:
        y = rotate(x[:, 2:], (angles,), Rotation())
    assert calls == {"triton": 1}
    assert_rounded(y, reference.rotate_by(x[:, 2:], angles))
    for refused, reason in ((x, "limits"), (x[:, :64].double(), "float64")):
        with pytest.raises(mindspeed_rope.ParametersInvalid, match=reason):
            rotate(refused, (angles,), Rotation())


def test_a_norm_across_too_many_channels_is_refused(device):
    norm = HeadNorm(Norm("rms", across_heads=True))
    with pytest.raises(mindspeed_rope.ParametersInvalid, match="16384 under a norm"):
        rotate_qk(
            torch.ones(1, 129, 128, device=device), None, (), Rotation(), None, norm, head_axis=-2
        )
