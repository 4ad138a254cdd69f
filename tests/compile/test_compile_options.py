"""Options, reports, devices, and the hand-over to Inductor with its caches."""

import logging

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.torch_version import TorchVersion

import mindspeed_rope
from mindspeed_rope.compile import backend
from tests.compile import spellings
from tests.compile.compiling import assert_like_eager, fused, matching, norm_inputs, rope_inputs
from tests.targets import counting


def two_patterns(x, cos, sin):
    return spellings.half_chunk(spellings.complex_partial(x, cos, sin), cos, sin)


def test_a_pattern_can_be_switched_off_and_the_log_says_what_happened(caplog):
    with caplog.at_level(logging.INFO, "mindspeed_rope.compile"), matching() as found:
        compiled = fused(two_patterns, {"mindspeed_rope.half": False})
        assert_like_eager(compiled, two_patterns, rope_inputs(), learned=0)
    assert found == {"complex": 1}
    assert "fused {'complex': 1}" in caplog.text
    (left,) = (line for line in caplog.messages if "left half" in line)
    assert "spellings.py" in left and "off on cpu" in left


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mindspeed_rope.halves": False}, "must be one of .*mindspeed_rope.half, "),
        ({"mindspeed_rope.half": "off"}, "mindspeed_rope.half is 'off'; it must be True or False"),
        ({"mindspeed_rope.compiler": "inductor", "no_such_option": 1}, "no_such_option"),
        ({"mindspeed_rope.compiler": "inductor", "mindspeed_rope.mode": "fastest"}, "fastest"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        fused(spellings.half_chunk, options)(*rope_inputs())


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0+cpu"))
    with pytest.raises(mindspeed_rope.ParametersInvalid, match=r"2\.11 or later.*2\.10\.0"):
        backend(torch.fx.symbolic_trace(torch.nn.ReLU()), [])


@pytest.mark.parametrize(
    "settings, patches",
    [
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True}),
        ({"options": {"mindspeed_rope.half": True, "max_fusion_size": 9}}, {"max_fusion_size": 9}),
        ({"options": {"mindspeed_rope.mode": "reduce-overhead"}}, {"triton.cudagraphs": True}),
    ],
)
def test_mode_and_options_reach_inductor(monkeypatch, settings, patches):
    seen = []

    def compile_fx(module, inputs, config_patches, **_):
        seen.append(config_patches)
        return module

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compiler.reset()
    torch.compile(spellings.half_chunk, backend="mindspeed_rope", **settings)(*rope_inputs())
    assert seen == [patches]


def test_a_compiled_function_follows_configure():
    compiled, inputs = fused(spellings.half_chunk), rope_inputs()
    with matching() as found:
        for name in ("numba", "torch", "numba", "torch"):
            with mindspeed_rope.configure(backend=name), counting() as calls:
                compiled(*inputs)
            assert calls == {name: 1}
    assert found == {"half": 2}


def test_one_options_dictionary_changed_between_compiles():
    torch.compiler.reset()
    options, inputs = {"mindspeed_rope.compiler": "eager"}, rope_inputs()
    for on in (True, False, True):
        options["mindspeed_rope.half"] = on
        with counting() as calls:
            torch.compile(spellings.half_chunk, backend="mindspeed_rope", options=options)(*inputs)
        assert bool(calls) == on


@pytest.mark.parametrize(
    "options, expected",
    [({}, {}), ({"mindspeed_rope.half": True}, {"half": 1})],
)
def test_other_devices_are_rewritten_only_on_request(options, expected):
    inputs = [tensor.to("meta") for tensor in rope_inputs()]
    with matching() as found:
        assert fused(two_patterns, options)(*inputs).is_meta
    assert found == expected


@pytest.mark.slow
def test_inductor_trains_every_pattern_and_keeps_its_settings():
    def function(x, cos, sin, scale):
        for rotation in (spellings.interleaved_in_fp32, spellings.strided_writes, two_patterns):
            x = rotation(x, cos, sin)
        y = spellings.half_head_first(spellings.rms(x), cos, sin).transpose(1, 2)
        x = x.flatten(2) + scale[:, None] * y.view(x.shape[0], -1, 256)
        h = spellings.norm_plain(x, scale, scale)
        y += 1
        return h + x

    torch.compiler.reset()
    before = config.get_config_copy()
    compiled = torch.compile(
        function, backend="mindspeed_rope", fullgraph=True, options={"max_fusion_size": 9}
    )
    with matching() as found, counting() as calls:
        for tokens in (16, 21):
            inputs = rope_inputs(shape=(2, tokens, 4, 64))
            for tensor in inputs:
                torch._dynamo.mark_dynamic(tensor, 1)
            inputs = (*inputs, norm_inputs(shape=(2, 1, 256))[1])
            x = inputs[0].requires_grad_()
            y, exact = compiled(*inputs), function(*(t.double() for t in inputs)).float()
            grad = torch.randn_like(y)
            torch.testing.assert_close(y, exact)
            torch.testing.assert_close(*(torch.autograd.grad(t, x, grad) for t in (y, exact)))
    once = dict.fromkeys(("interleaved", "strided_writes", "complex", "adalayernorm"), 1)
    assert found == {"half": 2, "qk_norm": 1, "residual_norm": 1, **once}
    assert calls == {"numba": 24}
    assert config.get_config_copy() == before


@pytest.mark.slow
def test_caches_on_disk_serve_only_graphs_with_the_same_settings():
    inputs = rope_inputs()

    def run(options, **settings):
        torch.compiler.reset()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        compiled = torch.compile(spellings.half_chunk, backend="mindspeed_rope", options=options)
        with mindspeed_rope.configure(**settings), matching() as found, counting() as calls:
            torch.testing.assert_close(compiled(*inputs), spellings.half_chunk(*inputs))
        return found, calls, counters["aot_autograd"]["autograd_cache_hit"] - hits

    variants = [({}, {}), ({"mindspeed_rope.half": False}, {}), ({}, {"backend": "torch"})]
    expected = [({"half": 1}, {"numba": 1}), ({}, {}), ({"half": 1}, {"torch": 1})]
    # The first round fills the caches, unless an earlier run of the tests has.
    assert [run(options, **settings)[:2] for options, settings in variants] == expected
    assert [run(options, **settings) for options, settings in variants] == [
        (*outcome, 1) for outcome in expected
    ]
