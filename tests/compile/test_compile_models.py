"""Real model classes, built small: every site is found, and outputs and gradients are eager's."""

import diffusers
import pytest
import torch
import transformers
from diffusers.models.transformers.transformer_ltx import LTXVideoTransformerBlock

from tests.compile.compiling import assert_near, fused, matching
from tests.targets import counting

pytestmark = pytest.mark.slow

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 1}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        in_channels=4,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(9, (12, 3)),
        "txt_ids": torch.randint(9, (5, 3)),
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=16
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 2, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "timestep": torch.tensor([3, 500]),
    }


def cogvideox():
    model = diffusers.CogVideoXTransformer3DModel(
        **HEADS,
        in_channels=4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=8,
        use_rotary_positional_embeddings=True,
    )
    angles = torch.randn(12, 16)
    return model, {
        "hidden_states": torch.randn(2, 2, 4, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "timestep": torch.tensor([3, 500]),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, in_channels=16, out_channels=4, joint_attention_dim=8, axes_dims_rope=(4, 6, 6)
    )
    return model, {
        "hidden_states": torch.randn(2, 12, 16),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "timestep": torch.rand(2),
        "img_shapes": [(1, 3, 4)] * 2,
    }


def language_model(kind, **settings):
    def build():
        config = transformers.AutoConfig.for_model(
            kind,
            vocab_size=50,
            hidden_size=64,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=4,
            **settings,
        )
        inputs = {"input_ids": torch.randint(50, (2, 9)), "use_cache": False}
        return transformers.AutoModelForCausalLM.from_config(config), inputs

    return build


def ltx_block():
    """Hand-written RMSNorm, with a modulation and a gate for each token."""
    model = LTXVideoTransformerBlock(32, 2, 16, 32)
    angles = torch.randn(2, 12, 32)
    return model, {
        "hidden_states": torch.randn(2, 12, 32),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "temb": torch.randn(2, 12, 6 * 32),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


SMALL_HEADS = {"num_key_value_heads": 1, "head_dim": 16}
MODELS = {
    "flux": (flux, {"interleaved": 4, "qk_norm": 2, "adalayernorm": 6, "residual_norm": 2}),
    "wan": (wan, {"strided_writes": 2, "qk_norm": 2, "adalayernorm": 3, "residual_norm": 3}),
    "cogvideox": (cogvideox, {"interleaved": 2, "adalayernorm": 5, "residual_norm": 3}),
    "qwen-image": (qwen_image, {"complex": 4, "qk_norm": 4, "adalayernorm": 5, "residual_norm": 3}),
    "ltx": (ltx_block, {"interleaved": 2, "qk_norm": 2, "adarmsnorm": 2, "residual_norm": 1}),
    "llama": (language_model("llama", num_key_value_heads=2), {"half": 2}),
    "qwen3": (language_model("qwen3", **SMALL_HEADS), {"half": 2, "qk_norm": 2}),
    "gemma3": (language_model("gemma3_text", **SMALL_HEADS), {"half": 2, "qk_norm": 2}),
    "gpt-neox": (language_model("gpt_neox"), {"half": 2}),
}


def launches(counts):
    """A norm before a rotation, and a sum before a modulated norm, share its launch."""
    return sum(count for name, count in counts.items() if name not in ("qk_norm", "residual_norm"))


def step(run, model, inputs):
    y = run(**inputs)[0]
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    found = torch.autograd.grad(y, list(model.parameters()), grad, allow_unused=True)
    return y, torch.cat([g.flatten() for g in found if g is not None])


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    build, expected = MODELS[name]
    model, inputs = build()
    with matching() as found, counting() as calls:
        options = {"mindspeed_rope.adarmsnorm": True}  # Inputs this small are left to Inductor.
        actual = step(fused(model, options, fullgraph=True), model, inputs)
    assert found == expected
    assert calls["numba"] >= launches(expected) + 2
    for ours, eager in zip(actual, step(model, model, inputs), strict=True):
        assert_near(ours, eager, 1e-5)


@pytest.mark.parametrize("name, kernels", [("wan", 5), ("qwen3", 1), ("gemma3", 1)])
def test_inference_in_bf16(name, kernels):
    build, expected = MODELS[name]
    model, inputs = build()
    model = model.bfloat16().eval()
    inputs = {
        key: t.bfloat16() if torch.is_tensor(t) and t.is_floating_point() else t
        for key, t in inputs.items()
    }
    with torch.inference_mode(), matching() as found, counting() as calls:
        actual, eager = fused(model, fullgraph=True)(**inputs)[0], model(**inputs)[0]
    assert found == expected
    assert calls == {"numba": kernels}
    assert actual.dtype == torch.bfloat16
    assert_near(actual, eager, 0.03)


def test_dynamic_shapes_under_autocast():
    model, inputs = MODELS["qwen3"][0]()
    compiled = fused(model, dynamic=True, fullgraph=True)
    with matching() as found:
        for tokens in (9, 21):
            inputs["input_ids"] = torch.randint(50, (2, tokens))
            with torch.autocast("cpu", torch.bfloat16):
                actual, expected = step(compiled, model, inputs), step(model, model, inputs)
            for ours, eager in zip(actual, expected, strict=True):
                assert_near(ours, eager, 0.03)
    assert found == {"half": 2}
