"""The host side of a Triton launch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mindspeed_rope
from mindspeed_rope.ops.rope import Rotation, rotate
from mindspeed_rope.runtime import plans

from .fake_driver import PRIVATE_NAMES


def test_cpu_tensors_need_the_interpreter():
    plans.forget()
    with (
        mindspeed_rope.configure(backend="triton"),
        pytest.raises(mindspeed_rope.ParametersInvalid, match="TRITON_INTERPRET=1"),
    ):
        rotate(torch.ones(2, 4), (torch.ones(4),), Rotation())
    plans.forget()


def python(*arguments, **environment):
    paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_interpreter_as_a_user_switches_it_on():
    script = """
import torch, mindspeed_rope
from tests import reference
x, cos, sin = torch.randn(3, 5, 2, 24).bfloat16()
mindspeed_rope.configure(backend="triton")
reference.assert_rounded(mindspeed_rope.rotary_mul(x, cos, sin), reference.rotate(x, cos, sin))
print(mindspeed_rope.call_counts())
"""
    assert python("-c", script, TRITON_INTERPRET="1").strip() == "{'triton': 1}"


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    """What `fake_driver.report` saw."""
    if not shutil.which("cc") or torch.cuda.is_available():
        pytest.skip("needs a C compiler, as Triton's driver does, and no real driver")
    folder = tmp_path_factory.mktemp("driver")
    printed = python(
        "-m", "tests.backends.triton.fake_driver", folder, TRITON_CACHE_DIR=str(folder)
    )
    return json.loads(printed.splitlines()[-1])


@pytest.mark.slow
class TestAgainstTheRecordingDriver:
    def test_it_gets_the_planned_arguments_on_the_tensors_device_and_stream(self, driven):
        assert len(driven["sent"]) == 8 and driven["received"] == driven["sent"]
        assert driven["devices"] == [1], "the caller's current device is restored"

    def test_only_alignment_and_options_load_another_kernel(self, driven):
        assert driven["functions"] == [1, 1, 1, 1, 2, 3, 4, 5]

    def test_a_repeated_launch_is_one_python_call_and_one_allocation(self, driven):
        assert [name for name in driven["python"] if name != "<listcomp>"] == ["__call__"]
        assert driven["torch"] == ["aten.empty.memory_format"]

    @pytest.mark.parametrize("name", PRIVATE_NAMES)
    def test_a_public_path_serves_without_a_private_name(self, driven, name):
        sent, received = driven["without"][name]
        assert sent and received == sent

    def test_a_failed_build_is_a_reason_to_decline(self, driven):
        assert all("could not be built" in reason for reason in driven["failures"])
        assert len(driven["failures"]) == 2
