"""The real frameworks, patched against unpatched, in both import orders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mindspeed_rope.megatron.releases import ROPE_UTILS
from tests.frameworks import jobs, wheels

pytestmark = pytest.mark.slow
ORDERS = ("patch-last", "patch-first")
CASES = [*jobs.SWIFT_CASES, *jobs.OTHER_CASES]

# The framework itself clears apply_rope_fusion for these, so they need the keyword.
CLEARS_THE_FIELD = {"swift-yarn", "bridge-yarn"}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    if not wheels.FOLDER.is_dir():
        stop = pytest.fail if os.environ.get("REQUIRE_FRAMEWORKS") else pytest.skip
        stop("run scripts/install_frameworks.sh first")
    found = {}
    for order in ORDERS:
        path = tmp_path_factory.mktemp(order) / "records"
        command = [sys.executable, "-m", jobs.__name__, order, path]
        job = subprocess.run(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert job.returncode == 0, job.stderr
        found[order] = torch.load(path)
    return found


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("case", CASES)
def test_a_model_keeps_its_values_and_is_fused(records, case, order):
    stock = records["patch-last"][case, "stock"]
    for request in jobs.REQUESTS:
        values, calls, warnings = records[order][case, request]
        assert not warnings
        if request == "none" or (request == "field" and case in CLEARS_THE_FIELD):
            assert calls == 0
            torch.testing.assert_close(values, stock, rtol=0, atol=0)
            continue
        torch.testing.assert_close(values, stock, rtol=1e-4, atol=2e-5)
        if case.startswith(("mbridge", "verl")):
            assert calls == 3
        elif request == "keyword-rotation" or case.startswith("bridge-qwen-vl"):
            assert calls == 8  # Query and key, forward and backward, in two layers.
        else:
            assert calls == 4


@pytest.mark.parametrize("order", ORDERS)
def test_the_report_names_who_is_on_top(records, order):
    report = records[order]["report"]
    theirs = "mcore_bridge.patcher.apply_rotary_pos_emb"
    assert report[f"{ROPE_UTILS}:apply_rotary_pos_emb"] == ("wrapped", theirs)
    assert report[f"{jobs.QWEN3_VL}.rope:apply_rotary_pos_emb_absolute"] == ("applied", "")
    assert (
        report["mbridge.models.qwen3_vl.rope_utils:apply_rotary_pos_emb_absolute"][0] == "waiting"
    )


def test_the_qwen_vl_functions_are_known_and_so_take_one_kernel(records):
    assert records["patch-last"]["known copies"] == [True] * 3


def test_our_yarn_is_saved_with_a_provider_and_refused_where_it_cannot_apply(records):
    torch.testing.assert_close(*records["patch-last"]["bridge with our yarn"])
    assert "Use its rope_scaling" in records["patch-last"]["swift with our yarn"]
