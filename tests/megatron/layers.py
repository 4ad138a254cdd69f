"""One attention layer of real Megatron, run stock and patched."""

import itertools

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.spec_utils import build_module

import mindspeed_rope
from mindspeed_rope import samples
from mindspeed_rope.megatron.options import state
from tests.megatron.megatron_calls import DEVICE, KERNELS
from tests.targets import counting

TOKENS = 16
FUSED, ROTATION_ONLY = 2, 4
"""A layer's calls, forward and backward."""


class Sums(torch.nn.Module):
    """In place of attention, which refuses mixed dtypes."""

    def forward(self, query, key, value, *args, **kwargs):
        self.dtypes = query.dtype, key.dtype, value.dtype
        return ((query * key)[..., -value.shape[-1] :] + value).flatten(2).to(value.dtype)


def build(norm=None, cls=None, number=1, **fields):
    """A layer whose weights are the same every time, and none of them 0 or 1."""
    config = samples.config(**{"qk_layernorm": norm is not None} | fields)
    spec = samples.layer_spec(config).submodules.self_attention
    spec.module = cls or spec.module
    if norm is not None:
        spec.submodules.q_layernorm, spec.submodules.k_layernorm = (
            norm if isinstance(norm, tuple) else (norm, norm)
        )
    model_parallel_cuda_manual_seed(0)
    layer = build_module(spec, config=config, layer_number=number)
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        values = torch.randn(parameter.shape, generator=generator)
        parameter.data = values * 0.2 + (parameter.dim() == 1) * 0.5
    return layer.to(DEVICE, config.params_dtype)


def packing(lengths, padded=None, longest=None):
    real, padded = (
        sizes and torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=DEVICE)
        for sizes in (lengths, padded)
    )
    longest = longest or int((real if padded is None else padded).diff().max())
    return PackedSeqParams("thd", real, real, padded, padded, longest, longest)


class OnDevice(torch.Tensor):
    """Offsets that pass for a device's, whose values cost a wait."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl


def packed_apart(lengths):
    """With equal offsets for keys in another tensor, as Megatron-Bridge and CUDA graphs have."""
    packed = packing(lengths)
    packed.cu_seqlens_kv = packed.cu_seqlens_q.clone().as_subclass(OnDevice)
    return packed


def arguments(layer, packed=None, percent=1.0, rows=None):
    config, generator = layer.config, torch.Generator().manual_seed(1)
    x = torch.randn(TOKENS, 1 if packed else 2, config.hidden_size, generator=generator)
    found = {"hidden_states": x.to(DEVICE, config.params_dtype).requires_grad_()}
    found |= {"attention_mask": None, "packed_seq_params": packed}
    if percent and not config.multi_latent_attention:
        rows = rows or (packed.max_seqlen_q if packed else TOKENS * config.context_parallel_size)
        embedding = RotaryEmbedding(config.kv_channels, percent, config.rotary_interleaved)
        found["rotary_pos_emb"] = embedding(rows, packed_seq=bool(packed))
    return found


def passes(layer, call=None, **options):
    """The output, and the gradients of the input and of every parameter that has one."""
    given = arguments(layer, **options)
    y = (layer if call is None else call)(**given)[0]
    layer.zero_grad()
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y))
    grads = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return {"y": y.detach(), "x": given["hidden_states"].grad, **grads}


def compare(layer, calls, run=passes, says=None, tolerance=1e-5, **options):
    """Patched against stock, within `tolerance` of the largest value. Needs `patch_all` first."""
    config = layer.config
    with counting() as stock_calls:
        expected = run(layer, **options)
    state.said.clear()
    config.rope_fusion_requested = True
    try:
        with counting() as our_calls:
            found = run(layer, **options)
    finally:
        config.rope_fusion_requested = False
    said = [line for line in state.said if "rotation alone" in line]
    assert [says in line for line in said] == [True] if says else not said, said
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        # A key's bias moves all scores alike, so its gradient is rounding noise.
        limit = tolerance * max(value.abs().max().item(), 1)
        torch.testing.assert_close(
            found[name], value, atol=limit, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
    assert (stock_calls, our_calls) == ({}, {KERNELS: calls} if calls else {})


def patched():
    """With no fusion asked for, the patches leave a layer to stock's code."""
    mindspeed_rope.patch_all()
    yield
    mindspeed_rope.unpatch_all()
