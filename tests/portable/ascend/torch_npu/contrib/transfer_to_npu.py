"""Send CUDA's calls to the NPU, on import. What torch_npu's lists leave out still means CUDA."""

import functools
import warnings

import torch
import torch._dynamo
import torch.distributed as dist
import torch.utils._device
import torch.utils._triton
from triton.backends.nvidia.driver import CudaDriver

from torch_npu import npu

_TAKING_A_DEVICE = {
    torch: """
        arange as_tensor empty empty_like empty_strided eye frombuffer full full_like linspace load
        logspace normal ones ones_like rand rand_like randint randint_like randn randn_like randperm
        scalar_tensor set_default_device tensor tril_indices triu_indices zeros zeros_like
    """,
    torch.Tensor: "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to",
    torch.nn.Module: "to to_empty",
    torch.utils._device.DeviceContext: "__init__",
}


def _moved(device, indices):
    if indices and type(device) is int:
        return "cpu"
    named = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "npu"))
    return "cpu" if named else device


def _redirected(function):
    @functools.wraps(function)
    def on_npu(*args, **kwargs):
        args = [_moved(arg, function.__name__ in ("to", "to_empty")) for arg in args]
        for name in kwargs.keys() & {"device", "map_location"}:
            kwargs[name] = _moved(kwargs[name], True)
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return on_npu


def _with_hccl(function):
    def renamed(value):
        return value.replace("nccl", "hccl") if type(value) is str else value

    @functools.wraps(function)
    def create(*args, **kwargs):
        if "backend" in kwargs:
            kwargs["backend"] = renamed(kwargs["backend"])
        return function(*map(renamed, args), **kwargs)

    return create


torch.utils._device._device_constructors()  # It must list the functions as they were.
warnings.filterwarnings("once")
warnings.warn(
    "\n    The torch.Tensor.cuda and torch.nn.Module.cuda are replaced with torch.Tensor.npu",
    ImportWarning,
    stacklevel=1,
)
warnings.warn(
    "torch.jit.script and torch.jit.script_method will be disabled by transfer_to_npu",
    RuntimeWarning,
    stacklevel=1,
)

for name in npu.__all__:
    setattr(torch.cuda, name, getattr(npu, name))
    if name in torch.cuda.random.__all__:
        setattr(torch.cuda.random, name, getattr(npu, name))
for owner, names in _TAKING_A_DEVICE.items():
    for name in names.split():
        setattr(owner, name, _redirected(getattr(owner, name)))
torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
torch.nn.Module.cuda = torch.nn.Module.npu

dist.init_process_group = _with_hccl(dist.init_process_group)
dist.distributed_c10d._new_group_with_tag = _with_hccl(dist.distributed_c10d._new_group_with_tag)
dist.is_nccl_available = dist.is_hccl_available

torch.jit.script = lambda function, *args, **kwargs: function
torch.utils._triton.has_triton = lambda **kwargs: False
CudaDriver.is_active = staticmethod(lambda: False)  # A Triton launch then finds no driver.
