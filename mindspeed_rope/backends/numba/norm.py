"""Turn a call of the norm family into jobs for the CPU kernels."""

from __future__ import annotations

from typing import Any

import torch

from ...ops.norm.spec import Call, Spec, check_kernel_limits
from ...runtime.operation import Declined
from ..memory import empty
from . import launcher, norm_kernels
from .norm_kernels import INPUTS, Job
from .norm_rows import BFLOAT16, FLOAT16, FLOAT32, WIDTH

_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def _check(spec: Spec) -> None:
    check_kernel_limits(spec)
    if spec.device.type != "cpu":
        raise Declined(f"it runs on CPU, and x is on {spec.device.type}")
    if spec.kind != "layer" or "branch" in spec.present:
        raise Declined("it has only LayerNorm")


def _job(call: Call, units: int, tensors: dict[str, Any]) -> Job:
    job = Job(0, 0, units, call.batch, call.tokens, call.spec.hidden, call.eps)
    for name, tensor in tensors.items():
        if tensor is not None:
            strides = [n * tensor.itemsize for n in call.strides(name)]
            field = getattr(job, name.removeprefix("grad_"))
            field[:] = tensor.data_ptr(), _KINDS[tensor.dtype], *strides
    return job


def plan_norm(spec: Spec) -> Any:
    _check(spec)
    kernel = norm_kernels.forward_kernel(_KINDS[spec.dtype])

    def bind(call: Call) -> Any:
        def launch(x: Any, branch: Any, gate: Any, *others: Any) -> Any:
            y = empty(x.shape, x)
            tensors = dict(zip(INPUTS, (x, *others), strict=True), y=y)
            launcher.run(kernel, _job(call, call.batch * call.tokens, tensors), y.nbytes)
            return (y,)

        return launch

    return bind


def plan_norm_backward(spec: Spec) -> Any:
    _check(spec)
    varies = "scale" in spec.per_token
    kernel = norm_kernels.backward_kernel(_KINDS[spec.dtype], varies)

    def bind(call: Call) -> Any:
        block = min(max(call.batch * call.tokens // 64, 32), 256)
        blocks, vectors = -(-call.tokens // block), -(-spec.hidden // WIDTH)

        def launch(x: Any, branch: Any, gate: Any, *others: Any) -> Any:
            grads = {name: empty(shape, x, dtype) for name, (shape, dtype) in call.results.items()}
            tensors = dict(zip(INPUTS, (x, *others), strict=False), grad_y=others[-1], **grads)
            job = _job(call, call.batch * blocks, tensors)
            job.block, job.blocks, job.scale_varies = block, blocks, varies
            sums = empty((job.units, 2 + varies, vectors * WIDTH), x, torch.float32)
            job.sums, job.slots = sums.data_ptr(), 2 + varies
            launcher.run(kernel, job, 2 * x.nbytes)
            job.claimed, job.units = 0, vectors
            launcher.run(norm_kernels.finish_kernel(), job, sums.nbytes)
            return tuple(grads.values())

        return launch

    return bind
