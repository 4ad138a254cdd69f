"""Every model that can be built tiny comes out fused and the same, or untouched with a reason."""

import pytest
import torch

from tests.models import tiny_diffusion, tiny_text
from tests.models.comparing import patch_and_compare
from tests.targets import TARGETS, running_on

NOT_BUILT = {
    "dots3_note": "its text model is walked as dots3_note_text",
    "gemma3n": "it needs timm; its text model is walked as gemma3n_text",
    "gemma4_assistant": "it drafts from another model's cache",
    "gemma4_unified_assistant": "it drafts from another model's cache",
    "musicgen": "its decoder takes audio codes",
    "musicgen_melody": "its decoder takes audio codes",
    "reformer": "it has no gradients in eval mode",
    "AnyFlowFARTransformer3DModel": "flex attention has no backward on a CPU",
    "Kandinsky6SRTransformer3DModel": "flex attention has no backward on a CPU",
    "Cosmos3OmniTransformer": "only its pipeline can make its inputs",
    "KandinskyS2VTransformer3DModel": "only its pipeline can make its inputs",
    "RFD4ProteinaTransformer": "only its pipeline can make its inputs",
    "WanAnimate2Transformer3DModel": "only its pipeline can make its inputs",
}

# Launches of one forward pass, for two text layers or one block of each kind.
TEXT = {
    "llama": {"RoPE": 2, "norm": 5},
    "qwen3": {"RoPE": 2, "QK norm": 2, "norm": 5},
    "gemma3_text": {"RoPE": 2, "QK norm": 2, "norm": 9},
    "olmo2": {"RoPE": 2, "QK norm": 2, "norm": 5},
    "deepseek_v3": {"RoPE": 2, "norm": 9},
    "glm4": {"RoPE": 2, "norm": 9},
    "gptj": {"RoPE": 2},
    "gpt2": {},
}
DIFFUSION = {
    "FluxTransformer2DModel": {"RoPE": 3, "QK norm": 3, "norm": 6, "modulation": 6, "residual": 5},
    "WanTransformer3DModel": {"RoPE": 1, "QK norm": 1, "norm": 6, "modulation": 3, "residual": 2},
    "QwenImageTransformer2DModel": (
        {"RoPE": 2, "QK norm": 2, "norm": 6, "modulation": 5, "residual": 4}
    ),
}


def build(name, **fields):
    torch.manual_seed(0)
    if name in tiny_text.MODEL_TYPES:
        return tiny_text.text_model(name, **fields), tiny_text.text_inputs()
    model = tiny_diffusion.diffusion_model(name, **fields)
    return model, tiny_diffusion.diffusion_inputs(model)


def check(model, inputs, **options):
    report, counts = patch_and_compare(model, inputs, **options)
    assert report.fused or (report.left and not counts)
    assert all(report.left.values())
    assert not counts["RoPE"] or any("RoPE" in kinds for kinds in report.fused.values())
    return counts


@pytest.mark.parametrize(("name", "expected"), (TEXT | DIFFUSION).items(), ids=[*TEXT, *DIFFUSION])
def test_a_sample_is_fused_in_full(name, expected):
    assert check(*build(name, **{"num_hidden_layers": 2} if name in TEXT else {})) == expected


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", *DIFFUSION])
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.slow
def test_low_precision_keeps_dtypes_and_values(name, autocast):
    model, inputs = build(name, **{"num_hidden_layers": 2} if name in TEXT else {})
    if not autocast:
        model = model.bfloat16()
        wide = [key for key, x in inputs.items() if "hidden" in key or "pooled" in key]
        inputs |= {key: inputs[key].bfloat16() for key in wide if inputs[key].is_floating_point()}
    with torch.autocast("cpu", enabled=autocast):
        counts = check(model, inputs, tolerance=0.1)
    assert counts["QK norm"] == (TEXT | DIFFUSION)[name]["QK norm"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "WanTransformer3DModel"])
@pytest.mark.parametrize("target", [t for t in TARGETS if t.backend == "triton"], ids=str)
def test_on_tritons_kernels(name, target):
    model, inputs = build(name, **{"num_hidden_layers": 1} if name in TEXT else {})
    model.to(target.device)
    inputs = {key: x.to(target.device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    with running_on(target):
        assert check(model, inputs, backend="triton")["QK norm"] == 1


def walk(names):
    for name in names:
        if name not in NOT_BUILT:
            try:
                model, inputs = build(name)
                yield name, model, check(model, inputs)
            except Exception as error:
                raise AssertionError(name) from error


@pytest.mark.slow
def test_every_causal_text_model():
    found = [
        (name, tiny_text.uses_rope(m), counts) for name, m, counts in walk(tiny_text.MODEL_TYPES)
    ]
    rotary = {name: counts["RoPE"] > 0 for name, uses_rope, counts in found if uses_rope}
    missed = [name for name, fused in rotary.items() if not fused]
    print(f"{len(found)} of {len(tiny_text.MODEL_TYPES)} built, {len(rotary)} with RoPE; {missed=}")
    assert len(rotary) > 100
    assert len(missed) <= 0.05 * len(rotary), missed


@pytest.mark.slow
def test_every_diffusion_transformer():
    found = [counts for _, _, counts in walk(tiny_diffusion.CLASS_NAMES)]
    fused, rotated = sum(map(bool, found)), sum(counts["RoPE"] > 0 for counts in found)
    print(f"{len(found)} of {len(tiny_diffusion.CLASS_NAMES)} built, {fused=}, {rotated=}")
    assert fused >= 0.8 * len(found) and rotated >= 0.5 * len(found)
