"""Whole Megatron models, patched against stock: outputs, every gradient, and the kernel calls."""

import importlib
from functools import partial

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.torch_norm import WrappedTorchNorm

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from mindspeed_rope.megatron import qkv, releases
from tests.megatron.megatron_calls import DEVICE, KERNELS, RELEASE, since
from tests.reference import assert_same_bits
from tests.targets import counting

TOKENS = 16
FUSED = {"apply_rope_fusion": True}
YARN = {
    "rope_scaling_type": "yarn",
    "yarn_scaling_factor": 4.0,
    "rope_scaling_original_max_position_embeddings": 8,
}


def results(model, arguments):
    losses = model(**arguments)
    losses.mean().backward()
    return [losses, *(p.grad for p in model.parameters() if p.grad is not None)]


def compare(run, calls, fields=None, ours=FUSED, keywords=None, same=None):
    """Run stock, then patched with the config fields `ours`, and count the second's calls."""
    # Large weights make attention sharp, so that positions matter.
    fields = {"init_method_std": 0.2, **(fields or {})}
    if keywords and "rope_scaling_type" in keywords:
        mindspeed_rope.patch_all(**YARN)
    with counting() as stock_calls:
        expected = run(samples.config(**fields))
    mindspeed_rope.patch_all(**keywords or {})
    with counting() as our_calls:
        found = run(samples.config(**fields, **ours))
    assert (stock_calls, our_calls) == ({}, {KERNELS: calls})
    for a, b in zip(found, expected, strict=True):
        (same or partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4))(a, b)


def gpt(config, packed=0, **options):
    """`packed` is the stated length of the longest sequence."""
    arguments = samples.batch(TOKENS, 1 if packed else 2, DEVICE)
    if packed:
        cu = torch.tensor([0, 3, 10, TOKENS], dtype=torch.int32, device=DEVICE)
        arguments["packed_seq_params"] = PackedSeqParams(
            "thd", cu_seqlens_q=cu, cu_seqlens_kv=cu, max_seqlen_q=packed, max_seqlen_kv=packed
        )
    return results(samples.gpt(config, DEVICE, **options), arguments)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"num_query_groups": 2}, {}),
        ({"rotary_interleaved": True}, {"rotary_percent": 0.5}),
        ({}, {"packed": 7}),
        ({"mla": True}, {}),
        ({"mla": True, "rope_type": "rope"}, {}),
        pytest.param({"mla": True}, {"packed": 7}, marks=since(13)),
    ],
    ids=str,
)
def test_gpt(fields, options):
    compare(partial(gpt, **options), 4, fields)


@pytest.mark.parametrize("fields", [{"qk_layernorm": True}, {"mla": True}], ids=str)
def test_the_rotation_scope_fuses_query_and_key_apart(fields):
    compare(gpt, 8, fields, keywords={"scope": "rotation"})


def test_activation_recomputation():
    fields = {"recompute_granularity": "full", "recompute_method": "uniform"}
    compare(gpt, 6, fields | {"recompute_num_layers": 1, "qk_layernorm": True})


@pytest.mark.parametrize("keywords", [None, YARN], ids=["plain", "yarn"])
def test_multimodal_rope_with_positions_for_each_sample(keywords):
    def run(config):
        arguments = samples.batch(TOKENS, 2, DEVICE)
        positions = torch.randint(50, (3, 2, TOKENS), generator=torch.Generator().manual_seed(0))
        model = samples.gpt(config, DEVICE, position_embedding_type="mrope")
        return results(model, arguments | {"position_ids": positions.to(DEVICE)})

    compare(run, 4, {"mrope_section": [2, 3, 3], "qk_layernorm": True}, keywords=keywords)


@pytest.mark.parametrize(
    ("fields", "calls"),
    [({"qk_layernorm": True}, 12), pytest.param({"mla": True}, 6, marks=since(13))],
    ids=str,
)
def test_decoding_with_a_kv_cache(fields, calls):
    def run(config):
        model, context = samples.gpt(config, DEVICE).eval(), StaticInferenceContext(2, TOKENS)
        batch, logits = samples.batch(TOKENS, 2, DEVICE), []
        for start, end in ((0, 5), (5, 6), (6, 7)):
            step = (batch[name][:, start:end] for name in ("input_ids", "position_ids"))
            with torch.inference_mode():
                logits += [
                    model(*step, None, inference_context=context, runtime_gather_output=True)
                ]
            context.sequence_len_offset = end
        return logits

    compare(run, calls, fields)


@since(18)
def test_hybrid_model():
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer.spec_utils import ModuleSpec

    def run(config):
        layers = HybridStackSubmodules(attention_layer=get_gpt_layer_local_spec())
        layers.final_norm = WrappedTorchNorm
        torch.manual_seed(0)
        model = HybridModel(
            config,
            ModuleSpec(HybridStack, submodules=layers),
            samples.VOCABULARY,
            TOKENS,
            hybrid_layer_pattern="**",
            position_embedding_type="rope",
        )
        return results(model.to(DEVICE), samples.batch(TOKENS, 2, DEVICE))

    with pytest.MonkeyPatch.context() as patch:  # Older stacks name Transformer Engine's norm.
        patch.setattr(f"{HybridStack.__module__}.TENorm", WrappedTorchNorm)
        compare(run, 4)


class PlainLinear(torch.nn.Linear):
    """In place of Transformer Engine's, which the DSA indexer asks for."""

    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


@since(16)
def test_sparse_attentions_indexer(monkeypatch):
    dsa = importlib.import_module("megatron.core.transformer.experimental_attention_variant.dsa")
    monkeypatch.setattr(dsa, "rotate_activation", lambda x: x)  # A Hadamard kernel for CUDA.

    def run(config):
        torch.manual_seed(0)
        parts = dsa.DSAIndexerSubmodules(PlainLinear, PlainLinear, WrappedTorchNorm, PlainLinear)
        indexer = dsa.DSAIndexer(config, parts).to(DEVICE)
        inputs = (torch.randn(TOKENS, 2, size).to(DEVICE) for size in (64, 32))
        scores, _ = indexer.requires_grad_().forward_with_scores(*inputs)
        return [scores, *torch.autograd.grad(scores.sum(), list(indexer.parameters()))]

    sizes = {"dsa_indexer_n_heads": 2, "dsa_indexer_head_dim": 32, "dsa_indexer_topk": 4}
    fields = {"mla": True, "experimental_attention_variant": "dsa", "add_bias_linear": False}
    compare(run, 4, fields | sizes)


@pytest.mark.parametrize(
    ("fields", "ours", "keywords", "calls"),
    [
        ({"num_query_groups": 2}, FUSED, {}, 4),
        ({"qk_layernorm": True}, FUSED, {}, 8),
        pytest.param({"attention_output_gate": True}, FUSED, {}, 4, marks=since(16)),
        ({"mla": True}, FUSED, {}, 8),
        pytest.param({"mla": True}, {}, {"use_fused_mla_rope": True}, 8, marks=since(13)),
        pytest.param({}, {"fused_single_qkv_rope": True}, {}, 4, marks=since(15)),
    ],
    ids=str,
)
def test_eager_rounding_gives_a_bf16_model_stocks_bits(fields, ours, keywords, calls):
    fields, keywords = fields | {"dtype": torch.bfloat16}, keywords | {"rounding": "eager"}
    compare(gpt, calls, fields, ours, keywords, same=assert_same_bits)


@since(13)
@pytest.mark.parametrize("packed", [0, 7])
@pytest.mark.parametrize("fields", [{}, {"num_attention_heads": 3}])
def test_fused_mla(packed, fields):
    keywords = {"use_fused_mla_rope": True}
    compare(partial(gpt, packed=packed), 8, fields | {"mla": True}, {}, keywords)
    assert samples.config(mla=True).apply_rope_fusion


@since(14)
@pytest.mark.parametrize("packed", [False, True])
def test_fused_mla_under_context_parallelism(as_rank, packed):
    from megatron.core.models.common.embeddings import YarnRotaryEmbedding, rope_utils

    as_rank(1, 2)
    mindspeed_rope.patch_all(use_fused_mla_rope=True)
    hooks = importlib.import_module(releases.MLA_HOOKS)
    # It starts with tables for 4096 positions, of which this rank has other rows than of 16.
    embedding = YarnRotaryEmbedding(16, scaling_factor=4.0)
    options = {"packed_seq": True} if packed else {}
    cu = torch.tensor([0, 4, 20], device=DEVICE) if packed else None
    q = torch.randn((10, 3, 24) if packed else (8, 2, 3, 24), device=DEVICE)

    found = hooks.fused_apply_mla_rope_for_q(
        q, *embedding.get_cached_cos_sin(16, **options), 8, 16, cu, 1, 2
    )
    freqs, mscale = embedding(16, **options)
    config = samples.config()
    config.multi_latent_attention = True
    order = {"mla_rotary_interleaved": True} if RELEASE >= 19 else {}
    rotary = rope_utils.apply_rotary_pos_emb(q[..., 8:], freqs, config, cu, mscale, **order)
    torch.testing.assert_close(found, torch.cat((q[..., :8], rotary), -1))


@since(13)
@pytest.mark.parametrize(
    ("table", "message"),
    [((8, 1, 1, 32), r"cos has shape \[8, 1, 1, 32\].*1, 1, 64\]"), ((7, 1, 1, 64), "must be 8")],
)
def test_fused_mla_refuses_a_small_table(table, message):
    mindspeed_rope.patch_all(use_fused_mla_rope=True)
    hooks = importlib.import_module(releases.MLA_HOOKS)
    q, kv, cos = torch.ones(8, 1, 4, 192), torch.ones(8, 1, 4, 256), torch.ones(table)
    with pytest.raises(ParametersInvalid, match=message):
        hooks.fused_apply_mla_rope_for_q(q, cos, cos, 128, 64)
    with pytest.raises(ParametersInvalid, match=message):
        hooks.fused_apply_mla_rope_for_kv(kv, q[:, :, :1, :64], cos, cos, 64, 128, 128)


@since(15)
@pytest.mark.parametrize(
    ("fields", "options", "keywords"),
    [
        ({}, {}, None),
        ({"num_query_groups": 2, "rotary_interleaved": True}, {"rotary_percent": 0.5}, None),
        ({"num_query_groups": 1}, {}, YARN),
    ],
    ids=["plain", "interleaved", "yarn"],
)
def test_fused_qkv(fields, options, keywords):
    compare(partial(gpt, **options), 4, fields, {"fused_single_qkv_rope": True}, keywords)


@since(15)
def test_fused_qkv_keeps_the_options_of_a_layer_with_its_own_projection():
    def run(config):
        model = samples.gpt(config, DEVICE)
        for layer in model.decoder.layers:
            stock = layer.self_attention.get_query_key_value_tensors
            layer.self_attention.get_query_key_value_tensors = lambda *a, stock=stock, **k: [
                list(part) if isinstance(part, list) else part for part in stock(*a, **k)
            ]
        return results(model, samples.batch(TOKENS, 2, DEVICE))

    compare(run, 4, {"rotary_interleaved": True}, {"fused_single_qkv_rope": True})


@since(20)
@pytest.mark.parametrize(
    ("fields", "keywords"), [({"rotary_interleaved": True}, None), ({}, YARN)], ids=str
)
def test_fused_qkv_keeps_its_options_when_shortcut_moe_bypasses_forward(fields, keywords):
    def run(config):
        model = samples.gpt(config, DEVICE)
        layer, x = model.decoder.layers[0].self_attention, torch.randn(TOKENS, 2, 64).to(DEVICE)
        angles = model.rotary_pos_emb(TOKENS)
        attended = layer.forward_pre_attn_and_core_attn(x, None, rotary_pos_emb=angles)
        in_stages = layer.forward_post_core_attn(attended)[0]
        assert torch.equal(in_stages, layer(x, None, rotary_pos_emb=angles)[0])
        return [in_stages]

    compare(run, 2, fields, {"fused_single_qkv_rope": True}, keywords)


@since(15)
def test_another_packages_fused_qkv_function_keeps_running(monkeypatch):
    def theirs(mixed, q_freqs, k_freqs, widths):
        return [part.reshape(*mixed.shape[:2], -1, 16) for part in mixed.split(widths, 3)]

    target = f"{releases.ATTENTION}.apply_fused_qkv_rotary_pos_emb"
    monkeypatch.setattr(target, theirs, raising=False)
    mindspeed_rope.patch_all()
    with counting() as calls:
        gpt(samples.config(fused_single_qkv_rope=True))
    assert calls == {}


@since(13)
@pytest.mark.parametrize("longest", [7, TOKENS, 2 * TOKENS])
def test_fused_mla_reads_the_rows_that_this_release_reads(longest):
    keywords = {"use_fused_mla_rope": True, "rounding": "eager"}
    run, fields = partial(gpt, packed=longest), {"mla": True, "dtype": torch.bfloat16}
    compare(run, 8, fields, {}, keywords, same=assert_same_bits)


def test_fused_qkv_names_widths_that_do_not_fit():
    freqs = torch.ones(4, 1, 1, 16)
    with pytest.raises(ParametersInvalid, match=r"qkv has shape \[4, 1, 2, 64\]"):
        qkv.split_and_rotate(torch.ones(4, 1, 2, 64), freqs, freqs, [16, 16, 16])
    with pytest.raises(ParametersInvalid, match="freqs has width 16"):
        qkv.split_and_rotate(torch.ones(4, 1, 2, 24), freqs, freqs, [8, 8, 8])
