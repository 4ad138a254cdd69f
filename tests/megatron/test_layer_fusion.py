"""Self-attention's split, QK norms and RoPE in one call each way, against stock."""

import copy
import functools
import random
import types
from unittest import mock

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.torch_norm import L2Norm, WrappedTorchNorm

import mindspeed_rope
from mindspeed_rope.megatron import offsets, qk_norms, releases
from mindspeed_rope.runtime import backends
from tests.megatron import layers, norm_stand_ins
from tests.megatron.layers import FUSED, ROTATION_ONLY, Sums, build, compare, packing, passes
from tests.megatron.megatron_calls import DEVICE, RELEASE, since
from tests.megatron.norm_stand_ins import defined_in

RMS = {"norm": WrappedTorchNorm, "normalization": "RMSNorm"}


@pytest.fixture(scope="module", autouse=True)
def stock_again():
    """Patch once for the whole file, since that takes longer than a test."""
    yield from layers.patched()


@pytest.fixture
def norms(monkeypatch):
    return norm_stand_ins.install(monkeypatch)


@pytest.fixture
def repatched():
    """For a test that changes Megatron first, and then calls `patch_all` itself."""
    mindspeed_rope.unpatch_all()
    with pytest.MonkeyPatch.context() as patch:
        yield patch
        mindspeed_rope.unpatch_all()
    mindspeed_rope.patch_all()


@pytest.mark.parametrize("seed", range(16))
def test_drawn_layers(seed):
    draw = random.Random(seed).choice
    fields = [{}, RMS, {"norm": WrappedTorchNorm}, {"norm": L2Norm}][seed % 4] | {
        "num_query_groups": draw([1, 2, 4]),
        "kv_channels": draw([16, 24]),
        "rotary_interleaved": draw([False, True]),
    }
    if draw([False, True]) and RELEASE >= 16:
        fields["attention_output_gate"] = True
    layer = build(**fields)
    if draw([False, True]):
        vars(layer.config).update(yarn_stretches_rope=True, yarn_rotary_scaling_factor=4.0)
        vars(layer.config).update(yarn_mscale=1.0, yarn_mscale_all_dim=0.0)
    packed = [None, packing([3, 7, 6]), packing([3, 6, 5], padded=[4, 6, 6]), packing([16])]
    compare(layer, FUSED, packed=packed[seed // 4], percent=draw([1.0, 0.5]))


@pytest.mark.parametrize("rows", [16, 40])
def test_a_packed_table_that_is_longer_than_any_sequence(rows):
    compare(build(**RMS), FUSED, packed=packing([3, 7, 6], longest=rows))


@pytest.mark.parametrize("name", ["te-rms", "te-layer", "apex-rms", "apex-layer", "megatron-apex"])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_other_libraries_norms(norms, name, zero_centered):
    layer = build(norms[name], num_query_groups=2)
    for norm in (layer.q_layernorm, layer.k_layernorm):
        norm.zero_centered_gamma = zero_centered  # apex's own modules take no notice.
    layer.k_layernorm.eps = 0.3
    compare(layer, FUSED)


def test_a_norm_on_the_keys_alone_and_a_frozen_weight():
    layer = build((IdentityOp, WrappedTorchNorm))
    layer.k_layernorm.weight.requires_grad_(False)
    compare(layer, FUSED)


def test_a_layer_without_rope_fuses_only_if_it_has_norms():
    compare(build(**RMS), FUSED, percent=0)
    compare(build(), 0, percent=0)


@since(13)
def test_a_layer_that_skips_rope():
    compare(build(**RMS, number=2, no_rope_freq=[0, 1]), FUSED)
    compare(build(number=2, no_rope_freq=[0, 1]), 0)
    compare(build(number=1, no_rope_freq=[0, 1]), FUSED)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(reentrant):
    def run(layer):
        def call(hidden_states, **rest):
            return torch.utils.checkpoint.checkpoint(
                lambda x: layer(x, **rest)[:1], hidden_states, use_reentrant=reentrant
            )

        return passes(layer, call)

    compare(build(**RMS), FUSED + 1, run)


def test_selective_recomputation():
    compare(build(**RMS, recompute_granularity="selective"), FUSED)


def test_positional_arguments():
    def run(layer):
        def call(hidden_states, rotary_pos_emb, **_):
            return layer(hidden_states, None, None, None, (rotary_pos_emb, rotary_pos_emb))

        return passes(layer, call)

    compare(build(**RMS), FUSED, run)


@pytest.mark.parametrize("fields", [{}, RMS, {"norm": WrappedTorchNorm}], ids=["none", "rms", "ln"])
@pytest.mark.parametrize("groups", [1, 4])
def test_what_is_saved_for_the_backward_pass(fields, groups):
    layer = build(**fields, num_query_groups=groups)

    def saved_bytes():
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            layer(**layers.arguments(layer))
        return sum(storage.nbytes() for storage in kept.values())

    stock = saved_bytes()
    layer.config.rope_fusion_requested = True
    # Here stock copies nothing, and keeps the projection alone. We keep it and a contiguous value.
    in_place = groups == 4 and fields == {"norm": WrappedTorchNorm}
    assert saved_bytes() <= stock + in_place * layers.TOKENS * 2 * 64 * 4


def under_autocast(layer):
    """Also records the dtypes that attention gets."""
    dtypes = []
    hook = layer.core_attention.register_forward_pre_hook(
        lambda _, args: dtypes.extend(x.element_size() for x in args[:3])
    )
    with hook:
        found = passes(layer, torch.autocast(DEVICE.type, torch.bfloat16)(layer.__call__))
    return found | {"sizes": torch.tensor(dtypes) * 1000}


def test_fp32_weights_under_autocast(norms):
    layer = build(norms["te-rms"], add_bias_linear=False)
    layer.core_attention = Sums()
    layer.linear_qkv = PlainLinear(layer.linear_qkv.weight)
    layer.linear_proj = PlainLinear(layer.linear_proj.weight)
    compare(layer, FUSED, under_autocast, tolerance=0.04)


class PlainLinear(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return torch.nn.functional.linear(x.to(self.weight.dtype), self.weight), None


@pytest.mark.parametrize("packed", [None, [3, 7, 6]])
def test_norms_that_widen_their_result_keep_running(norms, packed):
    layer = build(norms["te-rms"], dtype=torch.bfloat16)
    layer.q_layernorm.float(), layer.k_layernorm.float()
    layer.core_attention = Sums()
    options = {"packed": packed and packing(packed), "tolerance": 0.01}
    compare(layer, ROTATION_ONLY, says="do not return torch.bfloat16", **options)
    assert layer.core_attention.dtypes == (torch.float32, torch.float32, torch.bfloat16)


def test_fp32_weights_of_a_norm_that_keeps_its_inputs_dtype(norms):
    layer = build(norms["apex-rms"], dtype=torch.bfloat16)
    layer.q_layernorm.float(), layer.k_layernorm.float()
    compare(layer, FUSED, tolerance=0.04)


def test_weights_are_read_after_overlapped_gathering_has_delivered_them():
    """With the real hook. The two-process test has a real all-gather behind it."""
    layer = build(**RMS)
    weights = [layer.q_layernorm.weight, layer.k_layernorm.weight]
    values = [weight.detach().clone() for weight in weights]
    waiting = {}

    def deliver(weight, **_):
        weight.data.copy_(waiting.pop(weight))

    class Bucket:
        def __init__(self, weight):
            self.finish_param_sync = functools.partial(deliver, weight)

    wrapper = types.SimpleNamespace(
        use_forward_hook=True, overlap_param_gather_with_optimizer_step=False
    )
    wrapper.param_to_bucket_group = {weight: Bucket(weight) for weight in weights}
    wrapper.ddp_config = types.SimpleNamespace(align_param_gather=False)
    wrapper._finish_param_sync_for_bucket_group = lambda bucket: bucket.finish_param_sync()
    for module in layer.modules():
        module.register_forward_pre_hook(DistributedDataParallel._make_forward_pre_hook(wrapper))

    def run(layer):
        for weight, value in zip(weights, values, strict=True):
            weight.data.fill_(torch.nan)
            waiting[weight] = value
        return passes(layer)

    compare(layer, FUSED, run)


def test_the_warm_up_of_a_cuda_graph_runs_what_gets_captured():
    def hook_fn(module, inputs, outputs):
        return None

    layer = build(**RMS)
    for module in layer.modules():
        module.register_forward_hook(defined_in("transformer_engine.pytorch.graph", hook_fn))
    compare(layer, FUSED)


def _doubled(_, __, y):
    return 2 * y


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x):
        return super().forward(x) + x


CHANGES = {
    "has the hook _doubled": lambda layer: layer.k_layernorm.register_forward_hook(_doubled),
    "q_layernorm has the hook": lambda layer: layer.q_layernorm.register_forward_pre_hook(
        lambda _, args: (args[0] + 1,)
    ),
    "backward hook": lambda layer: layer.q_layernorm.register_full_backward_hook(
        lambda _, grads, __: (2 * grads[0],)
    ),
    "a forward of its own": lambda layer: setattr(layer.q_layernorm, "forward", torch.tanh),
    "whose code we do not know": lambda layer: setattr(layer.q_layernorm, "__class__", RMSNorm),
    "does not span one head": lambda layer: setattr(
        layer, "q_layernorm", torch.nn.RMSNorm((4, 16), 1e-5, device=DEVICE)
    ),
    "get_query_key_value_tensors of its own": lambda layer: setattr(
        layer,
        "get_query_key_value_tensors",
        lambda *a, **k: [x + 1 for x in type(layer).get_query_key_value_tensors(layer, *a, **k)],
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_a_running_layer_leaves_it_to_the_rotation(reason):
    layer = build(**RMS)
    compare(layer, FUSED)
    CHANGES[reason](layer)
    compare(layer, ROTATION_ONLY, says=reason)


def test_a_global_hook_sees_the_norms():
    def hook(module, _, y):
        return 2 * y if isinstance(module, torch.nn.RMSNorm) else y

    with torch.nn.modules.module.register_module_forward_hook(hook):
        compare(build(**RMS), ROTATION_ONLY, says="global")


@pytest.mark.parametrize(("name", "method"), [("te-rms", "op_forward"), ("apex-rms", "forward")])
def test_a_patched_library_norm_keeps_running(norms, monkeypatch, name, method):
    layer = build(norms[name])
    compare(layer, FUSED)
    stock = getattr(norms[name], method)
    monkeypatch.setattr(norms[name], method, functools.wraps(stock)(lambda *a: stock(*a) + 1))
    compare(layer, ROTATION_ONLY, says="whose code we do not know")


def test_a_memory_efficient_norm_keeps_running(norms):
    layer = build(norms["apex-rms"])
    layer.q_layernorm.memory_efficient = True
    compare(layer, ROTATION_ONLY, says="saves less")


def test_a_subclass_that_chooses_its_angles_is_fused():
    class Local(attention.SelfAttention):
        def forward(self, *args, rotary_pos_emb, **kwargs):
            return super().forward(*args, rotary_pos_emb=rotary_pos_emb * 3, **kwargs)

    compare(build(**RMS, cls=Local), FUSED)


def _shifting_results(stock):
    @functools.wraps(stock)
    def method(self, *args, **kwargs):
        query, *others = stock(self, *args, **kwargs)
        return query + 1, *others

    return method


@pytest.mark.parametrize("name", ["get_query_key_value_tensors", "_adjust_key_value_for_inference"])
@pytest.mark.parametrize("how", ["subclass", "patch before", "patch after"])
def test_another_packages_step_keeps_running(repatched, name, how):
    base = attention.SelfAttention
    if how != "patch before":
        mindspeed_rope.patch_all()
    cls = type("Theirs", (base,), {}) if how == "subclass" else base
    with pytest.MonkeyPatch.context() as later:
        patch = repatched if how == "patch before" else later
        patch.setattr(cls, name, _shifting_results(getattr(base, name)))
        mindspeed_rope.patch_all()
        compare(build(**RMS, cls=cls), ROTATION_ONLY, says="it runs tests.")


def test_another_packages_body_sees_the_angles(repatched):
    name = releases.attention_body_name()
    stock = getattr(attention.Attention, name)

    @functools.wraps(stock)
    def body(*args, rotary_pos_emb, **kwargs):
        return stock(*args, rotary_pos_emb=rotary_pos_emb * 3, **kwargs)

    repatched.setattr(attention.Attention, name, body)
    mindspeed_rope.patch_all()
    compare(build(**RMS), ROTATION_ONLY, says="has replaced Attention")


def test_a_fork_of_megatron_with_a_new_step(repatched):
    stock = attention.SelfAttention.get_query_key_value_tensors
    fork = types.FunctionType(stock.__code__, stock.__globals__, argdefs=stock.__defaults__)
    fork.__code__ = stock.__code__.replace(co_names=(*stock.__code__.co_names, "q_scale"))
    repatched.setattr(attention.SelfAttention, "get_query_key_value_tensors", fork)
    mindspeed_rope.patch_all()
    compare(build(**RMS), ROTATION_ONLY, says="uses q_scale")


def test_another_packages_dispatcher_keeps_running(monkeypatch):
    ours = attention.apply_rotary_pos_emb
    monkeypatch.setattr(attention, "apply_rotary_pos_emb", lambda *a, **k: ours(*a, **k) + 1)
    compare(build(**RMS), ROTATION_ONLY, says="has replaced apply_rotary_pos_emb")


@pytest.mark.parametrize("packed", [None, [3, 7, 6]])
def test_an_unknown_rotation_beneath_the_dispatcher_keeps_running(monkeypatch, packed):
    monkeypatch.setattr(f"{releases.ROPE_UTILS}._rotate_half", lambda x, *_: x.flip(-1))
    gate = {"attention_output_gate": True} if RELEASE >= 16 else {}
    mindspeed_rope.megatron.replacements.forget_warnings()
    with pytest.warns(UserWarning, match="_rotate_half"):
        compare(build(**RMS, **gate, num_query_groups=2), 0, packed=packed and packing(packed))


def test_keys_with_other_angles_or_offsets_than_the_queries():
    def run(layer):
        def call(rotary_pos_emb, **rest):
            return layer(rotary_pos_emb=(rotary_pos_emb, 2 * rotary_pos_emb), **rest)

        return passes(layer, call)

    compare(build(**RMS), ROTATION_ONLY, run, says="different angles")
    layer, packed = build(**RMS), copy.copy(packing([3, 7, 6]))
    layer.core_attention = Sums()
    packed.cu_seqlens_kv = packing([7, 3, 6]).cu_seqlens_kv
    compare(layer, ROTATION_ONLY, says="cu_seqlens_kv", packed=packed)


def test_equal_offsets_in_separate_tensors_are_fused():
    layer = build(**RMS)
    layer.core_attention = Sums()
    compare(layer, FUSED, packed=layers.packed_apart([3, 7, 6]))


def test_separate_offsets_are_read_once_until_they_change(monkeypatch):
    packed, equal = layers.packed_apart([3, 7, 6]), mock.Mock(wraps=torch.equal)
    q, k = packed.cu_seqlens_q, packed.cu_seqlens_kv
    monkeypatch.setattr(torch, "equal", equal)
    assert offsets.are_equal(q, k) and offsets.are_equal(q, k) and equal.call_count == 1
    k[1] += 1
    assert not offsets.are_equal(q, k) and not offsets.are_equal(q, k) and equal.call_count == 2
    with torch.inference_mode():  # Such a tensor counts no writes.
        k = layers.packed_apart([3, 7, 6]).cu_seqlens_kv
        assert offsets.are_equal(q, k)
        k[1] += 1
        assert not offsets.are_equal(q, k)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a failed assertion ends a device's context")
@pytest.mark.parametrize("alike", [True, False])
def test_a_captured_graph_follows_its_warm_up_and_checks_its_offsets(monkeypatch, alike):
    q = packing([3, 7, 6]).cu_seqlens_q
    same, other = (layers.packed_apart(n).cu_seqlens_kv for n in ([3, 7, 6], [7, 3, 6]))
    assert offsets.are_equal(q, same if alike else other) == alike
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch, "equal", mock.Mock(side_effect=AssertionError("a capture waited")))
    assert offsets.are_equal(q, same) == alike
    if alike:
        with pytest.raises(RuntimeError, match="--rope-fusion-scope rotation"):
            offsets.are_equal(q, other)


@pytest.mark.parametrize("field", ["cpu_offloading", "batch_invariant_mode"])
@pytest.mark.parametrize("fields", [{}, RMS], ids=["none", "rms"])
def test_modes_that_need_the_norm_modules(field, fields):
    def run(layer):
        # Only while the layer decides: Megatron's other modules would need their libraries.
        with layer.linear_qkv.register_forward_pre_hook(lambda *_: setattr(config, field, False)):
            setattr(config, field, True)
            return passes(layer)

    layer = build(**fields)
    config = layer.config
    compare(layer, ROTATION_ONLY if fields else FUSED, run, says=field if fields else None)


@pytest.mark.parametrize(
    ("backend", "failure", "capability", "says"),
    [
        ("auto", None, (9, 0), None),
        ("auto", None, (7, 0), "compute capability 8.0"),
        ("auto", "it cannot be loaded: Triton is 3.2.0", (9, 0), "Triton is 3.2.0"),
        ("apex", None, (9, 0), "the back end is apex"),
    ],
)
def test_a_gpu_keeps_the_norm_modules_without_triton(
    monkeypatch, backend, failure, capability, says
):
    pytest.importorskip("triton", "3.6")
    config = build(**RMS).config
    monkeypatch.setattr(backends, "load", lambda _: failure)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(qk_norms, "_device_obstacle", qk_norms._device_obstacle.__wrapped__)
    with mindspeed_rope.configure(backend=backend):
        why = qk_norms.reason_to_keep(config, torch.device("cuda", 0))
    assert says in why if says else why is None


@pytest.mark.slow
@since(21)
def test_under_torch_compile():
    def run(layer):
        torch.compiler.reset()
        return passes(layer, torch.compile(layer, backend="aot_eager", fullgraph=True))

    layer = build(**RMS, add_bias_linear=False)
    layer.core_attention = Sums()
    layer.linear_qkv = PlainLinear(layer.linear_qkv.weight)
    layer.linear_proj = PlainLinear(layer.linear_proj.weight)
    compare(layer, FUSED, run)
