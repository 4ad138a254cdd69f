"""scripts/gpu_check.sh, with a shell script in Python's place."""

import os
import subprocess
from pathlib import Path

import pytest

from mindspeed_rope.bench import MODULES

ROOT = Path(__file__).parents[1]
PRESETS = [path.stem for path in ROOT.glob("configs/*.yaml")]

PYTHON = """#!/bin/bash
echo "arguments: $*"
case "$*" in
$BROKEN) exit 1 ;;
$HUNG) exec sleep 60 ;;
*--no-rope-fusion) printf 'loss 5.5 -> 3.000000 in 20 iterations\\nby back end: none\\n' ;;
*pretrain*) printf 'loss 5.5 -> %s in 20 iterations\\nby back end: %s 80\\n' "$LOSS" "$SERVED" ;;
*bench*) cat "$(cut -d: -f2 <<<"$PYTHONPATH")"/*.dist-info/* ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    for name, text in (("python", PYTHON), ("compute-sanitizer", '#!/bin/bash\necho "$@"')):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **environment):
        defaults = {"BROKEN": "-", "HUNG": "-", "LOSS": "3.000100", "SERVED": "triton"}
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
    runs = [f"{name}-{kind}" for name in PRESETS for kind in ("fused", "stock", "losses")]
    names = ["install", "machine", "doctor", "tests", "megatron", "sanitizer", *runs]
    names += [f"bench-{module}" for module in MODULES]
    assert done.returncode == 0 and steps == dict.fromkeys(names, "ok")
    assert sorted((out / "summary.txt").read_text().splitlines()) == sorted(
        done.stdout.splitlines()
    )
    assert "--no-index" in (out / "install.log").read_text()
    bench = (out / "bench-layers.log").read_text()
    assert f"bench --device cuda --out {out}/bench" in bench
    assert "Name: mindspeed-rope" in bench and "[torch_dynamo_backends]" in bench


def test_a_step_that_fails_or_hangs_hides_no_other(run):
    done, steps = run("out", BROKEN="*-m pytest*", HUNG="*doctor", LIMIT="20")
    assert done.returncode == 1
    assert [steps.pop(s) for s in ("tests", "megatron", "doctor")] == [
        "FAILED",
        "FAILED",
        "TIMEOUT",
    ]
    assert "bench-patterns" in steps and set(steps.values()) == {"ok"}


@pytest.mark.parametrize("fault", [{"LOSS": "3.1"}, {"LOSS": "nan"}, {"SERVED": "torch"}], ids=str)
def test_a_different_loss_or_an_unfused_run_fails(run, fault):
    done, steps = run("out", **fault)
    failed = {name for name, status in steps.items() if status == "FAILED"}
    assert done.returncode == 1 and failed == {f"{name}-losses" for name in PRESETS}


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ((), {}, "usage"),
        (("out", "nowhere"), {}, "no .whl"),
        (("out",), {"PYTHON": "./absent"}, "set PYTHON"),
        (("out",), {"LIMIT": "8m"}, "LIMIT"),
    ],
)
def test_bad_arguments_are_named(run, arguments, environment, message):
    done, _ = run(*arguments, **environment)
    assert done.returncode == 2 and message in done.stderr
