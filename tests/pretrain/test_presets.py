"""Every file in configs/ gives the losses of stock Megatron's unfused RoPE."""

import pytest

from tests.pretrain.trainer_jobs import PRETRAIN, ROOT, launch

PRESETS = [
    pytest.param(path, id=path.stem, marks=[] if path.stem == "llama_gqa" else pytest.mark.slow)
    for path in sorted((ROOT / "configs").glob("*.yaml"))
]


@pytest.fixture(scope="module", params=PRESETS)
def command(request):
    return [*PRETRAIN, "--preset", request.param, "--train-iters", 5, "--micro-batch-size", 2]


@pytest.fixture(scope="module")
def fused(command):
    return launch(*command)


def test_on_a_cpu(command, fused):
    stock = launch(*command, "--no-rope-fusion")

    assert fused.calls == {"numba": 5 * 2 * 2}  # Steps, layers and both directions.
    assert stock.calls == {}
    assert fused.losses[-1] < fused.losses[0] - 0.3
    assert fused.losses == pytest.approx(stock.losses, abs=1e-4)


def test_on_ascend(command, fused):
    job = launch(*command, host="ascend")

    assert set(job.calls) == {"npu"}
    assert job.losses == pytest.approx(fused.losses, abs=1e-4)
