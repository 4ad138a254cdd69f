"""scripts/gpu_check.sh, with a shell script in Python's place."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from mindspeed_rope.bench import _parser

ROOT = Path(__file__).parents[1]
PRESETS = [path.stem for path in ROOT.glob("configs/*.yaml")]
FIGURES = ["machine", "compile", "bench", "figures"]

PYTHON = """#!/bin/bash
echo "arguments: $*"
case "$*" in
$BROKEN) exit 1 ;;
$HUNG) exec sleep 60 ;;
*--no-rope-fusion) printf 'loss 5.5 -> 3.000000 in 20 iterations\\nby back end: none\\n' ;;
*pretrain*) printf 'loss 5.5 -> %s in 20 iterations\\nby back end: %s 80\\n' "$LOSS" "$SERVED" ;;
*bench*--out*)
    cat "$(cut -d: -f2 <<<"$PYTHONPATH")"/*.dist-info/*
    mkdir -p "${@: -1}"
    echo "$TIMED" >"${@: -1}/bench.json"
    echo "$NOTE" >"${@: -1}/bench.md"
    exec sleep "$BENCH_SECONDS" ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    for name, text in (("python", PYTHON), ("compute-sanitizer", '#!/bin/bash\necho "$@"')):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **environment):
        defaults = {"BROKEN": "-", "HUNG": "-", "LOSS": "3.000100", "SERVED": "triton"}
        defaults |= {"TIMED": '"ours": 0.1', "BENCH_SECONDS": "0"}
        defaults |= {"PYTHON": "./python", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(
            [ROOT / "scripts/gpu_check.sh", *arguments],
            env=defaults | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        steps = {line.split()[1]: line.split()[0] for line in done.stdout.splitlines()}
        return done, steps

    return run


def test_every_step_runs_and_leaves_a_log(run, tmp_path):
    (tmp_path / "some wheels").mkdir()
    (tmp_path / "some wheels/a.whl").touch()
    done, steps = run("the results", "some wheels")
    out = tmp_path / "the results"
    runs = [f"{name}-{kind}" for name in PRESETS for kind in ("triton", "stock", "triton-loss")]
    runs += ["deepseek_mla_yarn-default", "deepseek_mla_yarn-default-loss"]
    names = ["install", *FIGURES, "doctor", "tests", "megatron", "sanitizer", *runs]
    assert done.returncode == 0 and steps == dict.fromkeys(names, "ok")
    assert list(steps)[1:5] == FIGURES
    assert sorted((out / "summary.txt").read_text().splitlines()) == sorted(
        done.stdout.splitlines()
    )
    assert "--no-index" in (out / "install.log").read_text()
    assert "--transformer-impl transformer_engine" in (out / f"{runs[0]}.log").read_text()
    bench = (out / "bench.log").read_text()
    assert "Name: mindspeed-rope" in bench and "[torch_dynamo_backends]" in bench

    # The real programs would take these arguments.
    for step in ("compile", "bench"):
        flags = re.search(r" bench (.*?)( --out|$)", (out / f"{step}.log").read_text(), re.M)[1]
        assert _parser().parse_args(flags.split()).device == "cuda"
    for step in ("tests", "megatron", "sanitizer"):
        paths = re.findall(r"tests/\S+", (out / f"{step}.log").read_text())
        assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.slow
def test_a_step_that_fails_or_hangs_hides_no_other(run):
    done, steps = run("out", BROKEN="*-m pytest*", HUNG="*doctor", LIMIT="5", PARTS="checks")
    assert done.returncode == 1 and "bench" not in steps
    failures = [steps.pop(name) for name in ("tests", "megatron", "doctor")]
    assert failures == ["FAILED", "FAILED", "TIMEOUT"]
    assert set(steps.values()) == {"ok"}


@pytest.mark.slow
def test_a_benchmark_that_is_cut_short_keeps_its_figures(run):
    done, steps = run(
        "out", HUNG="*--compile-only*", BENCH_SECONDS="60", LIMIT="3", PARTS="figures"
    )
    assert done.returncode == 0
    assert steps == dict(zip(FIGURES, ("ok", "partial", "partial", "ok"), strict=True))


@pytest.mark.parametrize(
    "fault", [{"TIMED": ""}, {"NOTE": "Failed (it died)"}, {"NOTE": "its values differ"}], ids=str
)
def test_no_figures_or_wrong_values_fail(run, fault):
    done, steps = run("out", PARTS="figures", **fault)
    assert done.returncode == 1 and steps["figures"] == "FAILED"


def test_without_transformer_engine_the_presets_run_on_local_layers(run, tmp_path):
    done, _ = run("out", BROKEN="*find_spec*", PARTS="checks")
    assert done.returncode == 0
    assert "--transformer-impl local" in (tmp_path / f"out/{PRESETS[0]}-stock.log").read_text()


@pytest.mark.parametrize("fault", [{"LOSS": "3.1"}, {"LOSS": "nan"}, {"SERVED": "torch"}], ids=str)
def test_a_different_loss_or_an_unfused_run_fails(run, fault):
    done, steps = run("out", **fault)
    failed = {name for name, status in steps.items() if status == "FAILED"}
    default = {"deepseek_mla_yarn-default-loss"} if "LOSS" in fault else set()
    assert done.returncode == 1 and failed == {f"{name}-triton-loss" for name in PRESETS} | default


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ((), {}, "usage"),
        (("out", "nowhere"), {}, "no .whl"),
        (("out",), {"PYTHON": "./absent"}, "set PYTHON"),
        (("out",), {"LIMIT": "8m"}, "LIMIT"),
        (("out",), {"PARTS": "some"}, "PARTS"),
    ],
)
def test_bad_arguments_are_named(run, arguments, environment, message):
    done, _ = run(*arguments, **environment)
    assert done.returncode == 2 and message in done.stderr
