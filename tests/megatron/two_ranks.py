"""One of two processes that compare fused layers with stock: `python -m ... RANK FILE`."""

import contextlib
import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.torch_norm import WrappedTorchNorm

import mindspeed_rope
from mindspeed_rope import portable, samples
from tests.megatron.layers import FUSED, build, compare, packing
from tests.megatron.megatron_calls import DEVICE
from tests.targets import counting

RMS = {"norm": WrappedTorchNorm, "normalization": "RMSNorm"}


@contextlib.contextmanager
def groups(**sizes):
    parallel_state.initialize_model_parallel(**sizes)
    yield sizes
    parallel_state.destroy_model_parallel()


def with_own_weights(layer):
    """Each rank's share of a projection differs from the other's."""
    for parameter in layer.parameters():
        if getattr(parameter, "tensor_model_parallel", False):
            parameter.data = parameter.data.roll(3 * dist.get_rank(), 0)
    return layer


def tensor_parallel():
    with groups(tensor_model_parallel_size=2) as sizes:
        for count, gate, packed in (
            (2, False, None),
            (2, True, packing([3, 7, 6])),
            (1, False, packing([3, 7, 6])),
            (1, True, None),
        ):
            layer = build(**RMS, **sizes, num_query_groups=count, attention_output_gate=gate)
            compare(with_own_weights(layer), FUSED, packed=packed)
        compare(with_own_weights(build(**sizes, mla=True)), FUSED)
        # The projection gathers the sequence, so the layer's input has half of the tokens.
        layer = build(**sizes, num_query_groups=2, sequence_parallel=True)
        compare(with_own_weights(layer), FUSED, rows=32)


def context_parallel():
    with groups(context_parallel_size=2) as sizes:
        for fields in (RMS | {"num_query_groups": 2}, {"mla": True}):
            for packed in (None, packing([8, 20, 4])):
                compare(build(**fields, **sizes), FUSED, packed=packed)


def overlapped_gathering():
    def train(fused):
        config = samples.config(
            qk_layernorm=True, normalization="RMSNorm", apply_rope_fusion=fused, init_method_std=0.2
        )
        overlap = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            bucket_size=1,  # So that no other module's hook gathers a norm's weight.
        )
        model = DistributedDataParallel(config, overlap, samples.gpt(config, DEVICE))
        settings = OptimizerConfig(lr=0.03, use_distributed_optimizer=True, clip_grad=0.0)
        settings.overlap_param_gather = True
        optimizer, losses = get_megatron_optimizer(settings, [model]), []
        for _ in range(3):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            loss = model(**samples.batch(16, 2 + dist.get_rank(), DEVICE)).mean()
            loss.backward()
            model.finish_grad_sync()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with groups():
        stock = train(False)
        with counting() as calls:
            ours = train(True)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    assert stock[-1] < stock[0] - 0.5 and sum(calls.values()) == 3 * 2 * FUSED, (stock, calls)


if __name__ == "__main__":
    portable.enable()
    mindspeed_rope.patch_all()
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
    for check in (tensor_parallel, context_parallel, overlapped_gathering):
        check()
        print("passed", check.__name__, flush=True)
    dist.destroy_process_group()
