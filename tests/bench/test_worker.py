"""The process in which cases run."""

import platform

import pytest
import torch

from mindspeed_rope.bench import report
from mindspeed_rope.bench.case import COPY, OURS
from mindspeed_rope.bench.worker import Options, Task, Worker


@pytest.fixture(scope="module")
def worker():
    yield (worker := Worker(patience=300))
    worker.close()


def measure(worker, position):
    task = Task("tests.bench.faulty_cases", position, "faulty", "case")
    return worker.measure(task, Options(torch.device("cpu")))


@pytest.mark.slow
def test_a_case_runs_again_without_a_peer_that_crashed(worker):
    result = measure(worker, 0)
    assert set(result.seconds) == {OURS, "good", COPY}
    assert result.dropped == {"bad": "its process died"}


@pytest.mark.slow
def test_a_case_runs_again_without_a_peer_that_hung(worker, monkeypatch):
    measure(worker, 2)  # The child is up, with this pipe.
    pipe = worker._pipe
    monkeypatch.setattr(pipe, "poll", lambda _: type(pipe).poll(pipe, 2))
    result = measure(worker, 1)
    assert set(result.seconds) == {OURS, "good", COPY}
    assert "took more than" in result.dropped["bad"]


@pytest.mark.slow
def test_a_case_that_fails_is_reported_beside_the_next(worker):
    failed, timed = measure(worker, 2), measure(worker, 3)
    assert report.has_failed(failed) and not report.has_failed(timed)
    assert "Failed (RuntimeError: linalg.inv" in report.table([failed, timed], {})
    if platform.libc_ver()[0] == "glibc":  # By default, each of these 40 MiB gets fresh pages.
        assert timed.faults == {}
