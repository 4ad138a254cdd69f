"""The norm family beside offloading, saved-tensor hooks, subclasses and tracers."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from mindspeed_rope import configure, gated_residual, gated_residual_norm, layernorm_scale_shift
from tests.ops.norm.norm_reference import NAMES, check, definition, fused, inputs, leaves, passes
from tests.targets import counting

GATED = "BH", "B1H", "BH"  # A shift that is unlike its scale is saved too.


def _assert_close(found, expected, **tolerance):
    assert list(found) == list(expected)
    for name, value in found.items():
        torch.testing.assert_close(
            value, expected[name], **tolerance or {"rtol": 1e-4, "atol": 1e-4}
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_freed_memory_is_an_error(name, when):
    tensors = leaves(inputs((2, 3, 32), layouts=GATED))
    _, y = fused(*tensors)
    tensors[NAMES.index(name)].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{name} has shape .* freed or offloaded"):
        fused(*tensors) if when == "forward" else y.sum().backward()


@pytest.mark.parametrize("kind", ["layer", "none"])
@pytest.mark.parametrize("layouts", [GATED, ("BSH",) * 3])
def test_a_saved_tensor_hook_that_hands_back_bf16(kind, layouts):
    tensors = inputs((2, 3, 32), layouts=(None, None, layouts[2]) if kind == "none" else layouts)
    tensors[1:3] = (None, None) if kind == "none" else tensors[1:3]
    grad = torch.randn(2, 3, 32)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda saved: saved):
        found = passes(lambda *args: fused(*args, kind=kind), tensors, grad)
    _assert_close(found, passes(definition(kind), tensors, grad), rtol=0.05, atol=0.05)


def test_modulation_made_under_inference_mode_can_be_trained_with():
    tensors = inputs((2, 3, 32), layouts=GATED)
    with torch.inference_mode():
        scale, shift, gate = (tensors[i].clone() for i in (3, 4, 6))

    def function(x, weight, bias, _, __, branch, ___, eps):
        return fused(x, weight, bias, scale, shift, branch, gate, eps)

    check(tensors, wanted=(True, True, True, False, False, True, False), function=function)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_second_derivatives_batched_gradients_and_torch_func(kind):
    tensors = inputs((2, 2, 8), layouts=GATED, affine="w")
    present = [index for index, tensor in enumerate(tensors) if tensor is not None]

    def derivatives(function):
        def loss(*given):
            arguments = dict(zip(present, given, strict=True))
            return sum(y.sin().sum() for y in function(*map(arguments.get, range(7)), 1e-5))

        given = leaves([tensors[index] for index in present])
        hessian = torch.autograd.functional.hessian(loss, tuple(given), vectorize=True)
        first = torch.autograd.grad(loss(*given), given, torch.ones(2), is_grads_batched=True)
        return hessian, first, torch.func.grad(loss)(*given)

    found = derivatives(lambda *args: fused(*args, kind=kind))
    torch.testing.assert_close(found, derivatives(definition(kind)), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_dtensor_sharded_over_tokens(kind):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    tensors, grad = inputs((2, 4, 32), layouts=GATED, affine="w"), torch.randn(2, 4, 32)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        *shards, grad_shard = (
            t
            if t is None
            else distribute_tensor(t, mesh, [Shard(1) if t.shape == grad.shape else Replicate()])
            for t in (*tensors, grad)
        )
        found = passes(lambda *args: fused(*args, kind=kind), shards, grad_shard)
        assert found["y"].placements == (Shard(1),)
        found = {name: value.full_tensor() for name, value in found.items()}
    finally:
        dist.destroy_process_group()
    _assert_close(found, passes(definition(kind), tensors, grad))


class _Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.modulation = torch.nn.RMSNorm(32), torch.nn.Linear(8, 96)

    def forward(self, x, time):
        gate, scale, shift = self.modulation(time).chunk(3, -1)
        x, y = gated_residual_norm(self.norm, x, x.sin(), gate, scale, shift)
        return gated_residual(x, y, gate)


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["export", "compile"])
def test_a_traced_block_keeps_its_kernels_and_gradients_at_every_length(tracer):
    block, time = _Block(), torch.randn(2, 8)
    if tracer == "export":
        lengths = {1: torch.export.Dim("tokens", min=2)}, None
        program = torch.export.export(block, (torch.randn(2, 5, 32), time), dynamic_shapes=lengths)
        traced = program.run_decompositions().module()
    else:
        traced = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 5, 32), torch.randn(2, 7, 32)):
        grads = []
        for function in (block, traced):
            with counting() as calls:
                loss = function(x, time).square().sum()
                grads.append(torch.autograd.grad(loss, list(function.parameters())))
            assert calls == {"numba": 4}
        torch.testing.assert_close(*grads)


def test_eps_may_be_a_numpy_number():
    norm, (x, scale) = torch.nn.LayerNorm(8, np.float32(0.5)), torch.randn(2, 1, 3, 8)
    with configure(backend="torch"):
        found = layernorm_scale_shift(norm, x, scale, None)
    torch.testing.assert_close(found, norm(x) * (1 + scale))
