"""Layer fusion against stock, with real tensor, context and data parallelism."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.megatron.megatron_calls import DEVICE, since

pytestmark = [
    pytest.mark.slow,
    since(21),
    pytest.mark.skipif(DEVICE.type != "cpu", reason="the two processes share the CPU"),
]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    logs, jobs = [folder / f"{rank}.log" for rank in (0, 1)], []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                "tests.megatron.two_ranks",
                str(rank),
                folder / "store",
            ]
            with log.open("w") as file:
                root = Path(__file__).parents[2]
                jobs.append(subprocess.Popen(command, cwd=root, stdout=file, stderr=file))
        for job in jobs:
            job.wait(300)
    finally:
        for job in jobs:
            job.kill()
    return [log.read_text() for log in logs]


@pytest.mark.parametrize("check", ["tensor_parallel", "context_parallel", "overlapped_gathering"])
def test_both_ranks_match_stock(outputs, check):
    for output in outputs:
        assert f"passed {check}" in output, output[-3000:]
