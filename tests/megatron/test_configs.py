"""What the patches do to Megatron's configs and modules, and to a Megatron that is newer."""

import copy
import dataclasses
import os
import pickle
import sys
import types
import warnings

import pytest
import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import attention, transformer_config
from torch._dynamo import trace_rules

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, portable, samples
from mindspeed_rope.megatron import manager, releases
from mindspeed_rope.patching import PatchError
from mindspeed_rope.runtime.settings import current
from tests import reference
from tests.megatron.megatron_calls import DEVICE, KERNELS, since
from tests.targets import counting

X, FREQS = torch.randn(4, 1, 2, 24).to(DEVICE), torch.randn(4, 1, 1, 24).to(DEVICE)


def calls_with(config, function=None, **options):
    with counting() as calls:
        (function or rope_utils.apply_rotary_pos_emb)(X, FREQS, config, **options)
    return calls


def test_the_release_under_test_is_the_one_that_was_asked_for():
    assert releases.describe().startswith(f"megatron-core {os.getenv('EXPECTED_MEGATRON', '0.')}")


@pytest.mark.parametrize("stubs", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_fusion_needs_neither_transformer_engine_nor_apex(monkeypatch, stubs, interleaved):
    for name in ("apex", "apex.transformer", "transformer_engine") if stubs else ():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    mindspeed_rope.patch_all()
    config = samples.config(apply_rope_fusion=True, rotary_interleaved=interleaved)
    assert config.apply_rope_fusion is True
    assert calls_with(config) == {KERNELS: 1}


def test_unrelated_checks_still_fire_and_the_flag_is_restored(rope):
    config = samples.config(apply_rope_fusion=True)
    config.fp16 = config.bf16 = True
    with pytest.raises(ValueError, match="fp16"):
        config.__post_init__()
    assert config.apply_rope_fusion is True


@pytest.mark.parametrize("rope_type", ["yarn", "rope"])
def test_mla_stays_off_megatrons_own_kernels_and_remembers_the_request(rope, rope_type):
    config = samples.config(mla=True, apply_rope_fusion=True, rope_type=rope_type)
    assert config.apply_rope_fusion is False
    assert b"mindspeed_rope" not in pickle.dumps(config)
    for same in (config, copy.deepcopy(config)):
        assert calls_with(same) == {KERNELS: 1}
    assert calls_with(samples.config(mla=True, rope_type=rope_type)) == {}


def test_early_imports_late_imports_and_subclasses(monkeypatch):
    stock = [rope_utils.apply_rotary_pos_emb]
    namesake = types.ModuleType("namesake")
    namesake.apply_rotary_pos_emb = other = lambda: None
    monkeypatch.setitem(sys.modules, "namesake", namesake)
    mindspeed_rope.patch_all()
    late = types.ModuleType("late")
    monkeypatch.setitem(sys.modules, "late", late)
    exec(f"from {releases.ROPE_UTILS} import apply_rotary_pos_emb", vars(late))

    @dataclasses.dataclass
    class Mine(transformer_config.TransformerConfig):
        extra: int = 0

    fused, plain = (
        Mine(num_layers=1, hidden_size=8, num_attention_heads=2, apply_rope_fusion=on)
        for on in (True, False)
    )
    for module in (attention, late):
        assert calls_with(fused, module.apply_rotary_pos_emb) == {KERNELS: 1}
        assert calls_with(plain, module.apply_rotary_pos_emb) == {}
    assert namesake.apply_rotary_pos_emb is other
    mindspeed_rope.unpatch_all()
    assert attention.apply_rotary_pos_emb is late.apply_rotary_pos_emb is stock[0]


def test_a_bad_keyword_patches_nothing():
    with pytest.raises(ParametersInvalid, match="backend is 'cuda'"):
        mindspeed_rope.patch_all(backend="cuda")
    assert not manager().applied


def test_patch_all_leaves_settings_that_it_does_not_change():
    mindspeed_rope.configure(backend="torch")
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
    assert calls_with(samples.config()) == {"torch": 1}


def test_a_named_back_end_serves_the_call_or_raises():
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True, backend="torch")
    assert calls_with(samples.config()) == {"torch": 1}
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True, backend="npu")
    with pytest.raises(ParametersInvalid, match=r"backend='npu' cannot serve.*torch_npu"):
        calls_with(samples.config())


def test_a_missing_target_is_named_with_the_version_and_nothing_is_patched(monkeypatch):
    stock = [transformer_config.TransformerConfig.__post_init__]
    monkeypatch.delattr(rope_utils, "_apply_rotary_pos_emb_bshd")
    with pytest.raises(PatchError, match=r"_apply_rotary_pos_emb_bshd in megatron-core 0\.\d+"):
        mindspeed_rope.patch_all()
    assert transformer_config.TransformerConfig.__post_init__ is stock[0]


@pytest.mark.parametrize("positional", [False, True])
def test_an_argument_of_a_newer_megatron_is_never_ignored(monkeypatch, positional):
    newer = {"__name__": releases.ROPE_UTILS, "older": rope_utils.apply_rotary_pos_emb}
    source = """def apply_rotary_pos_emb(t, freqs, config, shift=0.0, cu_seqlens=None, mscale=1.0):
        return older(t, freqs + shift, config, cu_seqlens, mscale)"""
    exec(source, newer)
    monkeypatch.setattr(rope_utils, "apply_rotary_pos_emb", newer["apply_rotary_pos_emb"])
    releases.warn_unknown.cache_clear()
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
    config, apply = samples.config(apply_rope_fusion=True), rope_utils.apply_rotary_pos_emb
    with counting() as calls:
        y = apply(X, FREQS, config, 0.0, None, 1.5)
    assert calls == {KERNELS: 1}
    reference.assert_rounded(y, reference.rotate_by(X, FREQS, mscale=1.5))

    with warnings.catch_warnings(record=True) as caught, counting() as calls:
        warnings.simplefilter("always")
        for _ in range(2):
            y = apply(X, FREQS, config, 0.5) if positional else apply(X, FREQS, config, shift=0.5)
    assert calls == {} and config.apply_rope_fusion
    assert len(caught) == 1 and "'shift'" in str(caught[0].message)
    reference.assert_rounded(y, reference.rotate_by(X, FREQS + 0.5))
    mindspeed_rope.unpatch_all()


def test_a_call_that_stock_refuses_is_refused(rope):
    config = samples.config(apply_rope_fusion=True)
    for args, kwargs in (((X, FREQS), {}), ((X, FREQS, config), {"scale": 2})):
        with pytest.raises(TypeError):
            rope.apply_rotary_pos_emb(*args, **kwargs)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_type": "rope"}, "rope_type"),
        pytest.param({"cache_mla_latents": True}, "cache_mla_latents", marks=since(14)),
    ],
)
def test_fused_mla_refuses_a_config_that_would_not_use_it(fields, message):
    mindspeed_rope.patch_all(use_fused_mla_rope=True)
    with pytest.raises(ParametersInvalid, match=f"--use-fused-mla-rope.*{message}"):
        samples.config(mla=True, **fields)


@since(16)
def test_fused_qkv_refuses_fewer_groups_than_ranks(rope):
    with pytest.raises(ParametersInvalid, match="num_query_groups is 1 for 2"):
        samples.config(fused_single_qkv_rope=True, num_query_groups=1, tensor_model_parallel_size=2)


def test_torch_compile_works_during_and_after_portable_mode():
    def zeros():
        torch.compiler.reset()
        return torch.compile(lambda x: torch.zeros_like(x) + 1, fullgraph=True, backend="eager")(X)

    trace_rules.clear_lru_cache()
    assert zeros().eq(1).all()
    portable.disable()
    try:
        assert zeros().eq(1).all()
    finally:
        portable.enable()
    assert zeros().eq(1).all()


def test_a_named_keyword_overrides_configure_even_with_its_default():
    mindspeed_rope.configure(rounding="eager", backend="torch")
    mindspeed_rope.patch_all()
    assert current() == ("torch", "eager")
    mindspeed_rope.patch_all(rounding="once")
    assert current() == ("torch", "once")
