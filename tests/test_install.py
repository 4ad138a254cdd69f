"""The package as users install it. Its dependencies are borrowed from this environment."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_package_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    code = {name for name in names if ".dist-info/" not in name}
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("mindspeed_rope/**/*.py")}
    assert code == sources | {"mindspeed_rope/py.typed"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_trains_outside_the_checkout(wheel, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    venv.create(tmp_path)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    python = tmp_path / "bin/python"
    subprocess.run([python, *PIP[1:], "install", *OFFLINE, "-I", requirement], check=True)

    command = [tmp_path / "bin/mindspeed-rope", "pretrain", "--train-iters", "2"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "RoPE calls by back end: " in output and output.split()[-1] == "8"
    where = [
        python,
        "-c",
        "import importlib.util as u; print(u.find_spec('mindspeed_rope').origin)",
    ]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(packages))


_WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys("megatron numba matplotlib yaml tabulate psutil".split()))
import torch, mindspeed_rope

x, cos, sin = torch.randn(3, 2, 4, 8)
mindspeed_rope.qk_norm_rope(x, x, cos, sin, torch.ones(8))
mindspeed_rope.layernorm_scale_shift(torch.nn.LayerNorm(8), x, cos, sin)
print(mindspeed_rope.call_counts())
"""


def test_the_operators_need_neither_megatron_nor_numba():
    output = subprocess.check_output([sys.executable, "-c", _WITH_TORCH_ALONE], text=True)
    assert output == "{'torch': 2}\n"
