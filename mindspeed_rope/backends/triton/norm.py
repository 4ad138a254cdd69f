"""Turn an AdaLayerNorm call into launches of the Triton kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..norm_call import Norm
from . import norm_kernels
from .launcher import DTYPES, Launch, decline_device
from .tiles import Layout, layout

MAX_HIDDEN = 16384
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


class Form(NamedTuple):
    """All that a kernel is compiled for, besides dtypes."""

    hidden: int
    width: int
    chunks: int
    units: tuple[int, ...]
    """For x, weight, bias, scale, shift and grad: what the steps between rows are counted in.

    It is 0 where channels are not adjacent, and the steps are then in elements.
    """
    varies: bool
    """The scale has a row per token."""

    @property
    def warps(self) -> int:
        return max(self.width // (32 * _PER_THREAD), 1)


def decline_norm(norm: Norm) -> str | None:
    for tensor in norm[:5]:
        if tensor is not None and tensor.dtype not in DTYPES:
            return f"it has no {tensor.dtype} kernel"
    batch, tokens, hidden = norm.x.shape
    if hidden > MAX_HIDDEN or batch * tokens > MAX_TOKENS:
        return f"its limits are a hidden size of {MAX_HIDDEN} and {MAX_TOKENS} tokens in all"
    return decline_device(norm.x)


def normalize(norm: Norm) -> Tensor:
    y = torch.empty_like(norm.x, memory_format=torch.contiguous_format)
    _plan(norm.eps, *_layouts(norm[:5]))(*norm[:5], y)
    return y


def norm_grads(norm: Norm, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    x, weight, bias, scale = norm[:4]
    layouts = _layouts((*norm[:5], grad))
    by_rows, by_sums, shape = _plan_grads(x.device, tuple(wanted), norm.eps, *layouts)
    grads = dx, dweight, dbias, dscale, dshift = norm.empty_grads(wanted)
    per_token, per_sample = (dscale, None) if scale.shape[1] > 1 else (None, dscale)
    summed = dweight, dbias, per_sample, dshift
    summing = any(result is not None for result in summed)
    sums = x.new_empty(shape, dtype=torch.float32) if summing else None
    by_rows(x, weight, bias, scale, grad, dx, per_token, sums)
    if summing:
        by_sums(sums, weight, bias, scale, *summed)
    return grads


def _layouts(tensors: Sequence[Tensor | None]) -> list[Layout | None]:
    return [None if tensor is None else layout(tensor) for tensor in tensors]


@functools.lru_cache(maxsize=256)
def _plan(eps: float, x: Layout, *others: Layout | None) -> Launch:
    form, steps = _form(x, *others)
    (batch, tokens, _), kernel = x[0], norm_kernels.normalize
    numbers = float(eps), tokens, steps
    return Launch(
        kernel, batch * tokens, numbers, (form._replace(varies=False),), num_warps=form.warps
    )


@functools.lru_cache(maxsize=256)
def _plan_grads(
    device: torch.device, wanted: tuple[bool, ...], eps: float, x: Layout, *others: Layout | None
) -> tuple[Launch, Launch, tuple[int, ...]]:
    """Both launches, and the shape of the partial sums. `wanted` decides which tensors are None."""
    form, steps = _form(x, *others)
    batch, tokens, hidden = x[0]
    # One wave of programs: each further one would add rows of partial sums.
    wave = _multiprocessors(device) * max(_WARPS_PER_MULTIPROCESSOR // form.warps, 1)
    block = max(triton.cdiv(tokens, max(wave // batch, 1)), _LEAST_BLOCK)
    blocks = triton.cdiv(tokens, block)
    scale_size = others[2][2].itemsize if form.varies and others[2] else 0
    row_bytes = form.width * form.chunks * (2 * x[2].itemsize + scale_size)
    by_rows = Launch(
        norm_kernels.norm_grads,
        batch * blocks,
        (float(eps), (tokens, block, blocks), steps),
        (form, 1 + min(_STAGED_BYTES // row_bytes, 2)),
        num_warps=form.warps,
    )
    by_sums = Launch(
        norm_kernels.norm_sums,
        triton.cdiv(hidden, _SUMMED_CHANNELS),
        (batch, blocks, steps),
        (form, *((1, 64) if blocks > 32 else (16, 4)), _SUMMED_CHANNELS),
        num_warps=4,
    )
    return by_rows, by_sums, (batch * blocks, 2 + form.varies, hidden)


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":  # The interpreter
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


def _form(x: Layout, *others: Layout | None) -> tuple[Form, tuple[tuple[int, ...], ...]]:
    """The constants, and each operand's steps between samples, tokens and channels."""
    hidden, scale = x[0][2], others[2]
    width = triton.next_power_of_2(triton.cdiv(hidden, _MOST_CHUNKS))
    width = max(width, min(triton.next_power_of_2(hidden), 32 * _PER_THREAD))
    units, steps = zip(*map(_steps, (x, *others)), strict=True)
    varies = scale is not None and scale[0][1] > 1
    return Form(hidden, width, triton.cdiv(hidden, width), units, varies), steps


def _steps(operand: Layout | None) -> tuple[int, tuple[int, ...]]:
    if operand is None:
        return 0, (0, 0, 0)
    strides = (0, 0, *(step if n > 1 else 0 for n, step in zip(*operand[:2], strict=True)))
    sample, token, channel = strides[-3:]
    if channel != 1:
        return 0, (sample, token, channel)
    unit = math.gcd(_PER_THREAD, sample, token)
    return unit, (sample // unit, token // unit, 1)
