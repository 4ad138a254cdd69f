"""Our flags in Megatron's own parser."""

import importlib
import inspect
import sys

import pytest

import mindspeed_rope
from mindspeed_rope import ParametersInvalid
from mindspeed_rope.megatron import options, releases
from mindspeed_rope.ops.settings import current
from tests.megatron.megatron_calls import since

pytestmark = pytest.mark.skipif(not releases.has_trainer(), reason="this wheel has no trainer")

MODEL = """--num-layers 1 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --micro-batch-size 1 --position-embedding-type rope"""
YARN = """--rope-scaling-type yarn --yarn-scaling-factor 4
    --rope-scaling-original-max-position-embeddings 8"""


@pytest.fixture
def parse(monkeypatch):
    def parse(flags, **keywords):
        mindspeed_rope.patch_all(**keywords)
        arguments = importlib.import_module("megatron.training.arguments")
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *f"{MODEL} {flags}".split()])
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        return arguments.validate_args(arguments.parse_args())

    return parse


def test_each_flag_is_a_keyword_with_the_same_default(parse):
    args = parse("")
    keywords = inspect.signature(mindspeed_rope.patch_all).parameters
    parsed = {name: getattr(args, dest) for name, dest in options.DESTS.items()}
    defaults = {name: keyword.default for name, keyword in keywords.items()}
    assert parsed == defaults | {"backend": "auto", "rounding": "once"}
    assert list(parsed.values())[-7:] == [None, 1.0, 32, 1, 1.0, 0.0, None]


def test_flags_beat_keywords_and_outlast_another_patch_all(parse):
    args = parse(f"--rope-backend torch {YARN}", backend="numba", rounding="eager")
    assert (args.rope_backend, args.rope_rounding) == (current.backend, current.rounding)
    assert (current.backend, current.rounding) == ("torch", "eager")
    mindspeed_rope.patch_all()
    assert (current.backend, options.state.options.yarn_scaling_factor) == ("torch", 4)
    mindspeed_rope.unpatch_all()
    assert (current.backend, options.state.options) == ("auto", options.Options())


def test_the_flag_fuses_even_beside_no_rope_fusion(parse):
    assert not parse("--use-fused-rotary-pos-emb --no-rope-fusion").apply_rope_fusion
    assert options.state.options.use_fused_rotary_pos_emb


def test_yarn_fills_mlas_arguments(parse):
    args = parse(f"--multi-latent-attention {YARN} --rope-scaling-mscale-all-dim 1")
    assert (args.rope_type, args.rotary_scaling_factor, args.mscale_all_dim) == ("yarn", 4, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use-fused-rotary-pos-emb --position-embedding-type none", "type is none.*rotary"),
        (f"{YARN} --position-embedding-type learned_absolute", "--rope-scaling-type needs"),
        ("--use-fused-mla-rope", "needs --multi-latent-attention"),
        (
            f"{YARN} --multi-latent-attention --use-rope-scaling",
            "use_rope_scaling=True contradicts",
        ),
        pytest.param(
            f"{YARN} --no-yarn-correction-range-round-to-int", "int=False contra", marks=since(21)
        ),
        ("--rope-scaling-type yarn", "original-max-position-embeddings is None"),
        (f"{YARN} --multi-latent-attention --rotary-scaling-factor 8", "factor=8.0 contradicts"),
        (f"{YARN} --multi-latent-attention --rope-type rope", "rope-type='rope' contradicts"),
    ],
)
def test_bad_combinations_are_named(parse, flags, message):
    with pytest.raises(ParametersInvalid, match=message):
        parse(flags)


def test_a_checkpoints_arguments_bring_yarn_back(parse, monkeypatch):
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    saved = {"args": parse(YARN), "iteration": 1}
    mindspeed_rope.unpatch_all()
    args = parse("--load somewhere")
    monkeypatch.setattr(checkpointing, "_load_base_checkpoint", lambda *_, **__: (saved, "", 0, 0))
    checkpointing.load_args_from_checkpoint(args)
    assert (args.rope_scaling_type, args.yarn_scaling_factor) == ("yarn", 4)
