"""The CPU RoPE kernels' threads, memory, rounding and host path."""

import ctypes
import gc
import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_rope import configure
from mindspeed_rope.backends.numba import rope_kernels, rope_norm, rope_tables
from mindspeed_rope.ops.rope import (
    HeadNorm,
    Norm,
    Rotation,
    mla_query,
    rotate,
    rotate_qk,
    split_qkv,
)
from mindspeed_rope.ops.rope.operations import ROPE
from mindspeed_rope.ops.rope.positions import packed_rows
from mindspeed_rope.ops.rope.spec import Options, Positions, Region
from mindspeed_rope.runtime import plans
from tests import reference

RMS = Norm("rms", 1e-6)


@pytest.fixture(autouse=True)
def numba_only():
    with configure(backend="numba"):
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large(tokens=509):
    return torch.randn(tokens, 2, 8, 24), torch.randn(tokens, 1, 1, 24)


def rotated(x, angles):
    return rotate(x, (angles,), Rotation())


@pytest.mark.parametrize("shape", [(509, 2, 8), (1, 700, 8), (2, 1, 5000)], ids=str)
def test_any_thread_count_gives_the_same_bits_and_stays_as_it_was(threads, shape):
    x, angles = torch.randn(*shape, 24), torch.randn(shape[0], 1, 1, 24, requires_grad=True)
    found = []
    for count in (1, 2, 5):
        threads(count)
        y = rotated(x, angles)
        found.append((y, *torch.autograd.grad(y, angles, x.flip(0))))
        assert torch.get_num_threads() == count
    reference.assert_rounded(found[0][0], reference.rotate_by(x, angles))
    for y, grad in found[1:]:
        assert torch.equal(y, found[0][0])
        torch.testing.assert_close(grad, found[0][1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("across", [False, True], ids=["each head", "across heads"])
@pytest.mark.parametrize(("tokens", "heads"), [(1501, 19), (3, 40)])
def test_norm_gradients_have_the_same_bits_on_any_threads(threads, across, tokens, heads):
    norm, angles = RMS._replace(across_heads=across), torch.randn(tokens, 24)
    q = torch.randn(1, heads, tokens, 32).bfloat16().requires_grad_()
    weight = (1 + torch.randn(32 * (heads if across else 1)) / 4).requires_grad_()
    grad, found = torch.randn_like(q), []
    for count in (1, 2, 5):
        threads(count)
        (y,) = rotate_qk(q, None, (angles,), Rotation(), None, HeadNorm(norm, weight), head_axis=-3)
        found.append((y, *torch.autograd.grad(y, (q, weight), grad)))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
    doubles = [tensor.detach().double().requires_grad_() for tensor in (q, weight)]
    normalized = reference.normalize(doubles[0].transpose(1, 2), norm, doubles[1]).transpose(1, 2)
    exact = reference.rotate_by(normalized, angles)
    wanted = exact, *torch.autograd.grad(exact, doubles, grad.double())
    for actual, expected, terms in zip(found[0], wanted, (4, 4, tokens * heads), strict=True):
        reference.assert_rounded(actual, expected, terms=terms)


def test_a_norm_of_heads_whose_tables_all_differ():
    q, angles, weight = (
        torch.randn(2, 3, 5, 32).bfloat16(),
        torch.randn(2, 3, 5, 24),
        torch.rand(32),
    )
    (y,) = rotate_qk(q, None, (angles,), Rotation(), None, HeadNorm(RMS, weight))
    expected = reference.rotate_by(reference.normalize(q.double(), RMS, weight), angles)
    reference.assert_rounded(y, expected, terms=4)


@pytest.mark.parametrize(("head", "width"), [(32, 32), (80, 32), (34, 32), (32, 24)])
def test_large_outputs_which_stream_where_they_are_aligned(threads, head, width):
    threads(2)
    tokens = (11 << 20) // (33 * head * 2)
    x, angles = torch.randn(tokens, 33, head).bfloat16(), torch.randn(tokens, 1, width)
    y = mla_query(x, (angles,), Rotation())
    expected = reference.rotate_by(x[::37], angles[::37], start=head - width)
    reference.assert_rounded(y[::37], expected)
    # Smaller outputs do not stream.
    halves = zip(x.chunk(2), angles.chunk(2), strict=True)
    assert torch.equal(y, torch.cat([mla_query(part, (at,), Rotation()) for part, at in halves]))


def guarded(tensor):
    """A copy that fills its pages, with inaccessible ones on both sides."""
    assert tensor.nbytes % mmap.PAGESIZE == 0
    memory = mmap.mmap(-1, tensor.nbytes + 2 * mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=mmap.PAGESIZE)
    for address in (copy.data_ptr() - mmap.PAGESIZE, copy.data_ptr() + tensor.nbytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


def launch_for(options, tensors):
    """The kernel alone, without the check of values that precedes it."""
    return plans.attempt(ROPE, "numba", plans.describe(ROPE, options, tensors))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "positions",
    [Positions("ids")]
    + [
        Positions("packed", order, *ranks)
        for order in ("sequence", "batch", "by_length")
        for ranks in ((1, 0), (4, 3))
    ],
    ids=lambda positions: "-".join(map(str, positions[:4])),
)
def test_malformed_positions_stay_inside_the_table(dtype, positions):
    rows, count, limits = mmap.PAGESIZE // 32, mmap.PAGESIZE // dtype.itemsize, torch.iinfo(dtype)
    angles, x = guarded(torch.rand(rows, 24)), torch.zeros(count, 24)
    x[:, :12] = 1
    each_row = rotated(x[:1].expand(rows, -1), angles)
    disordered = [
        torch.randint(-3 * rows, 3 * rows, (count,), dtype=dtype),
        torch.randint(limits.min, limits.max, (count,), dtype=dtype),
        torch.tensor([limits.min, limits.max], dtype=dtype).repeat(count // 2),
    ]
    for index in (*disordered, disordered[0].sort().values):
        tensors = (x, None, None, angles, None, guarded(index), None, None, None, None)
        (y,) = launch_for(Options(positions=positions), tensors)(*tensors)
        assert (y[:, None] == each_row).all(-1).any(-1).all()
        if positions.kind == "ids":
            assert torch.equal(y, each_row[index.clamp(0, rows - 1)])
    if positions.kind == "packed":  # The last offsets ascend, so their rows are defined.
        assert torch.equal(y, each_row[packed_rows(index, count, rows, positions)])


def test_a_launch_makes_three_python_calls_and_no_torch_operation():
    x, angles, weight = (
        torch.randn(4, 1, 2, 96).bfloat16(),
        torch.randn(4, 1, 1, 24),
        torch.rand(32),
    )
    tensors = (x, None, None, angles, None, None, weight, None, weight, None)
    launch = launch_for(Options(region=Region("qkv", -2, 32), q_norm=RMS, k_norm=RMS), tensors)
    events, operations = [], []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **(kwargs or {}))

    with Recorder():
        launch(*tensors)
    sys.setprofile(lambda frame, kind, _: events.append(kind))
    outputs = launch(*tensors)
    sys.setprofile(None)
    assert len(outputs) == 3 and events.count("call") <= 3
    assert set(operations) <= {torch.ops.aten.empty_strided.default}


def test_new_sizes_strides_and_options_compile_nothing():
    def step(tokens, groups, eps, positions, scale):
        x = torch.randn(tokens, 1, groups, 128).bfloat16().requires_grad_()
        norm, rotation = HeadNorm(Norm("rms", eps), torch.rand(32)), Rotation(cos_scale=scale)
        y = split_qkv(x, 32, (torch.randn(tokens, 1, 1, 24),), rotation, positions, norm, norm)
        sum(output.sum() for output in y).backward()

    step(5, 2, 1e-6, None, 1.0)
    kernels = compiled_kernels()
    step(11_000, 4, 1e-5, None, 1.0)
    step(7, 3, 0.0, torch.arange(7), 1.5)
    step(8, 1, 1e-3, (torch.tensor([0, 8, 16], dtype=torch.int32), 2, 1, False, None), 1.0)
    assert compiled_kernels() == kernels


def compiled_kernels():
    functions = rope_tables.table_kernel, rope_kernels.rotation_kernel, rope_norm.norm_kernel
    return [function.cache_info().currsize for function in functions]


def test_bfloat16_rounds_to_nearest_even_at_every_exponent():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32).repeat(3)[:, None] << 16
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    cos = (high | low).view(torch.float32).view(-1, 24)
    y = rotate(torch.ones(cos.shape).bfloat16(), (cos, torch.zeros_like(cos)), Rotation())
    torch.testing.assert_close(y, cos.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_cos_and_sin_keep_their_stated_accuracy():
    angles = (torch.rand(20_000, 24) * 2 - 1) * torch.logspace(-3, 8, 24)
    x = torch.tensor([1.0, 0]).repeat_interleave(12).expand_as(angles)
    assert (rotated(x, angles) - reference.rotate_by(x, angles)).abs().max() < 1.5e-7


def test_python_threads_at_once(threads):
    threads(2)
    inputs = [large(300 + i) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda pair: rotated(*pair), inputs))
    for y, pair in zip(outputs, inputs, strict=True):
        reference.assert_rounded(y, reference.rotate_by(*pair))


@pytest.mark.filterwarnings("ignore")
def test_forked_data_loader_workers(threads):
    threads(2)
    x, angles = large()
    expected = rotated(x, angles)
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        collate_fn=lambda _: rotated(x, angles),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert [torch.equal(y, expected) for y in loader] == [True, True]


@pytest.mark.parametrize("tokens", [512, 5120])
def test_each_pass_allocates_only_its_output(tokens):
    x = torch.randn(tokens, 1, 8, 96)[..., 64:].requires_grad_()
    angles, grad = torch.randn(tokens, 1, 1, 24), torch.randn(tokens, 1, 32, 8).mT
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(rotated(x, angles), x, grad)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert sum(size for size in sizes if size > 0) == 2 * x.numel() * x.itemsize


def test_memory_stays_flat_over_changing_lengths():
    period = plans.MAX_BOUND_CALLS
    x, angles = torch.randn(2, 1000 + 3 * period, 1, 1, 24)

    def run(first, periods):
        for length in range(first, first + periods * period):
            rotated(x[:length], angles[:length])
            assert len(plans.bound_calls) <= period
        # What remains without that cache, and without CPython's free lists, would be a leak.
        plans.bound_calls.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss

    rotated(x, angles)
    tracemalloc.start()
    try:
        before, after = run(1000, 1), run(1000 + period, 2)
    finally:
        tracemalloc.stop()
    # The smallest object, kept once for each length, would exceed this.
    assert after[0] - before[0] < 2 * period * 16 and after[1] - before[1] < 20_000_000
