"""Plan RoPE calls: choose and compile their CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch

from ...ops.rope.spec import Call, Piece, Spec, TableGradCall, TableGradSpec, View
from ...runtime.operation import Declined, Launch
from . import rope_kernels, rope_norm
from .formats import SPLIT
from .launcher import FORMATS, Kernel
from .rope_binding import Binding, is_affine, spans_heads
from .rope_job import MAX_ROTARY_DIM
from .rope_tables import RotarySlice, table_kernel

# A head is one vector, so wider ones would take long to compile.
MAX_NORMALIZED_HEAD = 1024
# A running fp32 sum of more terms loses digits that torch's pairwise one keeps.
_MAX_SUMMED_ROWS = 4096


def plan_rope(spec: Spec) -> Callable[[Call], Launch]:
    rotary, prepare = _rotary_slice(spec), None
    if spec.dtype == torch.bfloat16:
        rotary = rotary._replace(form=SPLIT)
    if spec.backward:
        rotary = rotary._replace(gathered=rotary.scattered, scattered=rotary.gathered)
    kernels = [_piece_kernel(spec, piece, rotary) for piece in spec.pieces]
    if rotary.width:
        forms = tuple(FORMATS[dtype] for dtype in spec.table_dtypes)
        prepare = table_kernel(rotary._replace(gathered=False), forms, spec.rotation.per_pair)
    return lambda call: Binding(call, prepare, kernels).launch(call.outputs)


plan_rope_backward = plan_rope


def plan_table_grads(spec: TableGradSpec) -> Callable[[TableGradCall], Launch]:
    kernel = rope_kernels.table_grads_kernel(_rotary_slice(spec.rope))
    clear, width = rope_kernels.clear_kernel(), spec.rope.rotary_dim

    def bind(call: TableGradCall) -> Launch:
        rope, (i, j, k) = call.rope, map(max, zip(*call.tokens, strict=True))
        if math.prod(rope.tokens) * spec.rope.pieces[0].heads > _MAX_SUMMED_ROWS * i * j * k:
            raise Declined(f"it sums at most {_MAX_SUMMED_ROWS} rows into one")
        strides: Any = (i > 1) * j * k * width, (j > 1) * k * width, (k > 1) * width
        sums = tuple(View(output, 0, strides, 0, 0, 1) for output in range(2))
        rope = rope._replace(moves=(rope.moves[0]._replace(write=sums[0]),), tables=sums)
        outputs = [((i, j, k, width), torch.float32)] * 2
        launch = Binding(rope, clear, [kernel], summing=True).launch(outputs)
        return lambda *tensors: call.finish([*compress(launch(*tensors), (spec.cos, spec.sin))])

    return bind


def _rotary_slice(spec: Spec) -> RotarySlice:
    """Raises `Declined` for what no kernel serves."""
    if spec.device.type != "cpu":
        raise Declined(f"it runs on CPU, and x is on {spec.device.type}")
    parameters = [p.dtype for piece in spec.pieces for p in (piece.weight, piece.bias) if p]
    for dtype in (spec.dtype, *spec.table_dtypes, *parameters):
        if dtype not in FORMATS:
            raise Declined(f"it has no {dtype} kernel")
    if spec.rotary_dim > MAX_ROTARY_DIM:
        raise Declined(f"it rotates at most {MAX_ROTARY_DIM} channels")
    rotation = spec.rotation
    orders = rotation.mla_order, rotation.restore_order
    return RotarySlice(FORMATS[spec.dtype], spec.rotary_dim, rotation.interleaved, *orders)


def _piece_kernel(spec: Spec, piece: Piece, rotary: RotarySlice) -> Kernel:
    if not piece.norm:
        if piece.rotary_start is None or not rotary.width:
            return rope_kernels.copy_kernel()
        return rope_kernels.rotation_kernel(rotary, spec.rotation.eager)
    if piece.shared or (rotary.width and piece.rotary_start != 0):
        raise Declined("its norms need the rotary channels to come first")
    if piece.channels > MAX_NORMALIZED_HEAD:
        raise Declined(f"it normalizes heads of at most {MAX_NORMALIZED_HEAD} channels")
    variant = piece.channels, spans_heads(piece), is_affine(piece), spec.backward
    return rope_norm.norm_kernel(rotary, *variant)
