"""MLA's assembly in one call each way against stock, and the choice of Megatron's own kernels."""

import functools
import importlib
import sys
from unittest import mock

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import multi_latent_attention

import mindspeed_rope
from mindspeed_rope import samples
from mindspeed_rope.megatron import mla_kernels, releases
from tests.megatron import layers
from tests.megatron.layers import FUSED, ROTATION_ONLY, compare, packing
from tests.megatron.megatron_calls import DEVICE, RELEASE, since

build = functools.partial(layers.build, mla=True)
RECOMPUTED = {"recompute_granularity": "selective", "recompute_modules": ["mla_up_proj"]}
CUDA = torch.device("cuda")


@pytest.fixture(scope="module", autouse=True)
def stock_again():
    yield from layers.patched()


@pytest.fixture(autouse=True)
def our_kernels(monkeypatch):
    """On a GPU too, unless a test says otherwise."""
    monkeypatch.setattr(releases, "has_mla_triton", lambda: False)


@pytest.mark.parametrize("rope_type", ["yarn", "rope"])
@pytest.mark.parametrize(
    ("fields", "packed"),
    [
        ({"qk_layernorm": True}, None),
        ({"q_lora_rank": None, "num_attention_heads": 3, "v_head_dim": 24}, None),
        pytest.param({"qk_layernorm": True}, {"lengths": [3, 7, 6]}, marks=since(13)),
        pytest.param({}, {"lengths": [3, 7, 6], "longest": 16}, marks=since(13)),
        pytest.param({}, {"lengths": [3, 7, 6], "longest": 40}, marks=since(13)),
        pytest.param({}, {"lengths": [3, 6, 5], "padded": [4, 6, 6]}, marks=since(14)),
    ],
    ids=str,
)
def test_one_call_each_way(rope_type, fields, packed):
    layer = build(rope_type=rope_type, **fields)
    compare(layer, FUSED, packed=packed and packing(**packed))
    assert not layer.config.apply_rope_fusion
    assert (layer.recompute_up_proj, layer.qkv_up_checkpoint) == (False, None)


@pytest.fixture
def no_compiler(monkeypatch):
    """From 0.17, Megatron builds a C++ helper that points an emptied storage at recomputed data."""

    def share_storage(emptied, recomputed):
        source = recomputed.untyped_storage()
        emptied.untyped_storage().resize_(source.nbytes()).copy_(source)

    home = sys.modules[tensor_parallel.CheckpointWithoutOutput.__module__]
    monkeypatch.setattr(home, "_get_share_storage", lambda: share_storage, raising=False)


def test_recomputed_up_projections(no_compiler):
    compare(build(qk_layernorm=True, **RECOMPUTED), FUSED + 1)


def test_a_rotary_part_that_is_partly_rotated():
    compare(build(rope_type="rope", rotary_percent=0.5), ROTATION_ONLY, says="only a part")


def test_up_projections_of_another_dtype():
    layer = build(dtype=torch.bfloat16)
    for linear in (layer.linear_q_up_proj, layer.linear_kv_up_proj):
        linear.register_forward_hook(lambda _, __, y: (y[0].float(), y[1]))
    layer.core_attention = layers.Sums()
    layer.linear_proj.register_forward_pre_hook(lambda _, args: (args[0].bfloat16(),))
    compare(layer, 2 * FUSED, tolerance=0.02)


def test_a_subclass_that_adds_a_step_is_fused_beneath_it():
    class Scaled(multi_latent_attention.MLASelfAttention):
        def get_query_key_value_tensors(self, *args, **kwargs):
            query, *others = super().get_query_key_value_tensors(*args, **kwargs)
            return query + 1, *others

    compare(build(cls=Scaled), FUSED)


def test_another_packages_dispatcher_keeps_running(monkeypatch, no_compiler):
    ours = multi_latent_attention.apply_rotary_pos_emb
    theirs = lambda *args, **kwargs: ours(*args, **kwargs) + 1  # noqa: E731
    monkeypatch.setattr(multi_latent_attention, "apply_rotary_pos_emb", theirs)
    compare(build(), ROTATION_ONLY, says="has replaced apply_rotary_pos_emb")
    compare(build(**RECOMPUTED), ROTATION_ONLY + 2, says="has replaced apply_rotary_pos_emb")


@pytest.fixture
def on_cuda(monkeypatch):
    """Choose as on CUDA. Megatron's Triton kernels give way to what their source computes."""
    monkeypatch.setattr(releases, "has_mla_triton", lambda: True)
    preferred_on, ran = mla_kernels.preferred_on, []
    monkeypatch.setattr(mla_kernels, "preferred_on", lambda _: preferred_on(CUDA))
    if DEVICE.type == "cuda":
        pytest.skip("the real kernels are tested on a GPU")

    def rotate(x, cos, sin, offsets=None, cp_rank=0, cp_size=1):
        assert cos.is_contiguous() and cos.dtype == x.dtype and cp_size == 1
        rows = torch.arange(len(x))
        if offsets is not None:
            rows = rows - offsets[torch.bucketize(rows, offsets, right=True) - 1]
        cos, sin = (table[rows].view(len(x), *(1,) * (x.dim() - 2), -1) for table in (cos, sin))
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin

    def for_q(q, cos, sin, qk_head_dim, emb_dim, *where):
        ran.append("q")
        kept, rotary = q.split([qk_head_dim, emb_dim], -1)
        return torch.cat((kept, rotate(rotary, cos, sin, *where)), -1)

    def for_kv(kv, k_pos_emb, cos, sin, emb_dim, k_dim, v_dim, *where):
        ran.append("kv")
        kept, value = kv.split([k_dim, v_dim], -1)
        rotary = rotate(k_pos_emb, cos, sin, *where).expand(*kv.shape[:-1], emb_dim)
        return torch.cat((kept, rotary), -1), value.contiguous()

    def stand_in(module=multi_latent_attention):
        monkeypatch.setattr(module, "fused_apply_mla_rope_for_q", for_q)
        monkeypatch.setattr(module, "fused_apply_mla_rope_for_kv", for_kv)
        return ran

    return stand_in


@since(13)
@pytest.mark.parametrize("packed", [None, [3, 7, 6]])
def test_cuda_keeps_megatrons_kernels(on_cuda, packed):
    ran, layer = on_cuda(), build()
    compare(layer, 0, packed=packed and packing(packed))
    assert ran == ["q", "kv"]
    assert not layer.config.apply_rope_fusion


@since(13)
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"rope_type": "rope"}, {}),
        ({"v_head_dim": 24}, {}),
        ({"qk_head_dim": 24}, {}),
        ({"qk_pos_emb_head_dim": 12}, {}),
        ({}, {"backend": layers.KERNELS}),
    ],
    ids=str,
)
def test_cuda_takes_ours_where_megatrons_kernels_do_not_serve(on_cuda, fields, settings):
    ran = on_cuda()
    with mindspeed_rope.configure(**settings):
        compare(build(**fields), FUSED)
    assert not ran


@since(13)
def test_a_head_count_that_old_kernels_overrun(on_cuda):
    ran = on_cuda()
    compare(build(num_attention_heads=3), FUSED if RELEASE < 20 else 0)
    assert bool(ran) == (RELEASE >= 20)


@since(13)
def test_equal_offsets_in_separate_tensors_keep_megatrons_kernels(on_cuda):
    ran, layer = on_cuda(), build()
    layer.core_attention = layers.Sums()
    compare(layer, 0, packed=layers.packed_apart([3, 7, 6]))
    assert ran == ["q", "kv"]


@since(21)
def test_a_batch_that_hybrid_context_parallelism_gives_to_one_rank(on_cuda):
    ran, layer, packed = on_cuda(), build(), packing([3, 13])
    packed.local_cp_size, packed.cp_group = 1, layer.pg_collection.cp
    layer.config.context_parallel_size = 2
    layer.rotary_pos_emb.cp_group = mock.Mock(size=lambda: 2, rank=lambda: 1)
    compare(layer, 0, packed=packed)
    assert ran == ["q", "kv"]


def test_offsets_beyond_32_bits_are_left_to_ours():
    def fits(tokens):
        q, kv = (torch.empty(tokens, 128, width, device="meta") for width in (192, 256))
        return mla_kernels.can_tile(q, kv, 128)

    assert (fits(65535), fits(65536)) == (True, False)


@since(13)
@pytest.mark.skipif(DEVICE.type != "cuda", reason="Megatron's kernels need a GPU")
@pytest.mark.parametrize("packed", [None, [3, 7, 6]])
def test_megatrons_real_kernels(monkeypatch, packed):
    monkeypatch.undo()
    compare(build(), 0, packed=packed and packing(packed))


@since(18)
def test_absorbed_mla_keeps_megatrons_kernels_on_cuda_alone(on_cuda, monkeypatch):
    absorbed = importlib.import_module(releases.ABSORBED_MLA)
    ran, config = on_cuda(absorbed), samples.config(mla=True, add_bias_linear=False)
    submodules = samples.layer_spec(config).submodules.self_attention.submodules
    parts = absorbed.AbsorbedMLASelfAttentionSubmodules()
    for name in vars(parts):
        setattr(parts, name, getattr(submodules, name, submodules.linear_kv_up_proj))
    parts.core_attention = torch.nn.Identity
    layer = absorbed.AbsorbedMLASelfAttention(config, parts, 1)

    def run(layer):
        query, key, *_ = layer.get_query_key_value_tensors(layers.arguments(layer)["hidden_states"])
        return {"query": query, "key": key}

    compare(layer, 0, run)
    assert ran == ["q", "q"]
    monkeypatch.setattr(mla_kernels, "preferred_on", lambda _: False)
    compare(layer, 2, run)


@since(21)
@pytest.mark.parametrize(("device", "kept"), [(None, False), (CUDA, True)])
def test_deepseek_v4_keeps_its_flag_on_cuda_alone(monkeypatch, device, kept):
    monkeypatch.setattr(releases, "has_mla_triton", lambda: True)
    monkeypatch.setattr(mla_kernels, "cuda_if_present", lambda: device)
    config = samples.config(
        mla=True,
        apply_rope_fusion=True,
        experimental_attention_variant="dsv4_hybrid",
        csa_compress_ratios=[0, 0],
        v_head_dim=32,
        dsa_kernel_backend="none",
        add_bias_linear=False,
    )
    assert config.apply_rope_fusion is kept
