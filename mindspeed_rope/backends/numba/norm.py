"""Turn an AdaLayerNorm call into jobs for the CPU kernels."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..memory import empty
from ..norm_call import Norm
from . import launcher, norm_kernels
from .norm_kernels import MAX_HIDDEN, Job
from .norm_rows import BFLOAT16, FLOAT16, FLOAT32, WIDTH

_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_ABSENT = (0, FLOAT32, 0, 0, 0)


def decline_norm(norm: Norm) -> str | None:
    x = norm.x
    if not x.is_cpu:
        return f"it runs on CPU, and x is on {x.device.type}"
    for tensor in norm[:5]:
        if tensor is not None and tensor.dtype not in _KINDS:
            return f"it has no {tensor.dtype} kernel"
    if x.shape[2] > MAX_HIDDEN:
        return f"its limit is a hidden size of {MAX_HIDDEN}"
    return None


def normalize(norm: Norm) -> Tensor:
    x = norm.x
    y = empty(x.shape, x)
    job = _job(x.shape[0] * x.shape[1], norm, y)
    launcher.run(norm_kernels.forward_kernel(_KINDS[x.dtype]), job, y.nbytes)
    return y


def norm_grads(norm: Norm, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    x = norm.x
    batch, tokens, hidden = x.shape
    varies = norm.scale.shape[1] > 1
    grads = norm.empty_grads(wanted)
    # Blocks depend on the shape alone, so the sums are the same on any number of threads.
    block = min(max(batch * tokens // 64, 32), 256)
    blocks, vectors = -(-tokens // block), -(-hidden // WIDTH)
    job = _job(batch * blocks, norm, grad, *grads)
    job.block, job.blocks, job.scale_varies = block, blocks, varies
    summing = wanted[1] or wanted[2] or wanted[4] or (wanted[3] and not varies)
    if summing:
        sums = empty((job.units, 2 + varies, vectors * WIDTH), x, torch.float32)
        job.sums, job.slots = sums.data_ptr(), 2 + varies
    launcher.run(norm_kernels.backward_kernel(_KINDS[x.dtype], varies), job, 2 * x.nbytes)
    if summing:
        job.claimed, job.units = 0, vectors
        launcher.run(norm_kernels.finish_kernel(), job, sums.nbytes)
    return grads


def _job(units: int, norm: Norm, *others: Tensor | None) -> Job:
    operands: list[int] = []
    for tensor in (*norm[:5], *others):
        operands += _ABSENT if tensor is None else _operand(tensor)
    job = Job(0, 0, units, *norm.x.shape, norm.eps)
    # Several times faster than filling ctypes arrays.
    struct.pack_into(f"{len(operands)}q", job, Job.x.offset, *operands)
    return job


def _operand(tensor: Tensor) -> tuple[int, ...]:
    dtype, strides = tensor.dtype, tensor.stride()
    address, kind, size = tensor.data_ptr(), _KINDS[dtype], dtype.itemsize
    if len(strides) == 1:
        return address, kind, 0, 0, strides[0] * size
    token_step = strides[1] * size if tensor.shape[1] > 1 else 0
    return address, kind, strides[0] * size, token_step, strides[2] * size
