"""Behaviour that only a real GPU shows."""

import pytest
import torch

import mindspeed_rope
from mindspeed_rope.ops.rope import Packed, Rotation, mla_query, rotate
from tests import reference
from tests.reference import assert_rounded
from tests.targets import counting

from .model_calls import MODELS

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


@pytest.mark.parametrize("name", MODELS)
def test_the_regions_of_real_models(name):
    MODELS[name].check(259, "cuda")


@pytest.mark.parametrize("name", ["Qwen3, packed", "Qwen3-Next", "LayerNorm", "Wan", "DeepSeek-V3"])
def test_summed_gradients_have_the_same_bits_every_time(name):
    inputs = MODELS[name].inputs(4099, "cuda")
    first = MODELS[name].passes(*inputs)[1]
    for _ in range(10):
        assert all(map(torch.equal, MODELS[name].passes(*inputs)[1], first))


@pytest.mark.parametrize("name", ["Qwen3", "Wan", "DeepSeek-V3"])
def test_both_passes_in_a_graph_follow_new_inputs(name):
    call, graph, stream = MODELS[name], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs = call.inputs(64, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call.passes(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs, grads = call.passes(*inputs)
    inputs[1].detach().normal_()
    graph.replay()
    expected = call.passes(*inputs)
    assert all(map(torch.equal, (*outputs, *grads), (*expected[0], *expected[1])))


def test_context_parallel_ranks_among_thousands_of_sequences():
    offsets = [0, *(torch.randint(4, (2400,)) * 8).cumsum(0).tolist()]
    x, angles = randn(offsets[-1] // 4, 4, 128), angles_for(24, 1, 128)
    for rank in range(4):
        y = fused(x, angles, Packed(torch.tensor(offsets, device="cuda"), 4, rank))
        rows = reference.packed_rows(offsets, False, 4, rank)
        assert_rounded(y, reference.rotate_by(x, angles[rows]))


def test_packed_input_in_a_graph_follows_new_offsets():
    x, angles = randn(16, 2, 64), angles_for(16, 1, 64)
    offsets = torch.tensor([0, 8, 16, 16], dtype=torch.int32, device="cuda")

    def run():
        return fused(x, angles, Packed(offsets))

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
    query = mla_query(q, (angles,), Rotation(mla_order=True))
    assert torch.equal(query, torch.cat((q[..., :128], q[..., 128::2], q[..., 129::2]), -1))
    for _ in range(100):
        assert torch.equal(torch.autograd.grad(query, q, query, retain_graph=True)[0], q)
