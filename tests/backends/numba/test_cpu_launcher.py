"""The CPU kernels' disk cache, and the private names that they use."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys

import numba
import pytest

KERNEL = """
from mindspeed_rope.backends.numba.addresses import store_scalar
from mindspeed_rope.backends.numba.launcher import compile_kernel

def build(value):
    def write(address):
        store_scalar(address, value)
    return compile_kernel(write, value, "void(int64)")
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a kernel in a package of its own, checks it, and says whether it came from disk."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("kernel")

    def build(value):
        kernel, found = module.build(value), ctypes.c_int64()
        kernel.call(ctypes.addressof(found))
        assert found.value == value
        return "loaded" if kernel.compiled.cache_hits else "compiled"

    yield build
    del sys.modules["kernel"]


@pytest.mark.slow
def test_ranks_that_start_together_share_the_disk_cache(build):
    script = "import sys, kernel; [kernel.build(int(value)) for value in sys.argv[1:]]"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, *values], env=environment)
        for values in ("123", "321")
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert [build(value) for value in (1, 2, 3, 4)] == ["loaded"] * 3 + ["compiled"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:300] + bytes(64) + data[364:]],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_cache_file_is_rebuilt(build, tmp_path, suffix, damage):
    assert [build(7), build(7)] == ["compiled", "loaded"]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [build(7), build(7)] == ["compiled", "loaded"]


@pytest.mark.parametrize("user_cache", ["writable", "not writable"])
def test_a_read_only_install(build, tmp_path, monkeypatch, user_cache):
    # A file in the folder's place stops root too, which permissions would not.
    shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
    (tmp_path / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if user_cache == "not writable":
        (tmp_path / "cache").touch()
    assert [build(7), build(7)] == [
        "compiled",
        "loaded" if user_cache == "writable" else "compiled",
    ]


OLDER_MACHINE = """
import ctypes, numba.core.caching, torch, mindspeed_rope
from mindspeed_rope.ops.rope import HeadNorm, Norm, Rotation, split_qkv

del torch._C._dynamo.guards._empty_strided_cpu, numba.core.caching.Cache.cache_path
library = ctypes.CDLL
ctypes.CDLL = lambda name: object() if name == torch._C.__file__ else library(name)
torch.set_num_threads(2)
x, weight = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((200, 1, 2, 320), 64))
angles, norm, found = torch.randn(200, 1, 1, 32), HeadNorm(Norm("rms", 1e-6), weight), []
for backend in ("numba", "torch"):
    with mindspeed_rope.configure(backend=backend):
        outputs = split_qkv(x, 64, (angles,), Rotation(), None, norm)
        torch.manual_seed(0)
        grads = [torch.randn_like(y) for y in outputs]
        found.append((*outputs, *torch.autograd.grad(outputs, (x, weight), grads)))
assert mindspeed_rope.call_counts() == {"numba": 2, "torch": 2}
torch.testing.assert_close(*found)
from mindspeed_rope.backends.numba import private
assert private.run_team is None and private.cache_folder(split_qkv) is None
"""


@pytest.mark.slow
def test_avx2_code_without_the_private_names_of_torch_and_numba():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    environment = os.environ | (avx2 if platform.machine() == "x86_64" else {})
    subprocess.run([sys.executable, "-c", OLDER_MACHINE], env=environment, check=True)
