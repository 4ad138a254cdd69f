"""`run -m`, and processes that a job starts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mindspeed_rope import ParametersInvalid
from mindspeed_rope.megatron import workers
from mindspeed_rope.pretrain.run import main

ROOT = str(Path(__file__).parents[2])

# It parses its own arguments.
WORKER = """
import sys

def rotate_once(patches=False):
    loaded = "mindspeed_rope" in sys.modules
    if patches:  # The launcher's flags outlast the program's own call.
        __import__("mindspeed_rope").patch_all()
    import megatron.training, torch
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd
    _apply_rotary_pos_emb_bshd(torch.ones(4, 1, 2, 8), torch.ones(4, 1, 1, 8))
    return loaded, sys.modules["mindspeed_rope"].call_counts()
"""
LAUNCHER = """
import multiprocessing, sys
from .worker import rotate_once

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sys.argv[1:], rotate_once(True), pool.apply(rotate_once))
        print("again", pool.apply(rotate_once, [True])[1])
"""
# What a Ray worker does with `worker_process_setup_hook`, before it learns which GPUs are its own.
RAY_WORKER = """
import importlib, sys

module, _, name = "mindspeed_rope.megatron.workers.setup".rpartition(".")
getattr(importlib.import_module(module), name)()
assert "megatron" not in sys.modules

from worker import rotate_once
print(rotate_once())
"""


def python(*words, cwd, **variables):
    environment = os.environ | {"PYTHONPATH": ROOT} | variables
    job = subprocess.run(
        [sys.executable, *words], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    return job.stdout


@pytest.mark.slow
def test_a_module_and_its_spawned_worker_are_patched(tmp_path):
    (package := tmp_path / "trainer").mkdir()
    for name, source in (("__init__", ""), ("worker", WORKER), ("launch", LAUNCHER)):
        (package / f"{name}.py").write_text(source)
    flags = "--use-fused-rotary-pos-emb --rope-backend torch -m trainer.launch -m --rope-backend=x"
    out = python("-m", "mindspeed_rope", "run", *flags.split(), cwd=tmp_path)
    assert "['-m', '--rope-backend=x'] (True, {'torch': 1}) (False, {'torch': 1})" in out
    assert "again {'torch': 2}" in out


@pytest.mark.slow
def test_the_hook_for_ray_waits_for_megatron(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    keywords = json.dumps({"use_fused_rotary_pos_emb": True, "backend": "torch"})
    out = python("-c", RAY_WORKER, cwd=tmp_path, MINDSPEED_ROPE_KEYWORDS=keywords)
    assert out.splitlines()[-1] == "(True, {'torch': 1})"


def test_a_child_without_megatron_imports_nothing_and_keeps_its_sitecustomize(
    tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'the site'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sys, sitecustomize; print(sitecustomize.OWNER, *sys.modules)"
    out = python("-c", code, cwd=ROOT, **workers.environment())
    assert out.startswith("the site") and not {"torch", "mindspeed_rope"} & set(out.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [("yes", "Expecting value"), ('{"fuse": 1}', "fuse"), ('{"backend": "x"}', "backend is 'x'")],
)
def test_bad_keywords_for_workers_are_named(monkeypatch, text, cause):
    monkeypatch.setenv(workers.VARIABLE, text)
    with pytest.raises(ParametersInvalid, match=f"MINDSPEED_ROPE_KEYWORDS.*{cause}"):
        workers.setup()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("-m", "MODULE"),
        ("-m no_such_module", "no module no_such_module"),
        ("-m json.absent", "no module json.absent"),
        ("-m .relative", "no module .relative"),
        ("--rope-backend cuda -m json.tool", "--rope-backend"),
        ("--yarn-scaling-factor 4 -m json.tool", "--rope-scaling-type"),
    ],
)
def test_a_bad_command_line_is_named(monkeypatch, argv, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ParametersInvalid, match=message):
        main(argv.split())
