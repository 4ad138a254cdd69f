"""Beside stand-ins for MindSpeed and MindSpeed-LLM, which are installed from source."""

import ast
import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from mindspeed_rope.megatron import mindspeed as support
from mindspeed_rope.megatron import replacements

SITE = Path(__file__).with_name("ascend_adaptors")
MINDSPEED, LLM = "mindspeed.megatron_adaptor", "mindspeed_llm"
MODEL = """--num-layers 1 --hidden-size 64 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 32 --micro-batch-size 1 --position-embedding-type rope"""
FUSED = "--use-fused-rotary-pos-emb"
LENGTH = "--rope-scaling-original-max-position-embeddings 8"
YARN = f"--rope-scaling-type yarn {LENGTH} --rope-scaling-factor 4"
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def megatron():
    with samples.model_support():
        importlib.import_module("megatron.training")
        yield


def stand_in_digest(function, digest=replacements.digest):
    """Pass the stand-ins off as the versions that they imitate."""
    return {
        ("mindspeed", "apply_rotary_pos_emb"): min(support.DISPATCHERS),
        ("mindspeed", "apply_rotary_pos_emb_bshd"): "75d05c7d96260332",
        ("mindspeed_llm", "apply_rotary_pos_emb_bshd"): "b28b300c107913f7",
    }.get((function.__globals__["__name__"].split(".")[0], function.__name__)) or digest(function)


@contextlib.contextmanager
def job(adaptor, order, flags, known=True, **keywords):
    """Load `adaptor`, with patch_all() "before" or "after" it or not at all; parse the flags."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("sys.path", [str(SITE), *sys.path]))
        stack.enter_context(mock.patch("sys.argv", ["x", *f"{MODEL} {flags}".split()]))
        stack.enter_context(mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"))
        if known:
            stack.enter_context(mock.patch.object(replacements, "digest", stand_in_digest))
        steps = {None: [adaptor or "ours"], "before": ["ours", adaptor], "after": [adaptor, "ours"]}
        for step in steps[order]:
            if step == "ours":
                mindspeed_rope.patch_all(**keywords)
                stack.callback(mindspeed_rope.unpatch_all)
            else:
                importlib.import_module(adaptor)
                stack.callback(unload)
        arguments = importlib.import_module("megatron.training.arguments")
        arguments.validate_args(arguments.parse_args())
        yield


def unload():
    for holder, name, old in reversed(sys.modules["mindspeed"].changes):
        setattr(holder, name, old)
    for name in list(sys.modules):
        if name.split(".")[0] in ("mindspeed", "mindspeed_llm"):
            del sys.modules[name]


def train(**fields):
    """Two steps' losses, our kernel calls, and MindSpeed's."""
    before = sum(mindspeed_rope.call_counts().values())
    model = samples.gpt(samples.config(num_layers=1, init_method_std=0.2, **fields), CPU)
    losses = samples.train(model, samples.batch(16, 1, CPU), 2)
    operator = sys.modules.get("mindspeed.ops.npu_rotary_position_embedding")
    ours = sum(mindspeed_rope.call_counts().values()) - before
    return pytest.approx(losses, abs=1e-5), ours, len(operator.launches) if operator else 0


@pytest.mark.parametrize(
    ("adaptor", "flags", "known"),
    [
        (MINDSPEED, "", True),
        (MINDSPEED, "", False),
        (LLM, YARN, True),
        (LLM, YARN, False),
        (LLM, f"--rope-scaling-type longrope {LENGTH}", True),
        (LLM, f"--rope-scaling-type longrope {LENGTH} --long-mscale 1.5 --short-mscale 1.1", True),
        (LLM, "--use-glm-rope", True),
    ],
)
def test_our_kernels_give_their_losses_in_either_order(adaptor, flags, known):
    with job(adaptor, None, f"{FUSED} {flags}"):
        expected, ours, _ = train()
    assert ours == 0
    for order in ("before", "after"):
        with job(adaptor, order, f"{FUSED} {flags}", known):
            assert train() == (expected.expected, 8, 0)
            on_top = {line.by.split(".")[0] for line in mindspeed_rope.megatron.manager().report()}
            assert on_top <= {"", "mindspeed", "mindspeed_llm"}


@pytest.mark.parametrize("order", ["before", "after"])
def test_our_yarn_is_applied_once_and_to_its_own_model(order):
    with job(None, None, ""):
        plain = train()[0]
    with job(None, None, YARN):
        stretched = train()[0]
    with job(MINDSPEED, order, YARN):
        assert train()[0] == stretched.expected != plain
        config = samples.config(num_layers=1, init_method_std=0.2)
        config.yarn_rotary_scaling_factor = 1
        assert samples.train(samples.gpt(config, CPU), samples.batch(16, 1, CPU), 2) == plain


def test_mindspeed_llm_takes_our_spelling_and_keywords():
    with job(LLM, None, YARN):
        expected = train()[0].expected
    with job(LLM, "after", f"--rope-scaling-type yarn {LENGTH} --yarn-scaling-factor 4"):
        assert train()[0] == expected
    keywords = {"rope_scaling_type": "yarn", "rope_scaling_original_max_position_embeddings": 8}
    with job(LLM, "before", "", use_fused_rotary_pos_emb=True, **keywords):
        assert train() == (expected, 8, 0)
    with (
        pytest.raises(ParametersInvalid, match=r"--yarn-scaling-factor is 2; .* which is 4"),
        job(LLM, "after", f"--rope-scaling-type yarn {LENGTH} --yarn-scaling-factor 2"),
    ):
        pass


def test_mindspeed_llm_never_resumes_a_checkpoint_as_another_model(monkeypatch, caplog):
    with job(LLM, "after", f"{YARN} --beta-fast 2 --rope-scaling-mscale 0.5"):
        saved, expected = sys.modules["mindspeed.args_utils"].parsed, train()[0].expected

    def load(*_, **__):
        importlib.import_module("megatron.training").get_args()  # As its wrapper for LoRA does.
        return {"args": saved, "iteration": 1}, "", 0, 0

    monkeypatch.setattr("megatron.training.checkpointing._load_base_checkpoint", load)
    for flags in ("--finetune", YARN):
        with job(LLM, "before", f"--load somewhere {flags}"):
            assert train()[0] == expected
    assert caplog.text.count("restored YaRN from the checkpoint") == 2
    longer = "--load somewhere --max-position-embeddings 64"
    with (
        pytest.raises(ParametersInvalid, match="checkpoint's YaRN factor is 4"),
        job(LLM, "after", longer),
    ):
        pass
    with job(LLM, "after", f"{longer} {LENGTH}"):
        assert "factor 4; this job uses --yarn-scaling-factor 8" in caplog.text


@pytest.mark.parametrize(("mla", "width"), [(False, 8), (True, 16), (True, 8)])
def test_a_packed_call_keeps_mindspeeds_meaning(mla, width):
    x, angles = torch.randn(10, 2, 16), torch.randn(6, 1, 1, width)

    def call():
        config = samples.config(apply_rope_fusion=False)
        config.multi_latent_attention = mla
        before = sum(mindspeed_rope.call_counts().values())
        rope = importlib.import_module("megatron.core.models.common.embeddings")
        y = rope.apply_rotary_pos_emb(x, angles, config, torch.tensor([0, 4, 10]), mscale=1.2)
        return y, sum(mindspeed_rope.call_counts().values()) - before

    with job(MINDSPEED, None, FUSED):
        expected, _ = call()
    with job(MINDSPEED, "after", FUSED):
        found, launches = call()
    torch.testing.assert_close(found, expected)
    assert launches == (2 if mla and width < 16 else 1)


@pytest.mark.slow
def test_patch_all_lets_mindspeed_come_before_megatron():
    code = f"""
import sys; sys.path.insert(0, {str(SITE)!r})
import mindspeed_rope
mindspeed_rope.patch_all()
import mindspeed.megatron_adaptor as adaptor
states = {{p.state for p in mindspeed_rope.megatron.manager().report() if "mindspeed." in p.target}}
print([adaptor.came_before_megatron, sorted(states)])
"""
    last_line = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    assert ast.literal_eval(last_line) == [True, ["applied", "not needed"]]
