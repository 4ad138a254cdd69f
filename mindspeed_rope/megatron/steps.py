"""Whether a layer's code takes only the steps that layer fusion reproduces.

Layer fusion skips or reorders parts of three of Megatron's functions. Forks and newer releases edit
those in place, and a new step uses a new name: a config field, a method or a global. So a function
is known if it is Megatron's and uses only names that some supported release of it uses. That also
holds for a checkout between two releases.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from .options import say

ATTENTION_BODY = """
    CudaGraphScope HAVE_FA3 HAVE_FA4 HAVE_FUSED_QKV_ROPE IdentityOp InferenceMode ValueError
    _adjust_key_value_for_inference _apply_output_gate _can_fuse_qk_norm_rope
    _checkpointed_attention_forward _dynamic_core_attention_forward _get_core_attention_extra_kwargs
    _get_inference_softmax_offset _has_qk_norm _yarn_concentration_factor
    _yarn_get_concentration_factor_from_config activation_offload_fraction all any
    apply_fused_qkv_rotary_pos_emb apply_module apply_rotary_emb_query apply_rotary_pos_emb
    attention_cp_layout attention_output_gate attention_type attn_mask_type
    checkpoint_core_attention config contiguous core_attention count cp cu_kv_lengths
    cu_query_lengths cu_seqlens_kv cu_seqlens_kv_padded cu_seqlens_q cu_seqlens_q_padded
    cuda_graph_impl cuda_graph_scope data_ptr deprecate_inference_params enable_cuda_graph
    ensure_params_ready flash_decode flash_decode_and_prefill flash_decode_and_prefill_kernel
    full_iteration fused_qkv_qknorm_rope fused_single_qkv_rope get_query_key_value_tensors
    group_commit group_offload hidden_size_per_attention_head is_active is_contiguous is_decode_only
    is_dynamic_batching is_fa_min_version is_static_batching is_using_quantization_scales isinstance
    k_layernorm key_value_memory_dict layer_number layernorm_epsilon layernorm_zero_centered_gamma
    linear_proj max max_seqlen_kv max_seqlen_q model_comm_pgs no_rope_freq nvtx_range_pop
    nvtx_range_push off_interface offload_attn_proj offload_core_attention offload_qkv_linear
    padding_slice pg_collection q_layernorm qkv_format rearrange reshape resolve_cp_group
    rotary_interleaved sequence_len_offset size squeeze test_mode training transpose tuple unsqueeze
    untyped_storage use_flashinfer_fused_rope view weight zero_padding_tokens zip
"""
QKV_SPLIT = """
    SplitAlongDim ValueError all_gather_last_dim_from_tensor_parallel_region apply_module config
    get_pg_rank get_tensor_model_parallel_rank hidden_size_per_attention_head k_layernorm linear_qkv
    num_attention_heads_per_partition num_query_groups num_query_groups_per_partition pg_collection
    q_layernorm reshape run_realtime_tests shape size split test_mode torch tp tp_group view
    world_size
"""
MLA_ASSEMBLY = """
    FusedMLAQUpProjFunction _FusedKVRoPEQuantForFusedAttn _FusedKVUpProjRoPEQuantForFusedAttn
    _FusedQRoPEQuantForFusedAttn _FusedQUpProjRoPEQuantForFusedAttn _QuantizeKVForFusedAttn
    _QuantizeQueryForFusedAttn _fits_fused_mla_qkv_rope_quant_kernels _is_mxfp8_attention_active
    _quantizes_grad_output_to_mxfp8_e4m3 _up_proj_input _use_fused_kv_rope_quant _use_fused_q_uproj
    _use_fused_qkv_rope_quant _use_fused_up_proj_grad_quant apply apply_rope_fusion
    apply_rotary_pos_emb bfloat16 cat checkpoint_core_attention config context_parallel_size
    contiguous cp dtype expand fused_apply_mla_rope_for_kv fused_apply_mla_rope_for_q
    gather_from_sequence_parallel_region get_pg_size getattr is_contiguous kv_layernorm
    layer_norm_weight layernorm_epsilon layernorm_zero_centered_gamma linear_kv_up_proj
    linear_q_proj linear_q_up_proj model_comm_pgs mxfp8_transpose_swizzle ndim normalization
    num_attention_heads_per_partition pg_collection q_head_dim q_layernorm q_lora_rank qk_head_dim
    qk_pos_emb_head_dim rank recompute_up_proj sequence_len_offset sequence_parallel shape size
    split torch tp_group training unsqueeze v_head_dim view weight wgrad_store
"""


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` uses, with those of the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def obstacle(code: CodeType, vocabulary: str) -> str | None:
    """Why `code` may take a step that we do not know."""
    new = set(names_in(code)).difference(vocabulary.split())
    return f"this Megatron's {code.co_name} uses {min(new)}, which is new to us" if new else None


def step_aside(layer: Any, why: str) -> None:
    if not torch.compiler.is_compiling():
        say(f"{type(layer).__name__} fuses its rotation alone, not the steps around it: {why}")
