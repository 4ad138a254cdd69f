"""Two ranks on loopback give one process's losses."""

import os
import re
import subprocess
import sys

import pytest

from tests.pretrain.trainer_jobs import MROPE, PRETRAIN, TINY, launch

pytestmark = pytest.mark.slow

# Megatron pads the vocabulary by tensor-parallel size; 512 needs no padding either way.
MODEL = [*TINY, "--global-batch-size", 8, "--micro-batch-size", 2, "--vocab-size", 512]
PACKED = ["--dataloader-inter-document-masking", "--seq-length", 128, "--calculate-per-token-loss"]


@pytest.fixture(scope="module")
def same_start(tmp_path_factory):
    """Flags for a job from fixed weights: Megatron draws its own by the parallel layout."""
    folder = tmp_path_factory.mktemp("start")
    launch(*PRETRAIN, *MODEL, "--save", folder)
    return [*MODEL, "--load", folder, "--finetune"]


@pytest.fixture(scope="module")
def alone(same_start):
    return launch(*PRETRAIN, *same_start).losses


@pytest.fixture(scope="module")
def packed_alone(same_start):
    return launch(*PRETRAIN, *same_start, *PACKED).losses


@pytest.mark.parametrize("kind", ["tensor-model", "pipeline-model", "context"])
def test_model_parallelism(same_start, alone, kind):
    job = launch(*PRETRAIN, *same_start, f"--{kind}-parallel-size=2", ranks=2)

    assert job.calls["numba"] > 0
    assert job.losses == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("kind", ["pipeline-model", "context"])
def test_packed_input(same_start, packed_alone, kind):
    job = launch(*PRETRAIN, *same_start, *PACKED, f"--{kind}-parallel-size=2", ranks=2)

    assert job.calls["numba"] > 0
    assert job.losses == pytest.approx(packed_alone, abs=1e-5)


@pytest.mark.parametrize("packed", [False, True])
def test_mrope_under_context_parallelism(same_start, alone, packed_alone, packed):
    flags = [*MROPE, "--context-parallel-size=2", *(PACKED if packed else [])]
    job = launch(*PRETRAIN, *same_start, *flags, ranks=2)

    assert job.calls["numba"] > 0
    assert job.losses == pytest.approx(packed_alone if packed else alone, abs=1e-5)


@pytest.mark.parametrize("kind", ["data", "tensor-model", "pipeline-model", "context"])
def test_on_ascend(same_start, alone, kind):
    flags = [] if kind == "data" else [f"--{kind}-parallel-size=2"]
    job = launch(*PRETRAIN, *same_start, *flags, ranks=2, host="ascend")

    assert set(job.calls) == {"npu"}
    assert job.losses == pytest.approx(alone, abs=1e-5)
    assert not job.group_left


def test_data_parallelism_under_torchrun(same_start, alone, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, *PRETRAIN, *same_start, "--log-interval=1"]
    done = subprocess.run(
        [str(word) for word in command],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", done.stdout)]
    assert losses == pytest.approx(alone, abs=1e-5)
    assert done.stdout.count("portable mode") == done.stdout.count("RoPE calls") == 1
    assert "Warning" not in done.stderr
