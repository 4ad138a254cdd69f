"""`mindspeed-rope pretrain` and scripts/pretrain_gpt.py, through Megatron's real trainer."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.pretrain.trainer_jobs import MROPE, PRETRAIN, ROOT, SCRIPT, TINY, launch


@pytest.mark.slow
def test_default_run_learns_quietly_and_leaves_no_files(tmp_path):
    job = launch(SCRIPT, cwd=tmp_path)

    first, last = map(float, re.search(r"loss (\S+) -> (\S+) in 100 iterations", job.out).groups())
    assert (first, last) == pytest.approx((job.losses[0], job.losses[-1]), abs=1e-6)
    assert last < 0.7 * first
    assert job.calls == {"numba": 100 * 2 * 2}  # Steps, layers and both directions.
    lines = job.out.splitlines()
    assert lines[0].startswith("mindspeed-rope: portable mode: CPU")
    assert [line for line in lines[1:-2] if "lm loss:" not in line] == []
    assert len(lines) == 14
    assert job.err == ""
    assert not job.group_left
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_eager_rounding_gives_stock_bits_in_bf16():
    flags = [*PRETRAIN, *TINY, "--bf16", "--train-iters", 8]
    stock = launch(*flags, "--no-rope-fusion")
    eager = launch(*flags, "--rope-rounding", "eager")
    once = launch(*flags)

    assert set(eager.calls) == {"numba"}
    assert eager.losses == stock.losses
    assert all(weight.equal(stock.weights[name]) for name, weight in eager.weights.items())
    assert not all(weight.equal(stock.weights[name]) for name, weight in once.weights.items())


@pytest.mark.slow
def test_own_text_is_what_is_learned(tmp_path):
    text = tmp_path / "mantra.txt"
    text.write_text("ом мани\n\n" * 20, encoding="utf-8")
    job = launch(*PRETRAIN, *TINY, "--text", text, "--train-iters=30", "--eval-iters=1")

    assert job.losses[-1] < 2  # Prose stays near 3 for a model this young.
    assert "validation loss at iteration 30" in job.out
    assert list(tmp_path.iterdir()) == [text]


def test_jsonl_trains_as_its_text_does(tmp_path):
    documents = [f"document {number}\n旋转" for number in range(20)]
    (tmp_path / "a.txt").write_text("\n\n".join(documents), encoding="utf-8")
    records = (json.dumps({"id": 1, "text": text}) for text in documents)
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    plain, jsonl = (launch(*PRETRAIN, *TINY, "--text", path) for path in tmp_path.iterdir())

    assert plain.losses == jsonl.losses != []
    assert (len(jsonl.out.splitlines()), jsonl.err, jsonl.group_left) == (4, "", False)


def test_mrope_on_text_is_rope():
    mrope = launch(*PRETRAIN, *TINY, *MROPE)

    assert mrope.calls["numba"] > 0
    assert mrope.losses == pytest.approx(launch(*PRETRAIN, *TINY).losses, abs=1e-5)


@pytest.mark.slow
def test_megatron_dataset_needs_its_vocabulary(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "ids.bin"), np.uint16)
    builder.add_document([300, 301] * 200, [400])
    builder.finalize(str(tmp_path / "ids.idx"))
    flags = [*PRETRAIN, *TINY, "--data-path", tmp_path / "ids"]

    assert "token 301, outside the vocabulary of 257" in launch(*flags, status=2).err
    job = launch(*flags, "--vocab-size", 302)
    assert job.losses[-1] < job.losses[0] - 0.5


@pytest.mark.slow
def test_verbose_mock_data_counted_in_samples():
    flags = ["--mock-data", "--verbose", "--train-samples", 12, "--global-batch-size", 6]
    job = launch(*PRETRAIN, *TINY[:-2], *flags)

    assert len(job.losses) == 2
    assert len(job.out.splitlines()) > 500


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq_length 8", "unknown flag --seq_length; did you mean --seq-length?"),
        ("--num-attention-heads 5", "hidden_size % args.num_attention_heads"),
        ("--transformer-impl transformer_engine", "Transformer Engine, which is not installed"),
        ("--use-fused-rotary-pos-emb --position-embedding-type none", "needs a rotary one"),
        ("--save /dev/null/checkpoints", "cannot write to --save /dev/null/checkpoints"),
        ("--vocab-size 100", "needs --vocab-size 257"),
        ("--split 100000,1,0", "documents for validation"),
        ("--position-embedding-type mrope --mrope-section 4 6", "the 16 pairs of channels"),
    ],
)
def test_bad_flags_get_one_line(flags, message):
    job = launch(SCRIPT, *TINY, *flags.split(), status=2)

    assert message in job.err
    assert len(job.err.splitlines()) == 1
    assert job.losses == []


def _fail_in_the_optimizer():
    from megatron.training import training

    def fail(*args, **kwargs):
        print("the clue")
        raise RuntimeError("the fault")

    training.get_optimizer_param_scheduler = fail


def test_a_crash_shows_its_traceback_and_what_was_printed():
    job = launch(*PRETRAIN, *TINY, setup=_fail_in_the_optimizer, status=1)

    assert "RuntimeError: the fault" in job.err
    assert "the clue" in job.out
    assert "RoPE calls" not in job.out


def _press_ctrl_c():
    from megatron.training import training

    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start without it.
    training.training_log = lambda *args, **kwargs: signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("command", [PRETRAIN, [SCRIPT]], ids=["command", "script"])
def test_ctrl_c_is_one_line(command):
    job = launch(*command, *TINY, setup=_press_ctrl_c, status=130)

    assert re.fullmatch(r".*pretrain.*: interrupted\n", job.err)
    assert len(job.losses) == 1
    assert not job.group_left


def _age_the_trainer():
    from megatron.training import global_vars

    del global_vars.set_run_config


def test_another_release_is_pointed_to_run():
    job = launch(*PRETRAIN, setup=_age_the_trainer, status=2)
    assert "mindspeed-rope run" in job.err


@pytest.mark.slow
def test_help_lists_megatron_flags_and_ours():
    out = launch(*PRETRAIN, "--help-megatron").out
    assert "--tensor-model-parallel-size" in out
    assert "--rope-backend" in out


@pytest.mark.parametrize("command", [PRETRAIN, [SCRIPT]], ids=["command", "script"])
def test_ctrl_c_while_torch_is_imported_is_one_line(tmp_path, command):
    (tmp_path / "torch.py").write_text("raise KeyboardInterrupt")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    job = subprocess.run([sys.executable, *command], env=environment, capture_output=True)

    assert job.returncode == 130
    assert re.fullmatch(rb"\S+: interrupted\n", job.stderr)
