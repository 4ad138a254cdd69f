"""The benchmark's cases and reports. Nothing here asserts on a time."""

import importlib
import json
import os
import random
import subprocess
import sys

import pytest
import torch

from mindspeed_rope import bench, cli
from mindspeed_rope.bench import dispatcher, layers, timing
from mindspeed_rope.bench.case import COPY, OURS, Case, Plan, contenders

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def names(module, full, seed):
    cases = importlib.import_module(f"{bench.__name__}.{module}").cases
    return [(case.group, case.name) for case in cases(Plan(CPU, full, random.Random(seed)))]


@pytest.mark.parametrize("module", bench.MODULES)
def test_a_seed_draws_fresh_shapes_and_full_adds_cases(module):
    assert names(module, True, 1) == names(module, True, 1) != names(module, True, 2)
    assert len(names(module, True, 1)) > len(names(module, False, 1)) > 0


def test_the_command_writes_a_table_json_and_a_plot(tmp_path):
    command = ["bench", "--only", "dispatcher", "--match", "decoding", "--device", "cpu"]
    output = subprocess.check_output(
        [sys.executable, "-m", "mindspeed_rope", *command, "--out", tmp_path],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1"},
        text=True,
    )
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [set(r["seconds"]) for r in results] == [{OURS, "stock", "compiled", COPY}] * 2
    assert results[0]["backends"] == ["numba"]
    assert (tmp_path / "bench.md").read_text() in output
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags", [["--match", "nothing"], ["--threads", "0"], ["--device", "abacus"]], ids=str
)
def test_a_bad_flag_is_named(flags, capsys):
    assert cli.main(["bench", "--only", "dispatcher", *flags]) == 2
    assert f"error: {flags[0]}" in capsys.readouterr().err


def test_a_peer_that_fails_or_disagrees_is_left_out_with_its_reason():
    functions = {OURS: torch.exp, "same": torch.exp, "other": torch.sin, "broken": torch.linalg.inv}
    case = Case("group", "name", lambda: contenders(functions, [torch.randn(9)], backward=True))
    result = timing.measure(case, CPU)
    assert set(result.seconds) == {OURS, "same", COPY}
    assert "differ" in result.dropped["other"] and "RuntimeError" in result.dropped["broken"]


@pytest.mark.parametrize(
    "options",
    [{"sequences": 5}, {"table": "learned"}, {"order": "mla", "within": 8, "inverse": True}],
    ids=str,
)
def test_stock_agrees_with_ours_in_the_dispatchers_cases(options):
    plan, shape = (
        Plan(CPU, False, random.Random(0)),
        dispatcher.Shape("", (32, 1, 2, 24), **options),
    )
    with dispatcher.stock.patched():
        result = timing.measure(Case("", "", lambda: dispatcher._build(shape, plan)), CPU)
    assert (result.dropped, result.backends) == ({}, ["numba"])


@pytest.mark.parametrize("match", ["128 tokens x 1 x 16", "128 tokens x 1 x 8", "attention layer"])
def test_stock_agrees_with_ours_in_the_layers_cases(match):
    cases = layers.cases(Plan(CPU, True, random.Random(0)))
    case = next(case for case in cases if f"{case.group} {case.name}".count(match))
    with case.around():
        result = timing.measure(case, CPU)
    assert (result.dropped, result.backends) == ({}, ["numba"])
