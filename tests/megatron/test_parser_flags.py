"""Our flags in Megatron's own parser."""

import importlib
import inspect
import re
import sys

import pytest

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from mindspeed_rope.megatron import options, releases, workers, yarn
from mindspeed_rope.runtime.settings import current
from tests.megatron.megatron_calls import DEVICE, since

pytestmark = pytest.mark.skipif(not releases.has_trainer(), reason="this wheel has no trainer")

MODEL = """--num-layers 1 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --micro-batch-size 1 --position-embedding-type rope"""
YARN = """--rope-scaling-type yarn --yarn-scaling-factor 4
    --rope-scaling-original-max-position-embeddings 8"""


@pytest.fixture
def parse(monkeypatch):
    def parse(flags, provider=None, **keywords):
        mindspeed_rope.patch_all(**keywords)
        arguments = importlib.import_module("megatron.training.arguments")
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *f"{MODEL} {flags}".split()])
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        return arguments.validate_args(arguments.parse_args(provider))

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
    assert (args.rope_backend, args.rope_rounding) == (current().backend, current().rounding)
    assert (current().backend, current().rounding) == ("torch", "eager")
    mindspeed_rope.patch_all()
    assert (current().backend, options.state.options.yarn_scaling_factor) == ("torch", 4)
    mindspeed_rope.unpatch_all()
    assert (current().backend, options.state.options) == ("auto", options.Options())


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
        (f"{YARN} --rope-scaling-factor 8", "rope_scaling_factor=8.0 contradicts"),
        ("--beta-fast 16", "--beta-fast needs --rope-scaling-type yarn"),
        ("--use-glm-rope", "--use-glm-rope .* --rotary-interleaved"),
        ("--rope-scaling-type longrope --long-factor 1,2", "longrope .* no LongRoPE"),
        ("--rope-scaling-type llama3 --low-freq-factor 2", "--use-rope-scaling.* always 1"),
    ],
)
def test_bad_combinations_are_named(parse, flags, message):
    with pytest.raises(ParametersInvalid, match=message):
        parse(flags)


def test_mindspeed_llms_spelling_of_yarn(parse):
    parse(
        """--rope-scaling-type yarn --rope-scaling-factor 40 --beta-fast 16 --beta-slow 2
        --rope-scaling-original-max-position-embeddings 32"""
    )
    assert yarn.of_config(samples.config()) == (40, 32, 16, 2, 1, 0, True)


def test_llama3_gets_its_factor_even_from_a_script_that_drops_it(parse):
    args = parse(
        """--rope-scaling-type llama3 --rope-scaling-factor 32 --low-freq-factor 1.0
        --high-freq-factor 4.0 --original-max-position-embeddings 8192"""
    )
    model = samples.gpt(samples.config(num_layers=1), DEVICE, rope_scaling=args.use_rope_scaling)
    assert model.rotary_pos_emb.inv_freq[-1].item() == pytest.approx(1e4 ** (-14 / 16) / 32)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--rope-scaling-factor 4 --mscale 2 --rotary-base 10000", "rope-scaling-factor mscale"),
        (
            "--multi-latent-attention --rotary-percent 0.5 --use-rope-scaling",
            "rotary-percent use-rope-scaling",
        ),
        (
            "--position-embedding-type none --rotary-base 5 --rope-backend torch",
            "rotary-base rope-backend",
        ),
    ],
)
def test_a_flag_that_the_model_does_not_read_is_named(parse, caplog, flags, named):
    parse(flags)
    assert set(re.findall(r"--(\S+) has no effect", caplog.text)) == set(named.split())


def test_a_flag_that_the_script_does_not_pass_on_is_named(parse, caplog):
    parse("--rotary-base 500 --rotary-percent 0.5")
    samples.gpt(samples.config(num_layers=1), DEVICE, rotary_percent=0.5)
    assert re.findall(r"--(\S+) has no effect: GPTModel", caplog.text) == ["rotary-base"]


def test_a_script_may_declare_the_same_flags(parse):
    def provider(parser):
        parser.add_argument_group("mine").add_argument("--rope-theta", type=float)
        parser.add_argument("--use-fused-rotary-pos-emb", action="store_true")
        return parser

    assert parse("--rope-theta 5 --use-fused-rotary-pos-emb", provider).rope_theta == 5
    assert options.state.options.use_fused_rotary_pos_emb


@pytest.mark.parametrize("flags", [f"{YARN} --rope-rounding eager", "--rope-scaling-type llama3"])
def test_a_workers_hook_takes_the_flags_that_its_driver_parsed(parse, flags):
    args, expected = parse(f"{flags} --use-fused-rotary-pos-emb"), options.state.options
    mindspeed_rope.unpatch_all()
    workers.setup(args)
    assert options.state.options == expected != options.Options()
