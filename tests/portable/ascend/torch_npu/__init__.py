"""What `import torch_npu` gives: the operators, `torch.npu`, and the hccl back end."""

import functools
import logging
import sys

import torch

from mindspeed_rope.runtime import backends
from tests.backends.vendor import npu_stand_in

from . import hccl, npu

_installed = npu_stand_in.installed()  # Closing it, or dropping it, would remove the operators.
_operators = _installed.__enter__().torch_npu
npu.utils = _operators.npu.utils
npu.is_jit_compile_false = _operators.npu.is_jit_compile_false
backends.ORDER["cpu"] = backends.ORDER["npu"]


def __getattr__(name):
    return getattr(_operators, name)


def _without_cuda(*args, **kwargs):
    raise AssertionError("Torch not compiled with CUDA enabled")


def _without_nvtx(*args, **kwargs):
    raise RuntimeError("NVTX functions not installed. Are you sure you have a CUDA build?")


def _named_for_npu(type_of):
    @functools.wraps(type_of)
    def type_(self, dtype=None, *args, **kwargs):
        if dtype is None:
            return type_of(self).replace("torch.", "torch.npu.")
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.npu.", "torch.")
        return type_of(self, dtype, *args, **kwargs)

    return type_


# torch_npu is built for the torch that has no CUDA.
torch.version.cuda = None
torch.cuda._lazy_init = _without_cuda
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _without_nvtx
# torch itself must not look for a device behind these tensors.
torch.accelerator.is_available = lambda: False
torch.accelerator.current_accelerator = lambda check_available=False: None
# Nor is Megatron to notice that the host and the device share a generator.
logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
    lambda record: "CPU RNG state changed" not in record.getMessage()
)

torch.npu = sys.modules["torch.npu"] = npu
torch.Tensor.npu = torch.nn.Module.npu = lambda self, *args, **kwargs: self
torch.Tensor.is_npu = property(lambda self: self.device.type == "cpu")
torch.Tensor.pin_memory = lambda self, device=None: self
torch.Tensor.record_stream = lambda self, stream: None
torch.Tensor.type = _named_for_npu(torch.Tensor.type)
hccl.register()
