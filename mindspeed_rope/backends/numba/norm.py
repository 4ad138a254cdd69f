"""Turn a call of the norm family into jobs for the CPU kernels."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from ...ops.norm.spec import BACKWARD_INPUTS, Call, Spec, check_kernel_limits
from ...runtime.operation import Declined, Launch, Output, Tensors
from . import norm_kernels
from .launcher import Kernel, allocate, allocations, run
from .norm_kernels import OPERANDS, Job
from .norm_rows import BFLOAT16, FLOAT16, FLOAT32, WIDTH, Operand

_FORMATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_STREAMED_BYTES = 10 << 20
"""A result this large leaves the caches anyway, and writing past them saves reading it first."""
_set_address = struct.Struct("q").pack_into


def plan_norm(spec: Spec) -> Callable[[Call], Launch]:
    return functools.partial(_bind, norm_kernels.forward_kernel(_format(spec)), None)


def plan_norm_backward(spec: Spec) -> Callable[[Call], Launch]:
    kernel = norm_kernels.backward_kernel(_format(spec))
    return functools.partial(_bind, kernel, norm_kernels.sum_kernel())


def _format(spec: Spec) -> int:
    check_kernel_limits(spec)
    if spec.device.type != "cpu":
        raise Declined(f"it runs on CPU, and x is on {spec.device.type}")
    return _FORMATS[spec.dtype]


def _bind(kernel: Kernel, sum_kernel: Kernel | None, call: Call) -> Launch:
    spec, summed, vectors = call.spec, call.summed(), -(-call.spec.hidden // WIDTH)
    template = Job(units=call.batch * call.tokens, batch=call.batch, tokens=call.tokens)
    template.hidden, template.row_bytes, template.eps = (
        spec.hidden,
        4 * WIDTH * (vectors + 1),
        call.eps,
    )
    template.normalizes, template.centers = spec.kind != "none", spec.kind == "layer"
    size = template.units * spec.hidden * spec.dtype.itemsize
    streaming = size >= _STREAMED_BYTES and spec.hidden % WIDTH == 0
    known = call.inputs | call.results
    for index, name in enumerate(OPERANDS):
        dtype = known[name].dtype if name in known else spec.dtype
        strides = (stride * dtype.itemsize for stride in call.strides(name))
        per_token = name in known and name.removeprefix("d") in spec.per_token
        partial = summed.index(name) + 1 if name in summed else 0
        operand = Operand(
            0, _FORMATS[dtype], *strides, per_token, index * template.row_bytes, partial
        )
        operand.streaming = streaming and name in call.results and name not in summed
        setattr(template, name, operand)
    outputs = list(call.outputs)
    addresses = [(BACKWARD_INPUTS.index(name), getattr(Job, name).offset) for name in call.inputs]
    offsets = [getattr(Job, name).offset for name in call.results]
    if sum_kernel:
        # Blocks depend on the shape alone, so the sums are the same on any number of threads.
        template.block = min(max(template.units // 64, 32), 256)
        template.blocks, template.partial_rows = -(-call.tokens // template.block), len(summed)
        template.units = call.batch * template.blocks
    partial_bytes = template.units * len(summed) * template.row_bytes
    if summed:
        outputs.append(Output((partial_bytes,), torch.uint8))
        offsets.append(Job.partials.offset)
    addresses += enumerate(offsets, -len(offsets))
    sizes = allocations(outputs)

    def launch(*inputs: Any) -> Tensors:
        job, results = Job.from_buffer_copy(template), allocate(sizes)
        tensors = inputs + results
        for index, offset in addresses:
            _set_address(job, offset, tensors[index].data_ptr())
        run(kernel, job, 2 * size if sum_kernel else size)
        if not (summed and sum_kernel):
            return results
        job.claimed, job.units = 0, vectors
        run(sum_kernel, job, partial_bytes)
        return results[:-1]

    return launch
