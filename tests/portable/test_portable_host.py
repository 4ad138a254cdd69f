"""What `portable.enable()` switches on, for each kind of host."""

import importlib.machinery
import sys
import types

import pytest
import torch

from mindspeed_rope import portable


@pytest.fixture(autouse=True)
def switched_off():
    import megatron.training  # noqa: F401  Before any test pretends to be another host.

    portable.disable()
    yield
    portable.disable()


@pytest.fixture
def cpu_only(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "torch_npu", None)


def install(monkeypatch, name):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    monkeypatch.setitem(sys.modules, name, module)
    return module


def default_flags(monkeypatch):
    from megatron.training import arguments

    monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py"])
    monkeypatch.setenv("WORLD_SIZE", "2")
    args = arguments.parse_args()
    return args.distributed_backend, args.transformer_impl, args.gradient_accumulation_fusion


def test_cpu_takes_cuda_calls_and_gives_them_back(cpu_only, monkeypatch):
    from megatron.core.fusions import fused_bias_gelu

    def state():
        return torch.zeros, torch.Tensor.to, torch.cuda.Stream, fused_bias_gelu.bias_gelu

    before = state()
    parts = portable.enable()
    assert portable.enable() == parts
    assert parts[0].startswith("CPU")

    for device in "cuda", "cuda:0", torch.device("cuda"), torch.cuda.current_device():
        assert torch.zeros(1, device=device).device.type == "cpu"
        assert torch.nn.Linear(1, 1).to(device, torch.half).weight.device.type == "cpu"
    assert torch.zeros(1, device="meta").is_meta
    assert torch.zeros(1).type(torch.zeros(1).half().type()).dtype == torch.half
    assert not torch.cuda.is_available()
    assert fused_bias_gelu.bias_gelu is before[-1].__wrapped__
    assert default_flags(monkeypatch) == ("gloo", "local", False)

    portable.disable()
    assert state() == before
    assert torch.zeros(1).type() == "torch.FloatTensor"


def test_random_streams_are_separate_and_quiet(cpu_only, caplog):
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    portable.enable()
    tracker = CudaRNGStatesTracker()
    torch.manual_seed(1)
    tracker.add("side", 2)
    with tracker.fork("side"):
        inside = torch.rand(3)

    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(1)))
    assert inside.equal(torch.rand(3, generator=torch.Generator().manual_seed(2)))
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("installed", "count", "flags"),
    [
        ([], 2, ("nccl", "local", False)),
        (["transformer_engine"], 1, ("nccl", "transformer_engine", False)),
        (
            ["transformer_engine", "fused_weight_gradient_mlp_cuda"],
            0,
            ("nccl", "transformer_engine", True),
        ),
    ],
)
def test_a_gpu_keeps_what_it_has(cpu_only, monkeypatch, installed, count, flags):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in "transformer_engine", "fused_weight_gradient_mlp_cuda":
        monkeypatch.setitem(sys.modules, name, None)
    for name in installed:
        install(monkeypatch, name)
    before = torch.zeros, torch.cuda.current_device, torch.Tensor.type

    assert len(portable.enable()) == count
    assert (torch.zeros, torch.cuda.current_device, torch.Tensor.type) == before
    assert default_flags(monkeypatch) == flags


@pytest.fixture
def torch_npu(cpu_only, monkeypatch, tmp_path):
    """A stand-in package, whose source a test may replace."""
    package = tmp_path / "torch_npu"
    (package / "contrib").mkdir(parents=True)
    (package / "contrib" / "transfer_to_npu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["torch_npu"]
    yield package / "__init__.py"
    for name in "torch_npu.contrib", "torch_npu.contrib.transfer_to_npu":
        sys.modules.pop(name, None)
    sys.modules["torch_npu"] = None


@pytest.mark.parametrize(
    "source", ["class npu:\n    is_available = lambda: False\n", "raise ImportError('libhccl.so')"]
)
def test_torch_npu_without_a_device_means_cpu(torch_npu, source):
    torch_npu.write_text(source)

    assert portable.enable()[0].startswith("CPU")
    assert "torch_npu.contrib.transfer_to_npu" not in sys.modules
