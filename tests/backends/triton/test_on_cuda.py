"""Behaviour that only a real GPU shows."""

import pytest
import torch
from mindspeed_rope.backends.call import Rotation
from mindspeed_rope.ops.packing import packed_rows
from mindspeed_rope.ops.rotation import rotate

import mindspeed_rope
from mindspeed_rope.ops import regions
from tests import reference
from tests.reference import assert_rounded
from tests.targets import counting

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")


def randn(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.randn(shape, dtype=dtype, device=device)


def angles_for(*shape, device="cuda"):
    return randn(*shape, dtype=torch.float32, device=device) * 100


def fused(x, angles, rows=None):
    with counting() as calls:
        y = rotate(x, (angles,), Rotation(), rows)
    assert calls == {"triton": 1}
    return y


def test_a_view_of_more_than_two_billion_elements():
    x = torch.empty(524290, 1, 1, 4096, dtype=torch.bfloat16, device="cuda")[..., :128].normal_()
    angles, rows = angles_for(524290, 1, 1, 128), [0, 524287, 524288, 524289]
    assert_rounded(fused(x, angles)[rows], reference.rotate_by(x[rows], angles[rows]))


@pytest.mark.parametrize("shape", [(1, 600000, 1, 16), (70000, 1, 1, 16)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_axes_longer_than_a_grids_second(shape, shared):
    x, angles = randn(*shape), angles_for(*((1, 1) if shared else shape[:2]), 1, 16)
    assert_rounded(fused(x, angles), reference.rotate_by(x, angles))


@pytest.mark.parametrize("order", ["half", "interleaved", "mla", "mla-restored"])
@pytest.mark.parametrize(("heads", "size", "width"), [(32, 128, 128), (12, 96, 96), (20, 192, 64)])
def test_model_sized_tiles(order, heads, size, width):
    x, angles = randn(515, 2, heads, size).requires_grad_(), angles_for(515, 1, 1, width)
    exact, grad = x.detach().cpu().double().requires_grad_(), torch.randn_like(x)
    y = rotate(x, (angles,), Rotation(*reference.ORDERS[order]))
    expected = reference.rotate_by(exact, angles, order)
    assert_rounded(y, expected)
    (want,) = torch.autograd.grad(expected, exact, grad.cpu().double())
    assert_rounded(torch.autograd.grad(y, x, grad)[0], want)


def test_packed_input_in_a_graph_follows_new_offsets():
    x, angles = randn(16, 2, 64), angles_for(16, 1, 64)
    offsets = torch.tensor([0, 8, 16, 16], dtype=torch.int32, device="cuda")

    def run():
        return fused(x, angles, packed_rows(offsets, x, 16, per_token=False))

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails on a sync.
        y = run()
    offsets.copy_(torch.tensor([0, 4, 10, 14]))
    graph.replay()
    assert torch.equal(y, run())
    # Tokens after the last sequence continue it.
    rows = reference.packed_rows([0, 4, 10, 16], per_token=False)
    assert_rounded(y, reference.rotate_by(x, angles[rows]))


def test_the_kernel_waits_for_its_own_stream():
    values, angles = randn(64, 2, 64), angles_for(64, 1, 64)
    x, expected = torch.zeros_like(values), fused(values, angles)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = fused(x.copy_(values), angles)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one():
    for device in ("cuda:0", "cuda:1"):
        x, angles = randn(8, 1, 2, 64, device=device), angles_for(8, 1, 1, 64, device=device)
        with torch.cuda.device(0):
            assert_rounded(fused(x, angles), reference.rotate_by(x, angles))
            assert torch.cuda.current_device() == 0
    with pytest.raises(mindspeed_rope.ParametersInvalid, match="cos is on device cuda:0"):
        mindspeed_rope.rotary_mul(x, angles.to("cuda:0"), angles)


def test_reordering_does_not_race():
    q = randn(1024, 1, 128, 192).requires_grad_()
    angles = torch.zeros(1024, 1, 1, 64, device="cuda")
    query = regions.mla_query(q, (angles,), Rotation(mla_order=True))
    assert torch.equal(query, torch.cat((q[..., :128], q[..., 128::2], q[..., 129::2]), -1))
    for _ in range(100):
        assert torch.equal(torch.autograd.grad(query, q, query, retain_graph=True)[0], q)
