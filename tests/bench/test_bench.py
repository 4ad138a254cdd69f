"""The benchmark's cases and reports. Nothing here asserts on a time."""

import contextlib
import importlib
import json
import os
import random
import subprocess
import sys

import pytest
import torch

from mindspeed_rope import bench, cli, samples
from mindspeed_rope.bench import dispatcher, layers, qk_norm, regions, report, stock, timing
from mindspeed_rope.bench.case import (
    COPY,
    COPY_AND_REREAD,
    OURS,
    Case,
    Contender,
    Plan,
    contenders,
    setting_of,
)
from tests.targets import counting

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)  # It takes longer than these cases.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def names(module, full, seed):
    cases = importlib.import_module(f"{bench.__name__}.{module}").cases
    return [(case.group, case.name) for case in cases(Plan(CPU, full, random.Random(seed)))]


@pytest.mark.parametrize("module", bench.MODULES)
def test_a_seed_draws_fresh_shapes_and_full_adds_cases(module):
    assert names(module, True, 1) == names(module, True, 1) != names(module, True, 2)
    assert len(names(module, True, 1)) > len(names(module, False, 1)) > 0


def test_the_first_releases_cases_keep_their_names_and_drawn_shapes():
    found = {name for module in bench.MODULES for name in names(module, False, 7)}
    assert found >= {
        ("dispatcher, model-sized", "drawn: half over 80 738x2x49x80 bfloat16, 11 MiB"),
        ("MLA region", "1175 tokens x 1 x 33 heads"),
        ("QKV region", "3690 tokens x 1 x 2 groups of 8"),
        ("training step", "MLA with YaRN"),
        ("AdaLayerNorm, forward", "Flux 1x4608x24x128 bfloat16"),
    }


def test_cases_are_chosen_by_name_and_headlines_come_first(capsys):
    flags = ["--device", "cpu", "--only", "layers", "--match", "MLA region", "whole layer: Qwen3"]
    assert cli.main(["bench", "--list", *flags]) == 0
    groups = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert groups == ["whole layer"] * 2 + ["MLA region"] * 3


@pytest.mark.slow
def test_the_command_writes_its_table_without_matplotlib(tmp_path):
    code = "import sys; sys.modules['matplotlib'] = None; import mindspeed_rope.__main__"
    flags = ["--only", "norms", "--match", "forward: tiny", "--device", "cpu", "--out", tmp_path]
    (tmp_path / "bench.png").write_text("an earlier run's")
    output = subprocess.check_output(
        [sys.executable, "-c", code, "bench", *flags],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1"},
        text=True,
    )
    (result,) = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert set(result["seconds"]) == {OURS, "eager", "compiled", COPY}
    assert result["backends"] == ["numba"]
    assert (tmp_path / "bench.md").read_text() in output
    assert "[plot]" in output and not (tmp_path / "bench.png").exists()


def test_the_plot_passes_over_a_case_that_failed(tmp_path):
    results = [
        timing.Result("group", "timed", {OURS: 1.0, "peer": 2.0}),
        timing.Result("other", "failed", dropped={OURS: "why"}),
    ]
    report.save_plot(results, {"device": "CPU", "threads": 1}, tmp_path)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags",
    [
        ["--match", "decoding", "nothing"],
        ["--threads", "0"],
        ["--device", "abacus"],
        ["--compile-only", "0"],
        ["--patience", "0"],
    ],
    ids=str,
)
def test_a_bad_flag_is_named(flags, capsys):
    assert cli.main(["bench", "--only", "dispatcher", *flags]) == 2
    assert f"error: {flags[0]}" in capsys.readouterr().err


def measure(build, around=contextlib.nullcontext):
    with around():
        return timing.measure(Case("", "", build), CPU)


def test_a_peer_that_fails_or_disagrees_is_left_out_with_its_reason():
    functions = {OURS: torch.exp, "same": torch.exp, "other": torch.sin, "broken": torch.linalg.inv}
    functions["absent"] = Contender(lambda: importlib.import_module("no_such_peer"))
    result = measure(lambda: contenders(functions, [torch.randn(9)], backward=True))
    assert set(result.seconds) == {OURS, "same", COPY}
    assert "differ" in result.dropped["other"] and "RuntimeError" in result.dropped["broken"]
    assert "no_such_peer" in result.dropped["absent"]


def test_a_contender_that_works_in_place_spoils_no_check():
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.data.neg_().view_as(x))
        backward = staticmethod(lambda _, grad: grad.neg_())

    functions = {OURS: Negate.apply, "in place too": Negate.apply, "plain": torch.neg}
    assert measure(lambda: contenders(functions, [torch.randn(9)], backward=True)).dropped == {}


def test_the_copies_move_the_bytes_that_the_work_needs():
    runs = contenders({OURS: lambda x: x[:4]}, [torch.randn(16)], backward=True, reread=32)
    assert [sum(t.nbytes for t in runs[name]()) for name in (COPY, COPY_AND_REREAD)] == [80, 96]


@pytest.mark.parametrize(
    "options",
    [
        {"sequences": 5},
        {"sequences": 5, "host": True},
        {"table": "learned"},
        {"order": "mla", "within": 8, "inverse": True},
    ],
    ids=str,
)
def test_stock_agrees_with_ours_in_the_dispatchers_cases(options):
    plan, shape = (
        Plan(CPU, False, random.Random(0)),
        dispatcher.Shape("", (32, 1, 2, 24), **options),
    )
    result = measure(lambda: dispatcher._build(shape, plan), samples.process_groups)
    assert (result.dropped, result.backends) == ({}, ["numba"])


@pytest.mark.parametrize(
    "shape",
    [
        regions.Qkv(16, 2, 2, 2),
        regions.Qkv(16, 1, 2, 2, norm=True, sequences=3),
        regions.Mla(16, 2, 2),
    ],
    ids=str,
)
def test_a_region_is_one_call_each_way_and_its_peers_are_what_they_say(shape):
    calls = {}
    with samples.model_support():
        for name, run in regions._build(shape, CPU).items():
            with counting() as calls[name], setting_of(run):
                run()
    fused = {name: count for name, count in calls.items() if count}
    assert fused == {OURS: {"numba": 2}, "scope=rotation": {"numba": 4}}
    assert measure(lambda: regions._build(shape, CPU), samples.model_support).dropped == {}


@pytest.mark.slow
@pytest.mark.parametrize("model", layers._MODELS, ids=lambda model: model.name)
def test_stock_agrees_with_ours_in_whole_layers(model):
    small = model.for_cpu()._replace(tokens=32, hidden=64, mlp=64)
    result = measure(lambda: layers._whole_layer(small, CPU), samples.model_support)
    assert (result.dropped, result.backends) == ({}, ["numba"])


@pytest.mark.parametrize("sequences", [0, 2])
def test_the_layers_attention_is_causal_within_each_sequence(sequences):
    q, k, v = torch.randn(8, 1, 4, 6), torch.randn(8, 1, 2, 6), torch.randn(8, 1, 2, 4)
    owner = torch.arange(8) * sequences // 8
    hidden = ~(owner[:, None] == owner).tril()
    scores = torch.einsum("sbnd,tbnd->nst", q, k.repeat_interleave(2, 2)) * 0.3
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    expected = torch.einsum("nst,tbnd->snd", weights, v.repeat_interleave(2, 2))
    packed = stock.packing([0, 4, 8], CPU) if sequences else None
    inputs = (x.squeeze(1) if sequences else x for x in (q, k, v))
    found = layers._FusedAttention(0.3)(*inputs, None, packed_seq_params=packed)
    torch.testing.assert_close(found.reshape(expected.shape), expected)


@pytest.mark.parametrize("case", [(False, False), (True, True), *qk_norm._TABLE_FORMS], ids=str)
def test_eager_agrees_with_qk_norm_rope_and_the_table_forms(case):
    heads = qk_norm.Heads("", 2, 8, 4, 2, 64)
    if isinstance(case, str):
        result = measure(lambda: qk_norm._table_form(case, heads, CPU, True))
    else:
        heads = heads._replace(interleaved=case[0], across=case[1])
        result = measure(lambda: qk_norm._norm_and_rotate(heads, CPU, True))
    assert (result.dropped, result.backends) == ({}, ["numba"])
