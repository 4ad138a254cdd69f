"""A patched model in the hands of the libraries that people use it with."""

import copy
import inspect
import pickle
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
import transformers
from diffusers.hooks import HookRegistry, ModelHook

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, patch_model, unpatch_model
from mindspeed_rope.models import instance
from tests.models.comparing import (
    assert_same,
    launches,
    outputs,
    outputs_and_gradients,
    patch_and_compare,
    randomized,
)
from tests.models.test_walk import build

WAN, FLUX = "WanTransformer3DModel", "FluxTransformer2DModel"
DEFAULT_SIZES = instance.MIN_ELEMENTS
BOTH = pytest.mark.parametrize("name", ["qwen3", WAN])


def tiny(name="qwen3"):
    return build(name, **{"num_hidden_layers" if name.islower() else "num_layers": 2})


def fuses_like(expected, model, inputs):
    with launches() as counts:
        assert_same(outputs_and_gradients(model, inputs), expected)
    return counts


@BOTH
def test_only_the_instance_changes_and_unpatching_restores_it(name):
    (model, inputs), (other, _) = tiny(name), tiny(name)
    classes = {type(module) for module in model.modules()}
    scopes = [vars(cls) for cls in classes] + [vars(inspect.getmodule(cls)) for cls in classes]
    before = [dict(scope) for scope in scopes]
    attributes = [dict(vars(module)) for module in model.modules()]
    state = model.state_dict(keep_vars=True)

    patch_model(model)
    report = patch_model(model)
    assert all(now == then for now, then in zip(scopes, before, strict=True))
    assert {type(module) for module in model.modules()} == classes
    assert all(
        a is b
        for a, b in zip(model.state_dict(keep_vars=True).values(), state.values(), strict=True)
    )
    assert list(model.state_dict()) == list(state)
    assert inspect.signature(model.forward) == inspect.signature(other.forward)

    assert unpatch_model(model) == list(report.fused)
    assert [vars(module).keys() for module in model.modules()] == [a.keys() for a in attributes]
    with launches() as counts:
        assert torch.equal(outputs(model, inputs)[0], outputs(other, inputs)[0])
    assert not counts and unpatch_model(model) == []


def test_the_report_names_what_was_fused_and_why_something_was_left():
    model, _ = tiny()
    model.model.layers[1].self_attn.forward = lambda *args, **kwargs: None
    report = patch_model(model)
    assert report.fused["model.layers.0.self_attn"] == ("RoPE", "QK norm")
    assert list(report.left) == ["model.layers.1.self_attn"]
    assert "fused model.layers.*.input_layernorm: RMSNorm (2 modules)" in str(report)
    assert "something else has replaced its forward" in str(report)


@pytest.mark.parametrize("function", [patch_model, unpatch_model])
def test_what_is_not_a_module_is_refused(function):
    with pytest.raises(ParametersInvalid, match="model is a str"):
        function("Qwen/Qwen3-1.7B")


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generation_with_a_cache(options):
    model, inputs = tiny()
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    mask = torch.tensor([[0, 0] + [1] * 5, [1] * 7])
    expected = model.generate(inputs["input_ids"], attention_mask=mask, **options)
    patch_model(model)
    with launches() as counts, torch.inference_mode():
        found = model.generate(inputs["input_ids"], attention_mask=mask, **options)
    assert counts["QK norm"] == 2 * 6 and torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits)


@pytest.mark.parametrize(("name", "reentrant"), [("qwen3", True), ("qwen3", False), (FLUX, False)])
def test_gradient_checkpointing_from_the_first_call(name, reentrant):
    model, inputs = tiny(name)
    expected = outputs_and_gradients(model.train(), inputs)
    patch_model(model)
    if name == FLUX:
        model.enable_gradient_checkpointing()
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert fuses_like(expected, model, inputs)["QK norm"] == (10 if name == FLUX else 4)


@BOTH
@pytest.mark.parametrize("first", ["lora", "patch"])
def test_lora(name, first):
    def with_lora(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj", "to_q", "to_k"])
        return randomized(peft.get_peft_model(model, config))

    (stock, inputs), (model, _) = tiny(name), tiny(name)
    expected = outputs_and_gradients(with_lora(stock), inputs)
    assert any("lora_A" in key for key in expected)
    if first == "patch":
        patch_model(model)
    model = with_lora(model)
    if first == "lora":
        patch_model(model)
    assert fuses_like(expected, model, inputs)["QK norm"] == 2


def test_a_norm_that_peft_trains_is_its_own_copy():
    def with_copied_norm(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["q_norm"])
        return randomized(peft.get_peft_model(model, config))

    (stock, inputs), (model, _) = tiny(), tiny()
    patch_model(model)
    fuses_like(
        outputs_and_gradients(with_copied_norm(stock), inputs), with_copied_norm(model), inputs
    )


@BOTH
def test_a_deep_copy_is_patched_and_uses_its_own_parameters(name):
    model, inputs = tiny(name)
    expected = outputs_and_gradients(model, inputs)
    patch_model(model)
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    unpatch_model(model)
    assert fuses_like(expected, twin, inputs)["QK norm"] == 2


def test_a_pickled_model_loads_unpatched_and_without_this_package():
    model, inputs = tiny()
    expected = outputs_and_gradients(model, inputs)
    patch_model(model)
    data = pickle.dumps(model)
    assert b"mindspeed_rope." not in data
    assert not fuses_like(expected, loaded := pickle.loads(data), inputs)
    assert patch_and_compare(loaded, inputs)[1]["QK norm"] == 2


def test_a_shallow_copy_runs_its_own_attributes():
    norm, x = tiny()[0].model.norm, torch.randn(2, 3, 64)
    patch_model(norm)
    twin = copy.copy(norm)
    twin.variance_epsilon = 1.0
    assert torch.equal(twin(x), type(norm).forward(twin, x))
    assert not any(map(callable, vars(twin).values()))  # cloudpickle would store our code.


def test_a_data_parallel_replica_uses_its_own_parameters():
    norm = tiny()[0].model.norm
    patch_model(norm)
    replica, x = norm._replicate_for_data_parallel(), torch.randn(2, 3, 64)
    replica.weight = norm.weight * 2
    with launches() as counts:
        torch.testing.assert_close(replica(x), norm(x) * 2)
    assert counts["norm"] == 2


def test_the_trainer_takes_the_same_steps(tmp_path):
    def trained(patch):
        model, inputs = tiny()
        if patch:
            patch_model(model)
        data = [{"input_ids": row, "labels": row} for row in inputs["input_ids"]]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[],
            gradient_checkpointing=True, disable_tqdm=True,
        )  # fmt: skip
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")

    expected = trained(False).state_dict()
    with launches() as counts:
        assert_same(trained(True).state_dict(), expected)
    assert counts["QK norm"] == 8


@BOTH
@pytest.mark.parametrize("first", ["offload", "patch"])
def test_accelerates_offloading(name, first):
    model, inputs = tiny(name)
    expected = outputs(model, inputs)
    if first == "patch":
        patch_model(model)
    accelerate.cpu_offload(model, "cpu")
    if first == "offload":
        report = patch_model(model)
        assert not any("QK norm" in kinds for kinds in report.fused.values())
        assert all("has a hook" in reason for reason in report.left.values())
    with launches() as counts:
        torch.testing.assert_close(outputs(model, inputs), expected)
    assert counts["RoPE"] == 2 and not counts["QK norm"]  # A hook fetches each norm's weight.
    unpatch_model(model)
    with launches() as counts:
        assert torch.equal(outputs(model, inputs)[0], expected[0])
    assert not counts


@pytest.mark.parametrize("first", ["hook", "patch"])
def test_diffusers_hooks(first):
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return output * 2

    def hook(model):
        HookRegistry.check_if_exists_or_initialize(model.blocks[0]).register_hook(Doubling(), "x2")
        return model

    (stock, inputs), (model, _) = tiny(WAN), tiny(WAN)
    for step in (hook, patch_model) if first == "hook" else (patch_model, hook):
        step(model)
    expected = outputs_and_gradients(hook(stock), inputs)
    assert fuses_like(expected, model, inputs)["residual"] == 4
    unpatch_model(model)
    assert not fuses_like(expected, model, inputs)


@pytest.mark.parametrize(
    ("name", "part"), [("qwen3", "model.layers.0.self_attn.k_norm"), (WAN, "blocks.0.norm2")]
)
def test_a_hook_on_a_norm_still_runs(name, part):
    model, inputs = tiny(name)
    patch_model(model)
    model.get_submodule(part).register_forward_hook(lambda module, args, output: output * 3)
    found = outputs_and_gradients(model, inputs)
    unpatch_model(model)
    assert_same(found, outputs_and_gradients(model, inputs))


def test_fused_projections_and_a_processor_that_is_set_later():
    model, inputs = tiny(FLUX)
    patch_model(model)
    model.fuse_qkv_projections()
    assert patch_and_compare(model, inputs)[1]["QK norm"] == 5

    class Silent:
        def __call__(self, attn, hidden_states, *args, **kwargs):
            return hidden_states * 0

    model.single_transformer_blocks[0].attn.set_processor(Silent())
    found = outputs_and_gradients(model, inputs)
    unpatch_model(model)
    assert_same(found, outputs_and_gradients(model, inputs))


@pytest.mark.parametrize(
    ("name", "fields", "inputs"),
    [
        (WAN, {}, {"timestep": torch.rand(2, 8)}),
        (
            "QwenImageTransformer2DModel",
            {"zero_cond_t": True},
            {"img_shapes": [[(1, 2, 4), (1, 2, 4)]] * 2},
        ),
    ],
    ids=["Wan", "Qwen-Image"],
)
def test_a_modulation_for_each_token(name, fields, inputs):
    model, usual = build(name, **fields)
    assert patch_and_compare(model, usual | inputs)[1]["modulation"] >= 3


def test_by_default_a_short_prompt_is_fused_and_decoding_on_a_cpu_is_left(monkeypatch):
    monkeypatch.setattr(instance, "MIN_ELEMENTS", DEFAULT_SIZES)
    model, inputs = tiny()
    report = patch_model(model)
    with launches() as counts:
        model.generate(inputs["input_ids"], max_new_tokens=3, min_new_tokens=3)
    assert counts == {"RoPE": 2, "QK norm": 2, "norm": 5}
    assert "left on a CPU under 131,072 elements: a call with one token" in str(report)


@pytest.mark.parametrize(("name", "count"), [(WAN, 2), (FLUX, 5)])
def test_by_default_a_small_block_fuses_only_its_rotation_and_qk_norm(name, count, monkeypatch):
    monkeypatch.setattr(instance, "MIN_ELEMENTS", DEFAULT_SIZES)
    report, counts = patch_and_compare(*tiny(name))
    assert counts == {"RoPE": count, "QK norm": count}
    assert "left under 131,072 elements (2,097,152 on an accelerator): gated" in str(report)


@pytest.mark.parametrize("name", [pytest.param("qwen3", marks=pytest.mark.slow), WAN])
def test_a_later_compile_gets_one_graph_of_the_librarys_code(name):
    model, inputs = tiny(name)
    expected = outputs_and_gradients(model, inputs)
    patch_model(model)
    model.compile(backend="eager", fullgraph=True)
    assert not fuses_like(expected, model, inputs)


@pytest.mark.slow
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    model, inputs = build(WAN, num_layers=3)
    expected, graphs = outputs(model, inputs), []
    patch_model(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(outputs(model, inputs), expected)
    assert len(graphs) == 1


def test_a_model_is_patched_before_it_has_weights():
    (stock, inputs), (model, _) = tiny(WAN), tiny(WAN)
    buffers = dict(model.named_buffers())
    with torch.device("meta"):
        patch_model(model.to("meta"))
        model(**{name: tensor.to("meta") for name, tensor in inputs.items()})
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    assert fuses_like(outputs_and_gradients(stock, inputs), model, inputs)["QK norm"] == 2


def test_eager_rounding_gives_the_librarys_bits():
    model, inputs = tiny(WAN)
    expected = outputs(model, inputs)
    patch_model(model)
    with mindspeed_rope.configure(rounding="eager"):
        assert torch.equal(outputs(model, inputs)[0], expected[0])


@pytest.mark.slow
def test_neither_library_is_imported():
    code = "import sys, torch, mindspeed_rope; mindspeed_rope.patch_model(torch.nn.RMSNorm(8))"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code + "; print(*sys.modules)"], text=True
    ).split()
    assert not {"transformers", "diffusers"} & set(loaded)
