"""What only the Triton back end can get wrong, under the interpreter and on a GPU if present."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mindspeed_rope.backends.call import Assembly, Piece, Rotation
from mindspeed_rope.ops.rotation import rotate

import mindspeed_rope
from mindspeed_rope.backends import triton as backend
from mindspeed_rope.backends.triton import rotation, tiles
from tests import reference
from tests.reference import assert_rounded
from tests.targets import TARGETS, counting, running_on


@pytest.fixture(params=[t for t in TARGETS if t.backend == "triton"], ids=lambda t: t.device)
def device(request):
    with running_on(request.param):
        yield request.param.device


@pytest.mark.parametrize("heads", [1, 2, 3, 5, 8, 12])
def test_every_tile_of_heads_stays_inside_its_tensors(device, heads, monkeypatch):
    deal = tiles.deal

    def forced(*args):
        """Without the usual evening out, so that the last tile is partly empty."""
        _, ((count, inner, total, _), *steps), tile = deal(*args)
        groups = -(-total // heads)
        tile = tiles.Tile(**{**vars(tile), "heads": heads})
        return -(-count // tile.tokens) * groups, ((count, inner, total, groups), *steps), tile

    monkeypatch.setattr(tiles, "deal", forced)
    monkeypatch.setattr(rotation, "_plan", rotation._plan.__wrapped__)
    q = torch.randn(4, 1, 12, 192, device=device).bfloat16()
    angles = torch.randn(4, 1, 1, 64, device=device)
    whole = q.new_full((6, 1, 28, 208), 7.0)
    out = whole[1:-1, :, 8:-8, 8:-8]
    backend.assemble(Assembly((Piece(q, out, 128),), (angles,), None, Rotation(mla_order=True)))
    assert_rounded(out, reference.rotate_by(q, angles, "mla", start=128))
    out.fill_(7.0)
    assert whole.eq(7.0).all()


def test_pieces_of_unequal_size_take_turns_and_all_finish(device, monkeypatch):
    monkeypatch.setattr(rotation, "_LEAST_SHARE", 2)
    sources = [torch.randn(23, 1, count, 128, device=device) for count in (9, 1, 1)]
    angles = torch.randn(23, 1, 1, 128, device=device)
    outs = [torch.full_like(x, torch.nan) for x in sources]
    backend.assemble(
        Assembly(tuple(map(Piece, sources, outs, (0, 0, None))), (angles,), None, Rotation())
    )
    for x, out in zip(sources[:2], outs, strict=False):
        assert_rounded(out, reference.rotate_by(x, angles))
    assert torch.equal(outs[2], sources[2])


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
    x = torch.randn(2, rotation.MAX_HEAD_SIZE + 2, device=device)
    angles = torch.randn(2, 64, device=device)
    with counting() as calls:
        y = rotate(x[:, 2:], (angles,), Rotation())
    assert calls == {"triton": 1}
    assert_rounded(y, reference.rotate_by(x[:, 2:], angles))
    for refused, reason in ((x, "limits"), (x[:, :64].double(), "float64")):
        with pytest.raises(mindspeed_rope.ParametersInvalid, match=reason):
            rotate(refused, (angles,), Rotation())


def test_cpu_tensors_need_the_interpreter():
    with (
        mindspeed_rope.configure(backend="triton"),
        pytest.raises(mindspeed_rope.ParametersInvalid, match="TRITON_INTERPRET=1"),
    ):
        rotate(torch.ones(2, 4), (torch.ones(4),), Rotation())


def python(*arguments, **environment):
    paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_interpreter_as_a_user_switches_it_on():
    script = """
import torch, mindspeed_rope, reference
x, cos, sin = torch.randn(3, 5, 2, 24).bfloat16()
mindspeed_rope.configure(backend="triton")
reference.assert_rounded(mindspeed_rope.rotary_mul(x, cos, sin), reference.rotate(x, cos, sin))
print(mindspeed_rope.call_counts())
"""
    assert python("-c", script, TRITON_INTERPRET="1").strip() == "{'triton': 1}"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as Triton's driver does")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead")
def test_the_driver_gets_the_planned_arguments_on_the_tensors_device_and_stream(tmp_path):
    python("-m", "tests.backends.triton.fake_driver", tmp_path, TRITON_CACHE_DIR=str(tmp_path))
