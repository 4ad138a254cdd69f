"""Turn a call of the norm family into launches of the Triton kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from ...ops.norm.spec import BACKWARD_INPUTS, INPUTS, Call, Spec, check_kernel_limits
from ...runtime.operation import Declined, Output, Tensors
from . import norm_kernels
from .launcher import Launch, check_supported, multiprocessors

MAX_TOKENS = 2**31 - 1
"""Over all samples: the limit of a launch's grid."""

_PER_THREAD = 8
"""Channels in a chunk for each thread, which is 16 bytes of a half-precision row."""
_MOST_CHUNKS = 3
"""With more, a backward pass's running sums no longer fit the registers."""
_WARPS_PER_MULTIPROCESSOR = 8
_LEAST_BLOCK = 4
_STAGED_BYTES = 60 << 10
"""Shared memory for rows fetched ahead. Every supported GPU has 64 KiB."""
_SUMMED_CHANNELS = 32


class Config(NamedTuple):
    """All that a kernel is compiled for, besides dtypes."""

    normalizes: bool
    centers: bool
    hidden: int
    width: int
    chunks: int
    stride_units: tuple[int, ...]
    """For each input, what its sample and token strides are counted in.

    It is 0 where channels are not adjacent, and the strides are then in elements.
    """
    gate_per_token: bool = False
    scale_per_token: bool = False
    grad_outputs: tuple[int, ...] = ()
    """For each input, the output that gets its gradient token by token, or -1."""
    summed: tuple[int, ...] = ()
    """The inputs whose gradients are sums over tokens. Each has a row of a block's partial sums."""

    @property
    def warps(self) -> int:
        return max(self.width // (32 * _PER_THREAD), 1)


def plan_norm(spec: Spec) -> Callable[[Call], Any]:
    check_kernel_limits(spec)
    check_supported(spec.device)
    return _bind_backward if {"grad_residual", "grad_y"} & {*spec.present} else _bind_forward


plan_norm_backward = plan_norm


def _bind_forward(call: Call) -> Launch:
    config, strides = _configure(call, INPUTS)
    kernel, programs = norm_kernels.norm_forward, call.batch * call.tokens
    numbers = strides, call.eps, call.tokens
    options = {"num_warps": config.warps}
    if len(call.results) == 2:  # Left to itself, ptxas may spill to stay within 64 registers.
        options["maxnreg"] = min(80, 2048 // config.warps)
    return Launch(kernel, call.device, programs, call.outputs, numbers, (config,), **options)


def _bind_backward(call: Call) -> Callable[..., Tensors]:
    config, strides = _configure(call, BACKWARD_INPUTS)
    spec, batch, summed = call.spec, call.batch, call.summed()
    direct = [name for name in call.results if name not in summed]
    config = config._replace(
        gate_per_token="gate" in spec.per_token,
        scale_per_token="scale" in spec.per_token,
        grad_outputs=tuple(direct.index(f"d{n}") if f"d{n}" in direct else -1 for n in INPUTS),
        summed=tuple(INPUTS.index(name[1:]) for name in summed),
    )
    # One wave of programs: each further one would add rows of partial sums.
    wave = multiprocessors(call.device) * max(_WARPS_PER_MULTIPROCESSOR // config.warps, 1)
    block = max(triton.cdiv(call.tokens, max(wave // batch, 1)), _LEAST_BLOCK)
    blocks = triton.cdiv(call.tokens, block)
    staged = {"x", "branch", "grad_residual", "grad_y", *spec.per_token} - {"shift"}
    channel_bytes = sum(call.inputs[name].dtype.itemsize for name in staged & {*call.inputs})
    stages = 1 + min(_STAGED_BYTES // (config.width * config.chunks * channel_bytes), 2)
    outputs = [call.results[name] for name in direct]
    outputs += [Output((batch * blocks, len(summed), spec.hidden), torch.float32)] * bool(summed)
    by_rows = Launch(
        norm_kernels.norm_backward,
        call.device,
        batch * blocks,
        outputs,
        (strides, call.eps, (call.tokens, block, blocks)),
        (config, stages),
        num_warps=config.warps,
    )
    if not summed:
        return by_rows
    by_sums = Launch(
        norm_kernels.norm_sums,
        call.device,
        triton.cdiv(spec.hidden, _SUMMED_CHANNELS) * len(summed),
        [call.results[name] for name in summed],
        (batch, blocks),
        (config, *((1, 64) if blocks > 32 else (16, 4)), _SUMMED_CHANNELS),
    )
    order = [(direct + summed).index(name) for name in call.results]

    def launch(*inputs: Any) -> Tensors:
        *grads, partials = by_rows(*inputs)
        grads += by_sums(partials)
        return tuple([grads[index] for index in order])

    return launch


def _configure(call: Call, names: tuple[str, ...]) -> tuple[Config, tuple[tuple[int, ...], ...]]:
    """The constants, and each input's strides in its unit."""
    if call.batch * call.tokens > MAX_TOKENS:
        raise Declined(f"its limit is {MAX_TOKENS} tokens in all")
    hidden, kind, units, strides = call.spec.hidden, call.spec.kind, [], []
    width = triton.next_power_of_2(triton.cdiv(hidden, _MOST_CHUNKS))
    width = max(width, min(triton.next_power_of_2(hidden), 32 * _PER_THREAD))
    for sample, token, channel in map(call.strides, names):
        unit = math.gcd(_PER_THREAD, sample, token) if channel == 1 else 0
        units.append(unit)
        strides.append((sample // (unit or 1), token // (unit or 1), channel))
    chunks = triton.cdiv(hidden, width)
    config = Config(kind != "none", kind == "layer", hidden, width, chunks, tuple(units))
    return config, tuple(strides)
