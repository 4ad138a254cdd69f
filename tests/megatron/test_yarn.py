"""`rope_scaling_type="yarn"`: its frequencies, its scale, and its fit with Megatron's own YaRN."""

import dataclasses
import pickle

import pytest
import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, rope_utils
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import MLATransformerConfig

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from tests.megatron.megatron_calls import DEVICE, RELEASE, apply, since


def with_yarn(factor=32.0, length=4096, fused=True, **keywords):
    mindspeed_rope.patch_all(
        use_fused_rotary_pos_emb=fused,
        rope_scaling_type="yarn",
        yarn_scaling_factor=factor,
        rope_scaling_original_max_position_embeddings=length,
        **{f"rope_scaling_{name}": value for name, value in keywords.items()},
    )


@pytest.mark.parametrize(
    ("head", "part", "base", "factor", "length", "keywords"),
    [
        (128, 1.0, 1e4, 4.0, 4096, {}),
        (64, 1.0, 1.5e5, 32.0, 4096, {"beta_fast": 16, "beta_slow": 2}),
        (128, 0.5, 1e6, 4.0, 32768, {}),
        (64, 1.0, 1e4, 40.0, 64, {"mscale": 0.9, "mscale_all_dim": 0.707}),
    ],
)
def test_frequencies_and_scale_match_transformers(head, part, base, factor, length, keywords):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = {"rope_type": "yarn", "rope_theta": base, "factor": factor, **keywords}
    parameters |= {"original_max_position_embeddings": length, "partial_rotary_factor": part}
    config = transformers.LlamaConfig(
        head_dim=head, max_position_embeddings=int(length * factor), rope_parameters=parameters
    )
    inv_freq, scale = ROPE_INIT_FUNCTIONS["yarn"](config)

    with_yarn(factor, length, fused=False, **keywords)
    embedding = RotaryEmbedding(head, part, rotary_base=base)
    freqs = embedding(2)
    torch.testing.assert_close(freqs[1, 0, 0].cpu(), inv_freq.repeat(2), rtol=1e-6, atol=0)
    y = apply(torch.ones(2, 1, 1, head, device=DEVICE), freqs, False)
    assert y[0, 0, 0, 0].item() == pytest.approx(scale)
    assert embedding.get_cos_sin(2)[0][0, 0].item() == pytest.approx(scale)

    if RELEASE >= 15:  # The same from the position type, whose embedding drops `rotary_percent`.
        config = samples.config(num_layers=1, kv_channels=head)
        options = {"position_embedding_type": "yarn", "rotary_percent": part, "rotary_base": base}
        own_freqs, own_scale = samples.gpt(config, DEVICE, **options).rotary_pos_emb(2)
        torch.testing.assert_close(own_freqs, freqs, rtol=1e-6, atol=0)
        assert own_scale == pytest.approx(scale)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("cu", [None, [0, 1]], ids=["sbhd", "thd"])
@pytest.mark.parametrize("given", [1.0, 1.3465735902799727], ids=["left to us", "passed too"])
def test_the_scale_is_applied_once_and_to_rotated_channels_only(fused, cu, given):
    with_yarn(fused=fused)
    x = torch.ones((1, 1, 128) if cu else (1, 1, 1, 128), device=DEVICE)
    y = apply(x, torch.zeros(1, 1, 1, 64, device=DEVICE), False, cu=cu, mscale=given).flatten()
    assert y[:64].tolist() == pytest.approx([1.34657] * 64, abs=1e-5)
    assert y[64:].eq(1).all()


@pytest.mark.parametrize(
    ("all_dim", "amplitude", "softmax_scale"), [(1.0, 1.0, 0.135234), (0.0, 1.36889, 0.072169)]
)
def test_mlas_two_scales(all_dim, amplitude, softmax_scale):
    with_yarn(40.0, 1024, mscale_all_dim=all_dim)
    config = samples.config(mla=True, qk_head_dim=128, qk_pos_emb_head_dim=64)
    layer = samples.gpt(config, DEVICE).decoder.layers[0].self_attention
    freqs, mscale = layer.rotary_pos_emb(1)
    y = rope_utils.apply_rotary_pos_emb(torch.ones_like(freqs), freqs, config, mscale=mscale)
    assert y.flatten().tolist() == pytest.approx([amplitude] * 64, abs=1e-5)
    assert layer.rotary_pos_emb.original_max_position_embeddings == 1024
    # Before 0.14, Megatron takes the softmax scale from mscale rather than from mscale_all_dim.
    assert layer.softmax_scale == pytest.approx(softmax_scale if RELEASE >= 14 else 0.135234, 1e-5)


@since(15)
@pytest.mark.parametrize("position_type", ["rope", "yarn"])
def test_a_model_equals_one_with_megatrons_own_yarn(position_type):
    def losses(config, position_type):
        model = samples.gpt(config, DEVICE, position_embedding_type=position_type)
        return samples.train(model, samples.batch(32, 2, DEVICE), 2)

    own, plain = (samples.config(init_method_std=0.2) for _ in range(2))
    own.yarn_rotary_scaling_factor, own.yarn_original_max_position_embeddings = 4.0, 64
    own.yarn_beta_fast, own.yarn_beta_slow, own.yarn_correction_range_round_to_int = 32, 1, True
    own.yarn_mscale, own.yarn_mscale_all_dim = 1.0, 0.0
    expected = losses(own, "yarn")
    assert losses(plain, "rope") != pytest.approx(expected, abs=1e-3)
    with_yarn(4.0, 64)
    found = losses(samples.config(init_method_std=0.2), position_type)
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"yarn_scaling_factor": 4}, "--yarn-scaling-factor needs --rope-scaling-type yarn"),
        ({"rope_scaling_type": "ntk"}, "rope_scaling_type is 'ntk'"),
        ({"rope_scaling_type": "yarn"}, "--rope-scaling-original-max-position-embeddings is None"),
    ],
)
def test_incomplete_options_are_named(keywords, message):
    with pytest.raises(ParametersInvalid, match=message):
        mindspeed_rope.patch_all(**keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"factor": 0.5}, "--yarn-scaling-factor is 0.5"),
        ({"factor": float("nan")}, "--yarn-scaling-factor is nan"),
        ({"length": 0}, "embeddings is 0"),
        ({"beta_slow": 64}, "--rope-scaling-beta-fast is 32"),
    ],
)
def test_impossible_numbers_are_named(keywords, message):
    with pytest.raises(ParametersInvalid, match=message):
        with_yarn(**keywords)


def a_vision_embedding():
    from megatron.core.models.vision.vit_model import Pixtral2DRotaryEmbedding

    MegatronModule(samples.config()).rope = Pixtral2DRotaryEmbedding(16, 4)


def an_embedding_of_ones_own():
    MegatronModule(samples.config()).rotary_pos_emb = torch.nn.Identity()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: samples.config(mla=True, rotary_scaling_factor=8), "rotary_scaling_factor=8"),
        (lambda: samples.config(mla=True, rope_type="rope"), "rope_type='rope'"),
        (lambda: RotaryEmbedding(64, 1.0, rope_scaling=True), "rope_scaling=True"),
        (lambda: RotaryEmbedding(64, 1.0, seq_len_interpolation_factor=2), "interpolation"),
        (lambda: apply(*torch.ones(2, 1, 1, 1, 2), False, mscale=2.0), "mscale=2.0"),
        (lambda: samples.config(mla=True, rotary_scaling_factor=40), "factor=40 .* set its config"),
        (an_embedding_of_ones_own, "Identity has plain frequencies"),
        pytest.param(a_vision_embedding, "vision encoder", marks=since(21)),
    ],
)
def test_contradictions_with_megatron_are_errors(build, message):
    with_yarn()
    with pytest.raises(ParametersInvalid, match=message):
        build()


def build(config):
    return samples.gpt(config, DEVICE)


def sharp(**fields):
    """Large weights make attention sharp, so that positions matter."""
    return samples.config(init_method_std=0.2, **fields)


def logits(model):
    with torch.no_grad():
        return model(**samples.batch(16, 1, DEVICE) | {"labels": None})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fields", [{}, {"mla": True, "mscale": 1.0, "mscale_all_dim": 1.0}])
def test_later_options_leave_a_model_and_its_config_alone(fused, fields):
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=fused)
    config = sharp(**fields)
    model = build(config)
    expected = logits(model)
    with_yarn(8, 16, fused)
    for same in (model, build(config), build(dataclasses.replace(config))):
        assert logits(same).equal(expected)
    assert not torch.allclose(logits(build(sharp(mla=bool(fields)))), expected, atol=0.1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mla", [False, True])
def test_a_config_takes_its_yarn_to_a_worker(fused, mla):
    with_yarn(8, 16, fused)
    config = sharp(mla=mla)
    model, sent = build(config), pickle.dumps(config)
    expected = logits(model)
    assert b"mindspeed_rope" not in sent
    mindspeed_rope.unpatch_all()
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=fused)
    config = pickle.loads(sent)
    assert logits(build(config)).equal(expected)
    with_yarn(2, 64, fused)
    for same in (model, build(dataclasses.replace(config))):
        assert logits(same).equal(expected)


def test_a_configs_fields_give_it_another_yarn_or_none():
    mindspeed_rope.patch_all()
    plain = logits(build(sharp()))
    with_yarn(4, 16, fused=False)
    fourfold = logits(build(sharp()))
    with_yarn(8, 16, fused=False)
    for factor, expected in ((1, plain), (4, fourfold)):
        config = sharp()
        config.yarn_rotary_scaling_factor = factor
        assert logits(build(config)).equal(expected)


@since(14)
def test_mla_keeps_a_yarn_that_equals_megatrons_defaults():
    fields = {"mla": True, "rotary_scaling_factor": 40, "original_max_position_embeddings": 4096}
    expected = logits(build(sharp(**fields)))
    with_yarn(8, 16, fused=False)
    assert logits(build(sharp(**fields))).equal(expected)
    assert sharp(mla=True).rotary_scaling_factor == 8


def test_a_direct_call_follows_the_running_layer_or_else_the_flags():
    def scale(*_):
        ones = torch.ones(1, 1, 1, 2, device=DEVICE)
        seen.append(rope_utils._apply_rotary_pos_emb_bshd(ones, 0 * ones).max().item())

    mindspeed_rope.patch_all()
    seen, plain = [], build(sharp(num_layers=1))
    with_yarn(4, 16)
    fourfold = build(sharp(num_layers=1))
    with_yarn(32, 16)
    for model in (plain, fourfold):
        model.decoder.layers[0].self_attention.linear_proj.register_forward_hook(scale)
        logits(model)
    scale()
    assert seen == pytest.approx([1, 1.138629, 1.346574])


@since(21)
@pytest.mark.parametrize("fused", [False, True])
def test_a_yarn_layer_compiles_as_one_graph(fused):
    with_yarn(8, 16, fused)
    config, x = samples.config(), torch.randn(4, 1, 2, 16, device=DEVICE)
    angles = RotaryEmbedding(16, 1.0)(4)

    class Layer(SelfAttention):
        def __init__(self):
            MegatronModule.__init__(self, config)

        def forward(self, x):
            return rope_utils.apply_rotary_pos_emb(x, angles, config)

    layer = Layer()
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), layer(x))


def test_an_embedding_from_other_options_is_refused():
    plain_config, plain = samples.config(), RotaryEmbedding(64, 1.0)
    with_yarn()
    for config, embedding in ((samples.config(), plain), (plain_config, RotaryEmbedding(64, 1.0))):
        with pytest.raises(ParametersInvalid, match="built inside the model"):
            MegatronModule(config).rotary_pos_emb = embedding


def test_flash_decodings_tables_give_the_dispatchers_values():
    with_yarn()
    embedding, x = RotaryEmbedding(24, 1.0), torch.randn(5, 1, 2, 24, device=DEVICE)
    y = rope_utils.apply_rotary_pos_emb_with_cos_sin(x, *embedding.get_cos_sin(5))
    torch.testing.assert_close(y, apply(x, embedding(5), False))


@since(14)
def test_an_mla_subclass_never_takes_the_options_in_silence():
    @dataclasses.dataclass
    class Provider(MLATransformerConfig):
        pass

    def yarn_of(**fields):
        config = Provider(num_layers=1, hidden_size=64, num_attention_heads=4, **fields)
        return config.rotary_scaling_factor, config.original_max_position_embeddings

    with_yarn(8, 16)
    for fields in ({}, {"rotary_scaling_factor": 40, "original_max_position_embeddings": 4096}):
        with pytest.raises(ParametersInvalid, match="in a Provider it may have been given"):
            yarn_of(**fields)
    assert yarn_of(rotary_scaling_factor=8) == (8, 16)
    assert yarn_of(rotary_scaling_factor=2, original_max_position_embeddings=64) == (2, 64)


def test_a_config_that_is_finalized_again_keeps_its_model():
    mindspeed_rope.patch_all()
    model = build(sharp(num_layers=1))
    expected = logits(model)
    with_yarn(8, 16, fused=False)
    model.config.__post_init__()
    assert logits(model).equal(expected)


@pytest.mark.parametrize("kind", ["mrope", "MLA", pytest.param("yarn", marks=since(15))])
def test_llama3_scaling_is_not_dropped(kind):
    with_yarn(8, 16) if kind == "yarn" else mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
    config = samples.config(mla=kind == "MLA", mrope_section=[3, 3, 2])
    options = {} if kind == "MLA" else {"position_embedding_type": kind}
    with pytest.raises(ParametersInvalid, match=f"rope_scaling=True, .* drops for {kind}"):
        samples.gpt(config, DEVICE, rope_scaling=True, **options)
