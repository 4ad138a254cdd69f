"""Small models of each framework. `python -m tests.frameworks.jobs ORDER FILE` records them."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
import sys
import warnings
from unittest import mock

import torch

import mindspeed_rope
from mindspeed_rope import samples
from mindspeed_rope.megatron import frameworks, manager
from mindspeed_rope.megatron.replacements import digest
from tests.frameworks import wheels
from tests.targets import counting

SMALL = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 64,
    "num_attention_heads": 4,
    "num_query_groups": 4,
    "kv_channels": 16,
    "init_method_std": 0.2,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "params_dtype": torch.float32,
    "use_cpu_initialization": True,
    "gradient_accumulation_fusion": False,
    "normalization": "RMSNorm",
    "persist_layer_norm": False,
    "perform_initialization": True,
}
MLA = {"multi_latent_attention": True, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_head_dim": 16}
MLA |= {"qk_pos_emb_head_dim": 16, "v_head_dim": 16}
MROPE = {"position_embedding_type": "mrope", "mrope_section": [4, 2, 2]}
QWEN3_VL = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl"
QWEN2_5_PARENTS = ("mbridge.models", "verl.models.mcore")


class LocalAttention(torch.nn.Module):
    """Attention among this rank's tokens, so that one process can be any rank."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, query, key, value, *args, **kwargs):
        heads_first = (x.movedim(0, -2) for x in (query, key, value))
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        return mixed.movedim(-2, 0).flatten(-2)


def layer_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    spec = get_gpt_layer_local_spec(
        multi_latent_attention=config.multi_latent_attention,
        qk_layernorm=config.qk_layernorm,
        normalization="RMSNorm",
    )
    spec.submodules.self_attention.submodules.core_attention = LocalAttention
    return spec


def swift_model(fusion, **fields):
    import mcore_bridge
    from mcore_bridge.model import GPTModel, modules

    kind = mcore_bridge.MLAModelConfig if "q_lora_rank" in fields else mcore_bridge.ModelConfig
    named = {"hf_model_type": "qwen3", "padded_vocab_size": 256, "max_position_embeddings": 64}
    config = kind(**SMALL | named | {"apply_rope_fusion": fusion} | fields)
    spec = layer_spec(config)
    spec.module = modules.TransformerLayer
    if config.multi_latent_attention:
        spec.submodules.self_attention.module = modules.MLASelfAttention
    return GPTModel(config, spec)


def bridge_model(fusion, **fields):
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.models.mla_provider import MLAModelProvider
    from megatron.core.process_groups_config import ProcessGroupCollection

    kind = MLAModelProvider if "q_lora_rank" in fields else GPTModelProvider
    named = {"vocab_size": 256, "seq_length": 64, "position_embedding_type": "rope"}
    named |= {"transformer_layer_spec": layer_spec, "apply_rope_fusion": fusion}
    provider = kind(**SMALL | named | fields)
    provider.finalize()
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    return provider.provide()


def bridge_qwen_vl(fusion, **fields):
    from megatron.core.process_groups_config import ProcessGroupCollection

    parts = [f"{QWEN3_VL}.{name}" for name in ("transformer_config", "attention", "text_model")]
    configs, attention, text = map(importlib.import_module, parts)
    config = configs.Qwen3VLTransformerConfig(
        **SMALL | fields, mrope_section=[4, 2, 2], apply_rope_fusion=fusion
    )
    spec = layer_spec(config)
    spec.submodules.self_attention.module = attention.Qwen3VLSelfAttention
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return text.Qwen3VLGPTModel(
        config, spec, 256, 64, position_embedding_type="mrope", pg_collection=groups
    )


def packed_batch(lengths, cp_size, axes):
    """The last rank's share of packed sequences."""
    from megatron.core.packed_seq_params import PackedSeqParams

    chunks = [torch.arange(length).view(2 * cp_size, -1) for length in lengths]
    positions = torch.cat([chunk[cp_size - 1 : cp_size + 1].flatten() for chunk in chunks])[None]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    params = PackedSeqParams("thd", offsets, offsets, None, None, max(lengths), max(lengths))
    return unpacked_batch(positions, axes) | {"packed_seq_params": params}


def unpacked_batch(positions, axes):
    tokens = torch.randint(256, positions.shape)
    if axes:
        positions = torch.stack([positions, positions // 2, positions % 5])
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": None}


@contextlib.contextmanager
def as_last_rank(model, cp_size):
    from megatron.core import parallel_state

    group = mock.Mock(size=lambda: cp_size, rank=lambda: cp_size - 1)
    with contextlib.ExitStack() as stack:
        if cp_size > 1:
            getter = {"get_context_parallel_group": lambda **_: group}
            stack.enter_context(mock.patch.multiple(parallel_state, **getter))
            for layer in model.decoder.layers:
                stack.enter_context(
                    mock.patch.object(layer.self_attention.pg_collection, "cp", group)
                )
        yield


def model_case(build, fusion, lengths=None, cp_size=1, **fields):
    """Logits, and the gradient of the first layer's weights."""
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    model = build(fusion, **fields)
    axes = model.position_embedding_type == "mrope"
    if lengths:
        batch = packed_batch(lengths, cp_size, axes)
    else:
        batch = unpacked_batch(torch.arange(24).expand(2, -1), axes)
    with as_last_rank(model, cp_size):
        logits = model(**batch)
    weights = list(model.decoder.layers[0].parameters())
    grads = torch.autograd.grad(logits, weights, torch.randn_like(logits) / 64)
    return [logits.detach(), *grads]


def absolute_case(module, fusion):
    """A framework's `apply_rotary_pos_emb_absolute`, on one sample, on two, and packed."""
    apply = importlib.import_module(module).apply_rotary_pos_emb_absolute
    config = samples.config(apply_rope_fusion=fusion)
    torch.manual_seed(0)
    calls = [
        ((8, 1), (8, 1), None),
        ((8, 2), (8, 2), None),
        ((8,), (8, 1), torch.tensor([0, 3, 8])),
    ]
    return [
        apply(torch.randn(*x, 4, 16), torch.randn(*rows, 1, 16), config, cu_seqlens=offsets)
        for x, rows, offsets in calls
    ]


swift = functools.partial(functools.partial, model_case, swift_model)
bridge = functools.partial(functools.partial, model_case, bridge_model)
bridge_vl = functools.partial(functools.partial, model_case, bridge_qwen_vl)
HF_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MLA_YARN = HF_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}
YARN = {"position_embedding_type": "yarn", "yarn_rotary_scaling_factor": 4.0}
YARN |= {"yarn_original_max_position_embeddings": 16, "yarn_beta_fast": 32, "yarn_beta_slow": 1}
YARN |= {"yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0, "yarn_correction_range_round_to_int": True}

# Lengths [16, 16] give a rank as many tokens as a shared table has rows.
SWIFT_CASES = {
    "swift-plain": swift(qk_layernorm=True),
    "swift-yarn": swift(qk_layernorm=True, rope_scaling=HF_YARN),
    "swift-mla": swift(**MLA),
    "swift-mla-yarn-packed-cp": swift(**MLA, rope_scaling=MLA_YARN, lengths=[24, 8], cp_size=2),
    "swift-mla-packed-cp": swift(**MLA, lengths=[8, 8, 8, 8], cp_size=2),
    "swift-packed": swift(lengths=[24, 8]),
    "swift-packed-cp": swift(lengths=[8, 8, 8, 8], cp_size=2),
    "swift-packed-cp-uneven": swift(lengths=[24, 8], cp_size=2),
    "swift-packed-cp-halves": swift(lengths=[16, 16], cp_size=2),
    "swift-qwen-vl": swift(**MROPE),
    "swift-qwen-vl-packed-cp": swift(**MROPE, mrope_interleaved=True, lengths=[24, 8], cp_size=2),
}
OTHER_CASES = {
    "bridge-plain": bridge(qk_layernorm=True),
    "bridge-yarn": bridge(**YARN),
    "bridge-mla": bridge(**MLA),
    "bridge-packed-cp": bridge(lengths=[24, 8], cp_size=2),
    "bridge-packed-cp-halves": bridge(lengths=[16, 16], cp_size=2),
    "bridge-qwen-vl": bridge_vl(),
    "bridge-qwen-vl-packed-cp": bridge_vl(
        lengths=[24, 8], cp_size=2, apply_rotary_pos_emb_in_fp32=True
    ),
    "mbridge-qwen-vl": functools.partial(absolute_case, "mbridge.models.qwen2_5_vl.rope_utils"),
    "verl-qwen-vl": functools.partial(absolute_case, "verl.models.mcore.qwen2_5_vl.rope_utils"),
}
# How fusion is asked for: the config's field, and patch_all's keywords.
REQUESTS = {
    "field": (True, {}),
    "keyword": (False, {"use_fused_rotary_pos_emb": True}),
    "keyword-rotation": (False, {"use_fused_rotary_pos_emb": True, "scope": "rotation"}),
    "none": (False, {}),
}


def record_patched(cases, records):
    for request, (fusion, keywords) in REQUESTS.items():
        mindspeed_rope.patch_all(**keywords)
        for name, case in cases.items():
            with counting() as calls, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                values = case(fusion)
            ours = [str(w.message) for w in caught if "mindspeed_rope" in str(w.message)]
            records[name, request] = values, sum(calls.values()), ours
    records["report"] = {line.target: (line.state, line.by) for line in manager().report()}


def record_our_yarn(records):
    """Our YaRN options: in a provider that is saved as its fields, and in mcore-bridge."""

    def restored(fusion):
        provider = bridge_model(fusion).config
        names = [field.name for field in dataclasses.fields(provider) if field.init]
        saved = {n: getattr(provider, n) for n in names if n.startswith(("yarn_", "position_"))}
        mindspeed_rope.unpatch_all()
        torch.manual_seed(0)
        return bridge_model(fusion, **saved)

    keywords = {"rope_scaling_type": "yarn", "yarn_scaling_factor": 4}
    mindspeed_rope.patch_all(**keywords, rope_scaling_original_max_position_embeddings=16)
    try:
        swift_model(False)
    except mindspeed_rope.ParametersInvalid as error:
        records["swift with our yarn"] = str(error)
    records["bridge with our yarn"] = [model_case(b, False) for b in (bridge_model, restored)]


def main(order, path):
    """mcore-bridge comes last, because its import changes Megatron for good."""
    records = {}
    with samples.model_support():
        if order == "patch-first":
            mindspeed_rope.patch_all()
        wheels.make_importable()
        for cases in (OTHER_CASES, SWIFT_CASES):
            if cases is SWIFT_CASES:
                wheels.import_mcore_bridge()
            if order == "patch-last":
                records |= {(name, "stock"): case(False) for name, case in cases.items()}
            record_patched(cases, records)
            if order == "patch-last":
                mindspeed_rope.unpatch_all()
        if order == "patch-last":
            record_our_yarn(records)
    homes = (f"{QWEN3_VL}.rope", *(f"{p}.qwen2_5_vl.rope_utils" for p in QWEN2_5_PARENTS))
    copies = [inspect.unwrap(sys.modules[home].apply_rotary_pos_emb_absolute) for home in homes]
    records["known copies"] = [digest(copy) in frameworks.ROW_PER_TOKEN for copy in copies]
    torch.save(records, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
