"""The CPU kernels' disk cache, threads and memory."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from mindspeed_rope.backends.call import Assembly, Piece, Rotation
from mindspeed_rope.ops.rotation import rotate

import mindspeed_rope
from mindspeed_rope.backends.numba import assemble
from tests import reference

# Rotates by one of two kernels, and prints how many kernels it had to compile.
RANK = """
import sys, torch, mindspeed_rope
from numba.core import event
mode = sys.argv[1]
x, cos, sin = torch.randn(3, 4, 4).unbind()
with event.install_recorder("numba:run_pass") as passes:
    y = mindspeed_rope.rotary_mul(x, cos, sin, mode)
assert mindspeed_rope.call_counts() == {"numba": 1}
with mindspeed_rope.configure(backend="torch"):
    torch.testing.assert_close(y, mindspeed_rope.rotary_mul(x, cos, sin, mode))
print("compiled" if passes.buffer else "loaded")
"""


def ranks(modes, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    started = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, mode],
            stdout=subprocess.PIPE,
            text=True,
            cwd=cwd,
            env=environment,
        )
        for mode in modes
    ]
    outputs = [process.communicate()[0].strip() for process in started]
    assert [process.returncode for process in started] == [0] * len(modes)
    return outputs


def test_ranks_that_start_together_share_the_disk_cache(tmp_path):
    assert "compiled" in ranks(["half", "interleave", "half"], NUMBA_CACHE_DIR=str(tmp_path))
    assert ranks(["half", "interleave"], NUMBA_CACHE_DIR=str(tmp_path)) == ["loaded"] * 2


@pytest.mark.parametrize("user_cache", ["writable", "not writable"])
def test_a_read_only_install(tmp_path, user_cache):
    source, copy = Path(mindspeed_rope.__file__).parent, tmp_path / "mindspeed_rope"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in the folder's place stops root too, which permissions would not.
    (copy / "backends/numba/__pycache__").touch()
    cache = tmp_path / "cache"
    if user_cache == "not writable":
        cache.touch()
    assert ranks(["half"], cwd=tmp_path, XDG_CACHE_HOME=str(cache)) == ["compiled"]
    assert any(tmp_path.rglob("*.nbc")) == (user_cache == "writable")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large(tokens=509):
    return torch.randn(tokens, 2, 8, 24), torch.randn(tokens, 1, 1, 24)


def turn(x, angles):
    return rotate(x, (angles,), Rotation())


@pytest.mark.parametrize("shape", [(509, 2, 8), (1, 700, 8), (2, 1, 5000)], ids=str)
def test_any_thread_count_gives_the_same_bits_and_stays_as_it_was(threads, shape):
    x, angles = torch.randn(*shape, 24), torch.randn(shape[0], 1, 1, 24, requires_grad=True)
    found = []
    for count in (1, 2, 5):
        threads(count)
        y = turn(x, angles)
        found.append((y, *torch.autograd.grad(y, angles, x.flip(0))))
        assert torch.get_num_threads() == count
    reference.assert_rounded(found[0][0], reference.rotate_by(x, angles))
    for y, grad in found[1:]:
        assert torch.equal(y, found[0][0])
        torch.testing.assert_close(grad, found[0][1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("head", "width", "skipped"), [(64, 64, 0), (192, 64, 0), (66, 64, 0), (64, 24, 0), (64, 64, 1)]
)
def test_large_outputs_which_stream_where_they_are_aligned(threads, head, width, skipped):
    threads(2)
    x, angles = torch.randn(2600, 1, 33, head).bfloat16(), torch.randn(2600, 1, 1, width)
    y = torch.empty(x.numel() + skipped, dtype=x.dtype)[skipped:].view(x.shape)
    start = (head - width) // 32 * 16
    assemble(Assembly((Piece(x, y, start),), (angles,), None, Rotation()))
    reference.assert_rounded(y, reference.rotate_by(x, angles, start=start))


def test_bfloat16_rounds_to_nearest_even_at_every_exponent():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32).repeat(3)[:, None] << 16
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    cos = (high | low).view(torch.float32).view(-1, 24)
    y = rotate(torch.ones(cos.shape).bfloat16(), (cos, torch.zeros_like(cos)), Rotation())
    torch.testing.assert_close(y, cos.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_cos_and_sin_keep_their_stated_accuracy():
    angles = (torch.rand(20_000, 24) * 2 - 1) * torch.logspace(-3, 8, 24)
    x = torch.tensor([1.0, 0]).repeat_interleave(12).expand_as(angles)
    assert (turn(x, angles) - reference.rotate_by(x, angles)).abs().max() < 1.5e-7


def test_python_threads_at_once(threads):
    threads(2)
    inputs = [large(300 + i) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda pair: turn(*pair), inputs))
    for y, pair in zip(outputs, inputs, strict=True):
        reference.assert_rounded(y, reference.rotate_by(*pair))


@pytest.mark.filterwarnings("ignore")
def test_forked_data_loader_workers(threads):
    threads(2)
    x, angles = large()
    expected = turn(x, angles)
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        collate_fn=lambda _: turn(x, angles),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert [torch.equal(y, expected) for y in loader] == [True, True]


@pytest.mark.parametrize("tokens", [512, 5120])
def test_each_pass_allocates_only_its_output(tokens):
    x = torch.randn(tokens, 1, 8, 96)[..., 64:].requires_grad_()
    angles, grad = torch.randn(tokens, 1, 1, 24), torch.randn(tokens, 1, 32, 8).mT
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(turn(x, angles), x, grad)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert sum(size for size in sizes if size > 0) == 2 * x.numel() * x.itemsize


def test_memory_stays_flat_over_changing_lengths():
    x, angles = torch.randn(10_300, 1, 1, 24), torch.randn(10_300, 1, 1, 24)

    def run(lengths):
        for length in lengths:
            turn(x[:length], angles[:length])
        return tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss

    tracemalloc.start()
    try:
        before, after = run(range(10_300, 10_000, -1)), run(range(10_000, 0, -1))
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 200_000 and after[1] - before[1] < 20_000_000
