"""The hccl back end: gloo moves the data, after ProcessGroupHCCL's checks."""

import functools

import torch
import torch.distributed as dist

# Gathering and broadcasting take any dtype. float64 reductions came with Ascend 950.
_REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64}
_REDUCED |= {torch.float16, torch.bfloat16, torch.float32}
_WIDENED = _REDUCED | {torch.bool, torch.uint8}
_BITWISE = dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR

# The methods of ProcessGroup, under their names in any torch, with the dtypes that they reduce.
_METHODS = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "reduce"), _WIDENED),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"), _REDUCED),
    **dict.fromkeys(
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"), _REDUCED
    ),
    **dict.fromkeys(("allgather", "all_gather_single", "_allgather_base", "broadcast"), None),
    **dict.fromkeys(("all_to_all_single", "alltoall_base", "alltoall", "send", "recv"), None),
}


def register():
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["cpu"])
    dist.is_hccl_available = lambda: True
    for name, dtypes in _METHODS.items():
        if method := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _checked(method, name, dtypes))


def _checked(method, name, dtypes):
    @functools.wraps(method)
    def collective(group, *args, **kwargs):
        if dist.get_backend(group) == "hccl":
            for argument in torch.utils._pytree.tree_leaves((args, kwargs)):
                _check(argument, name, dtypes)
        return method(group, *args, **kwargs)

    return collective


def _check(argument, name, dtypes):
    if isinstance(argument, torch.Tensor):
        if not argument.is_contiguous():
            raise RuntimeError("Tensors must be contiguous")
        if dtypes and argument.dtype not in dtypes:
            raise RuntimeError(f"HCCL {name}: Unsupported data type {argument.dtype}")
    elif any(getattr(argument, "reduceOp", None) == op for op in _BITWISE):
        raise RuntimeError("Cannot use a bitwise ReduceOp with HCCL")
