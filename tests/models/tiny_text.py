"""Any causal text model of transformers, shrunk by the names of its config's fields."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.models.comparing import randomized

MODEL_TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 12_000_000

# The first rule that matches a field's whole name applies, if the field's default is a number.
RULES = {
    r"(hidden|embedding)_size|d_model|n_embd|(word_)?embed(ding)?_(proj_)?dim|emb_dim": 64,
    r"qk_(rope|nope)_head_dim|rotary_dim": 16,
    r"(.*_)?head_(dim|size)|kv_channels|d_kv|d_head|dim_head": 32,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|depth": 4,
    r"(.*_)?(num|n)_(.*_)?heads?|(de|en)coder_attention_heads": 2,
    r"num_experts_per_tok|(.*_)?top_?k(_experts)?|moe_k": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|(n|num)_shared_experts": 1,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r".*(intermediate|ffn|ffn_hidden)_(size|dim).*|d_ff|dff|n_inner|d_inner|dim_ff": 32,
    r".*_lora_rank|hidden_size_per_layer_input": 32,
    r"(.*_)?vocab_size.*": 128,
    r".*_token_(id|index)": 1,
    r"max_position_embeddings|n_positions": 256,
    r"(mamba_)?chunk_size|(mamba_)?d_state|(ssm_)?state_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}

# What the rules cannot guess.
EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
FIELDS = {
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "bailing_hybrid": {"layer_group_size": 2},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_theta": 1e4,
                "rope_type": "default",
                "mrope_section": [6, 6, 4],
            }
        }
    },
    "dots3_note_text": {"per_layer_config": {}},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "cpmant": {"init_std": 0.02},  # At its default of 1, rounding errors swamp the gradients.
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "bamba": {"attn_layer_indices": [1]},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "n_mamba_heads": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config_class, **given):
    fields, defaults = {}, None
    for field in dataclasses.fields(config_class):
        name, value = field.name, field.default
        if name in config_class.sub_configs:
            defaults = defaults or config_class()
            if (default := getattr(defaults, name)) is not None:
                fields[name] = shrunk(type(default))
        elif type(value) is int:
            rule = next((rule for rule in RULES if re.fullmatch(rule, name)), None)
            if rule:
                fields[name] = RULES[rule]
    return config_class(**fields | FIELDS.get(config_class.model_type, {}) | given)


def text_model(model_type, **fields):
    config = shrunk(transformers.CONFIG_MAPPING[model_type], **fields)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build(config).parameters())
    if size > MAX_PARAMETERS:
        raise MemoryError(f"it still has {size} parameters")
    return randomized(build(config, dtype=torch.float32))


def text_inputs(batch=2, tokens=7):
    ids = torch.randint(3, 100, (batch, tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "use_cache": False}


def uses_rope(model):
    """Judged by names, and so independently of `patch_model`."""
    for module in model.modules():
        names = type(module).__name__, *module._buffers, *vars(module)
        if any(re.search("Rotary|inv_freq|^rotary_dim$", name) for name in names):
            return True
    return False
