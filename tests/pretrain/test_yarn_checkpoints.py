"""A checkpoint's YaRN: restored, overridden by typed flags, and never dropped in silence."""

import importlib
import sys

import pytest

import mindspeed_rope
from mindspeed_rope import ParametersInvalid
from mindspeed_rope.megatron import options, yarn
from tests.pretrain.trainer_jobs import PRETRAIN, TINY, launch

MODEL = """--num-layers 1 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --micro-batch-size 1 --position-embedding-type rope"""
YARN = """--rope-scaling-type yarn --yarn-scaling-factor 8 --rope-scaling-mscale 0.5
    --rope-scaling-original-max-position-embeddings 16"""
OWN = "--position-embedding-type yarn --rotary-scaling-factor 4"


@pytest.mark.parametrize("layout", ["torch_dist", pytest.param("torch", marks=pytest.mark.slow)])
def test_load_alone_resumes_the_same_model(tmp_path, layout):
    job = [*PRETRAIN, *TINY, "--init-method-std", 0.2, "--ckpt-format", layout]
    whole = launch(*job, *YARN.split(), "--save", tmp_path, "--save-interval", 2)
    resumed = launch(*job, "--load", tmp_path, "--ckpt-step", 2)
    assert resumed.losses == whole.losses[2:]
    assert (resumed.out + resumed.err).count("restored YaRN from the checkpoint") == 1


@pytest.fixture
def parse(monkeypatch):
    """Validate flags, with `saved` as the arguments in the checkpoint that they load."""
    arguments = importlib.import_module("megatron.training.arguments")
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def parse(flags, saved=None):
        mindspeed_rope.unpatch_all()
        mindspeed_rope.patch_all()
        found = {"args": saved, "iteration": 1}, "", 0, 0
        monkeypatch.setattr(checkpointing, "_load_base_checkpoint", lambda *_, **__: found)
        words = f"{MODEL} {flags} {'--load somewhere' if saved else ''}".split()
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *words])
        return arguments.validate_args(arguments.parse_args())

    yield parse
    mindspeed_rope.unpatch_all()


@pytest.mark.parametrize(
    ("saved", "flags", "numbers", "line"),
    [
        (YARN, YARN, (8, 16, 0.5), None),
        (YARN, "--use-checkpoint-args", (8, 16, 0.5), "restored YaRN from the checkpoint"),
        (YARN, "--finetune --rope-scaling-factor 16", (16, 16, 0.5), "factor 8; this job uses"),
        (YARN, "--rope-scaling-mscale 1", (8, 16, 1), "mscale 0.5; this job uses"),
        (YARN, "--rope-scaling-type none", None, "this job uses no YaRN"),
        (YARN, "--use-rope-scaling", None, "this job uses no YaRN"),
        ("", YARN, (8, 16, 0.5), "the checkpoint has no YaRN"),
        (OWN, OWN, None, None),
        (OWN, "", (4, 4096, 1), "restored YaRN from the checkpoint"),
    ],
)
def test_typed_flags_win_and_one_line_says_so(parse, caplog, saved, flags, numbers, line):
    parse(flags, parse(saved))
    found = yarn.of_options(options.state.options)
    assert (found and (found.factor, found.length, found.mscale)) == numbers
    said = [record.message for record in caplog.records if record.name == "mindspeed_rope"]
    assert [line in message for message in said] == ([True] if line else [])


def test_a_checkpoint_that_rotated_whole_heads_goes_on_doing_so(parse):
    flags = f"{YARN} --position-embedding-type yarn --rotary-percent 0.5"
    partial = parse(flags)
    assert parse(flags, partial).rotary_percent == 0.5
    del partial.yarn_percent_typed, partial.yarn_percent_applied  # As release 0.1.0 saved it.
    whole = parse(flags, partial)
    assert whole.rotary_percent == parse(flags, whole).rotary_percent == 1


def test_a_checkpoint_that_is_named_late_cannot_lose_its_yarn(parse, monkeypatch):
    saved = parse(YARN)
    monkeypatch.setattr("megatron.training.global_vars._GLOBAL_ARGS", parse(""))
    with pytest.raises(ParametersInvalid, match="Pass --rope-scaling-type yarn --yarn-scaling"):
        importlib.import_module("megatron.training.checkpointing").check_checkpoint_args(saved)
