"""The tables of Megatron's embeddings: every option counts, and caches are fresh and shared."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from megatron.core.models.common import embeddings
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding, rope_utils
from megatron.core.transformer.module import MegatronModule

import mindspeed_rope
from mindspeed_rope import samples
from tests.megatron.megatron_calls import DEVICE, apply, since

YARN = {"scaling_factor": 4.0, "original_max_position_embeddings": 8}


@pytest.fixture(autouse=True)
def fused():
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)


def test_yarn_takes_partial_rotary_and_interpolation():
    found, scale = YarnRotaryEmbedding(32, 0.5, seq_len_interpolation_factor=2, **YARN)(6)
    mindspeed_rope.unpatch_all()
    expected, stock_scale = YarnRotaryEmbedding(16, **YARN)(6)
    torch.testing.assert_close((found, scale), (expected / 2, stock_scale))


def test_without_fusion_or_yarn_flags_the_tables_are_stocks():
    mindspeed_rope.patch_all()
    found = YarnRotaryEmbedding(32, 0.5, seq_len_interpolation_factor=2, **YARN)(6)[0]
    mindspeed_rope.unpatch_all()
    assert found.equal(YarnRotaryEmbedding(32, 0.5, seq_len_interpolation_factor=2, **YARN)(6)[0])


@pytest.mark.parametrize("interpolation", [None, 2])
def test_yarns_decoding_tables_give_the_dispatchers_values(interpolation):
    embedding = YarnRotaryEmbedding(16, seq_len_interpolation_factor=interpolation, **YARN)
    x, (angles, scale) = torch.randn(5, 1, 2, 16, device=DEVICE), embedding(5)
    y = rope_utils.apply_rotary_pos_emb_with_cos_sin(x, *embedding.get_cos_sin(5))
    torch.testing.assert_close(y, apply(x, angles, False, mscale=scale))


@since(16)
def test_yarn_interleaves():
    halves = YarnRotaryEmbedding(16, **YARN)(5)[0]
    pairs = YarnRotaryEmbedding(16, rotary_interleaved=True, **YARN)(5)[0]
    assert torch.cat((pairs[..., ::2], pairs[..., 1::2]), -1).equal(halves)


def test_mrope_interleaves_and_leaves_its_positions_alone():
    embedding = embeddings.MultimodalRotaryEmbedding(12, 1.0, True, seq_len_interpolation_factor=2)
    positions = torch.rand(3, 2, 5, device=DEVICE)
    angles = embedding(positions, [1, 2, 3])
    by_pair = positions[[0, 1, 1, 2, 2, 2]].permute(2, 1, 0) / 2 * embedding.inv_freq
    torch.testing.assert_close(angles, by_pair.repeat_interleave(2, -1)[:, :, None])


def test_a_hybrid_models_table_has_its_configs_pairing():
    class MambaModel(MegatronModule):  # The real one needs CUDA kernels, and makes this call.
        def __init__(self, config):
            super().__init__(config)
            self.rotary_pos_emb = RotaryEmbedding(kv_channels=16, rotary_percent=1.0)

    angles = MambaModel(samples.config(rotary_interleaved=True)).rotary_pos_emb(5)
    assert angles[..., ::2].equal(angles[..., 1::2])


@since(21)
@pytest.mark.parametrize("name", ["QwenVL2DRotaryEmbedding", "Kimi2DRotaryEmbedding"])
def test_a_vision_table_survives_a_cast_and_to_empty(name):
    from megatron.core.models.vision import vit_model

    patches = torch.arange(9, device=DEVICE)
    embedding = getattr(vit_model, name)(16, 9).bfloat16().to_empty(device=DEVICE)
    mindspeed_rope.unpatch_all()
    assert embedding(patches, patches).equal(getattr(vit_model, name)(16, 9)(patches, patches))


@since(15)
def test_dynamic_batching_gets_the_scale_of_megatrons_own_yarn():
    from megatron.core.inference.contexts import DynamicInferenceContext

    config, key = samples.config(), torch.ones(1, 1, 1, 16, device=DEVICE)
    config.yarn_rotary_scaling_factor, config.yarn_mscale, config.yarn_mscale_all_dim = 4, 1, 0
    context = SimpleNamespace(
        padded_active_token_count=1,
        token_to_position_in_request=torch.tensor([0]),
        is_decode_only=lambda: True,
    )
    context.gpu_view = context
    y = DynamicInferenceContext.apply_rotary_emb_key(context, key, 0 * key, config, None)
    torch.testing.assert_close(y, key * 1.138629)


def test_a_table_follows_its_embeddings_frequencies_and_no_others():
    first, second = RotaryEmbedding(16, 1.0), RotaryEmbedding(16, 1.0)
    plain = first(5)
    assert second(5) is plain
    first.inv_freq /= 2
    assert first(5).equal(plain / 2)
    first.inv_freq = first.inv_freq / 2
    assert first(5).equal(plain / 4)
    first.seq_len_interpolation_factor = 2
    assert first(5).equal(plain / 8)
    assert second(5).equal(
        RotaryEmbedding(16, 1.0).get_freqs_non_repeated(5).repeat(1, 2)[:, None, None]
    )


def test_a_table_from_inference_serves_training():
    embedding, x = RotaryEmbedding(16, 1.0), torch.randn(7, 1, 2, 16, device=DEVICE)
    with torch.inference_mode():
        embedding(7)
    apply(x.requires_grad_(), embedding(7), True).square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


@since(13)
def test_fused_mla_survives_to_empty_and_a_cast():
    mindspeed_rope.patch_all(use_fused_mla_rope=True)
    model = samples.gpt(samples.config(mla=True, init_method_std=0.2), DEVICE)
    arguments, weights = samples.batch(16, 1, DEVICE), [p.clone() for p in model.parameters()]
    expected = model(**arguments)

    def poison():
        for buffer in model.to_empty(device=DEVICE).buffers():
            buffer.fill_(torch.nan)

    for disturb in (lambda: model.bfloat16().float(), poison):
        disturb()
        for parameter, weight in zip(model.parameters(), weights, strict=True):
            parameter.data.copy_(weight)
        assert model(**arguments).equal(expected)


@pytest.mark.parametrize(
    "method", ["__call__", pytest.param("get_cached_cos_sin", marks=since(13))]
)
def test_forty_mla_layers_build_their_tables_once(monkeypatch, method):
    layers = [YarnRotaryEmbedding(16, **YARN) for _ in range(40)]
    built, outer = [], torch.outer
    monkeypatch.setattr(torch, "outer", lambda *args: built.append(len(args[0])) or outer(*args))
    for length in (24, 24, 40, 40):
        for layer in layers:
            getattr(layer, method)(length)
    assert built == [24, 40]


@since(20)
def test_cached_cos_and_sin_have_the_flags_scale():
    mindspeed_rope.patch_all(
        rope_scaling_type="yarn",
        yarn_scaling_factor=4,
        rope_scaling_original_max_position_embeddings=8,
    )
    found = RotaryEmbedding(16, 1.0).get_cached_cos_sin(6)
    torch.testing.assert_close(found, YarnRotaryEmbedding(16, **YARN).get_cached_cos_sin(6))


def test_sharing_reads_no_frequency_and_is_off_unless_asked_for(monkeypatch):
    first, second, third = (RotaryEmbedding(16, 1.0) for _ in range(3))
    with monkeypatch.context() as patch:
        for name in ("tolist", "item", "cpu", "equal", "numpy", "__bool__", "__float__"):
            patch.setattr(torch.Tensor, name, None)
        plain = first(5)
        assert second(5) is plain
    first.inv_freq.data = first.inv_freq / 2
    third.inv_freq.mul_(2)
    assert first(5).equal(plain / 2) and second(5).equal(plain) and third(5).equal(plain * 2)
    mindspeed_rope.patch_all()
    assert RotaryEmbedding(16, 1.0)(5) is not RotaryEmbedding(16, 1.0)(5)


@since(13)
def test_cos_and_sin_from_a_graph_capture_are_kept_for_it_alone(monkeypatch):
    first, second = (YarnRotaryEmbedding(20, **YARN) for _ in range(2))  # No other test's tables.
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        captured = weakref.ref(first.get_cached_cos_sin(24)[0]._base)
    later = second.get_cached_cos_sin(24)[0]
    assert later.data_ptr() != captured().data_ptr()
    first.get_cached_cos_sin(48)
    assert captured().equal(later)
