"""Plan RoPE calls, and bind them to jobs for the CPU kernels."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...ops.rope.spec import (
    BACKWARD_INPUTS,
    Call,
    Norm,
    Piece,
    Spec,
    TableGradCall,
    TableGradSpec,
    View,
)
from ...runtime.operation import Declined, Launch, Tensors
from . import rope_job, rope_kernels, rope_norm
from .formats import SPLIT, STREAM_ALIGNMENT
from .launcher import BYTES_PER_THREAD, FORMATS, Kernel, allocate, allocations, run
from .rope_job import MAX_ROTARY_DIM, SLOT_BYTES, Axes, Job, Operand, job_kernel
from .rope_tables import RotarySlice, table_kernel

# An output this large leaves the caches anyway. Writing past them saves reading it first, which
# was a quarter of the time, even with the next operation's reads counted.
_STREAMED_BYTES = 10 << 20
# Fetching this far ahead made a rotation of 16 MiB a quarter faster.
_PREFETCH_BYTES = 4096
_LEAST_TILES = 128
_LEAST_TILE_ROWS = 128
"""With fewer, preparing a tile's table rows costs more than using them."""
# A running fp32 sum of more terms loses digits that torch's pairwise one keeps.
_MAX_SUMMED_ROWS = 4096

_MAX_SHARES = 64

_HEADS, _UNIT = 3, 4
"""After the three axes of tokens: that of the heads, and one with a single entry."""
_POSITION_KINDS = {"broadcast": rope_job.BROADCAST, "ids": rope_job.IDS, "packed": rope_job.PACKED}
_ORDERS = {"sequence": rope_job.SEQUENCE, "batch": rope_job.BATCH, "by_length": rope_job.BY_LENGTH}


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


def _block(spec: Spec, piece: Piece) -> int:
    """How many channels after the rotary slice a norm takes at a time."""
    rest = piece.channels - spec.rotary_dim
    return rest and math.gcd(rest, 64)


def _is_affine(piece: Piece) -> bool:
    return bool(piece.bias or (piece.norm and piece.norm.kind == "layer"))


def _norm_kernel(spec: Spec, piece: Piece, rotary: RotarySlice) -> Kernel:
    if piece.shared or (rotary.width and piece.rotary_start != 0):
        raise Declined("its norms need the rotary channels to come first")
    rope_norm.workspace_kernel()
    return rope_norm.norm_kernel(rotary, _block(spec, piece), _is_affine(piece), spec.backward)


def plan_rope(spec: Spec) -> Callable[[Call], Launch]:
    rotary = _rotary_slice(spec)
    if spec.dtype == torch.bfloat16:
        rotary = rotary._replace(form=SPLIT)
    if spec.backward:
        rotary = rotary._replace(gathered=rotary.scattered, scattered=rotary.gathered)
    functions = []
    for piece in spec.pieces:
        if piece.norm:
            functions.append(_norm_kernel(spec, piece, rotary).address)
        elif piece.rotary_start is None or not rotary.width:
            functions.append(rope_kernels.copy_kernel().address)
        else:
            functions.append(rope_kernels.rotation_kernel(rotary, spec.rotation.eager).address)
    prepare = 0
    if rotary.width:
        forms = tuple(FORMATS[dtype] for dtype in spec.table_dtypes)
        prepare = table_kernel(
            rotary._replace(gathered=False), forms, spec.rotation.per_pair
        ).address
    return functools.partial(_bind, prepare, functions)


plan_rope_backward = plan_rope


def _bind(prepare: int, functions: Sequence[int], call: Call) -> Launch:
    return _Binding(call, prepare, functions).launch(call.outputs)


def plan_table_grads(spec: TableGradSpec) -> Callable[[TableGradCall], Launch]:
    function = rope_kernels.table_grads_kernel(_rotary_slice(spec.rope)).address
    clear = rope_kernels.clear_kernel().address

    def bind(call: TableGradCall) -> Launch:
        rope, width = call.rope, spec.rope.rotary_dim
        _, j, k = tokens = [max(sizes) for sizes in zip(*call.tokens, strict=True)]
        if math.prod(rope.tokens) * spec.rope.pieces[0].heads > _MAX_SUMMED_ROWS * math.prod(
            tokens
        ):
            raise Declined(f"it sums at most {_MAX_SUMMED_ROWS} rows into one")
        strides: Any = [
            (n > 1) * width * step for n, step in zip(tokens, (j * k, k, 1), strict=True)
        ]
        cos, sin = (View(output, 0, strides, 0, 0, 1) for output in range(2))
        rope = rope._replace(moves=(rope.moves[0]._replace(write=cos),), tables=(cos, sin))
        binding = _Binding(rope, clear, [function], summing=True)
        launch = binding.launch([((*tokens, width), torch.float32)] * 2)
        return lambda *tensors: call.finish([*compress(launch(*tensors), (spec.cos, spec.sin))])

    return bind


class _Binding:
    """A call's job, with everything but the tensors' addresses.

    When `summing`, the tables are two fp32 outputs, and the first is also the target.
    """

    def __init__(
        self, call: Call, prepare: int, functions: Sequence[int], summing: bool = False
    ) -> None:
        self.call, self.summing, spec = call, summing, call.spec
        read = [view for move in call.moves for view in (move.read, move.saved)]
        read += [] if summing else [*call.tables, call.positions]
        parameters = [p for piece in spec.pieces for p in (piece.weight, piece.bias)]
        self.inputs = sorted({entry.tensor for entry in (*read, *parameters) if entry})
        row_bytes = sum(piece.groups * piece.heads * piece.channels for piece in spec.pieces)
        self.size = math.prod(call.tokens) * row_bytes * spec.dtype.itemsize
        self.job = job = Job(prepare=prepare, backward=spec.backward, width=spec.rotary_dim)
        self._choose_axes()
        if prepare:
            self._set_tables()
        self._cut_tiles()
        job.piece_count = len(functions)
        for index, function in enumerate(functions):
            self._set_piece(index, function)

    def _address(self, tensor: int, written: bool = False) -> int:
        """Where in the job the address of an input or an output is."""
        index = len(self.inputs) + tensor if written else self.inputs.index(tensor)
        return Job.addresses.offset + 8 * index

    def _choose_axes(self) -> None:
        """The job's three axes, and whether a piece's rows follow the last of them or the heads."""
        call, first = self.call, self.call.spec.pieces[0]
        sizes, axes = (*call.tokens, first.heads, 1), [0, 1, 2]
        self.lone = len(call.moves) == 1 and not first.norm
        if self.lone and call.head_axis:  # Its heads are tokens, which threads can then divide.
            axes.insert(len(call.outputs[0].shape) + call.head_axis, _HEADS)
        axes = [axis for axis in axes if sizes[axis] > 1]
        write = call.moves[0].write
        heads_outside = bool(axes) and axes[-1] != _HEADS and write.head > write.tokens[axes[-1]]
        self.along_tokens = self.lone or heads_outside or not call.head_axis
        self.axes = [_UNIT] * 3 + axes + [_UNIT] * (not self.along_tokens)
        self.axes = self.axes[-3:]
        self.shape = [sizes[axis] for axis in self.axes]

    def _operand(self, view: View, size: int, written: bool = False) -> Operand:
        strides = (*view.tokens, view.head, 0)
        i, j, k = (size * strides[axis] for axis in self.axes)
        address = self._address(view.tensor, written)
        return Operand(address, size * view.offset, i, j, k, 0, 0, size * view.channel, 0, size)

    def _set_tables(self) -> None:
        call, job, spec = self.call, self.job, self.call.spec
        rotation, positions = call.options.rotation, spec.positions
        job.cos_scale, job.sin_scale = rotation.cos_scale, rotation.sin_scale
        job.columns = spec.rotary_dim // (1 + rotation.per_pair)
        tables = []
        for view, dtype in zip(call.tables, spec.table_dtypes, strict=True):
            size, (row, j, k) = 4 if self.summing else dtype.itemsize, view.tokens
            view = view._replace(tokens=(0, j, k)) if call.positions else view
            tables.append(self._operand(view, size, self.summing))
            tables[-1].row = size * row
        job.cos, job.sin = tables[0], tables[-1]
        if call.positions and spec.positions_dtype:
            size = spec.positions_dtype.itemsize
            if positions.kind == "packed":
                job.positions = self._operand(call.positions._replace(tokens=(1, 0, 0)), 1)
                job.positions.row, job.positions.item_size = size * call.positions.tokens[0], size
            else:
                job.positions = self._operand(call.positions, size)
            job.position_kind = _POSITION_KINDS[positions.kind]
            job.table_order, job.table_rows = _ORDERS[positions.table_order], call.table_rows
            job.cp_size, job.cp_rank = positions.cp_size, positions.cp_rank
            job.sequences = call.sequences

    def _cut_tiles(self) -> None:
        job, shape, slot = self.job, self.shape, 8 * self.job.width
        tile, slot_strides = list(shape), [0, 0, 0]
        tables = job.cos, job.sin, job.positions
        varying = [a for a, name in enumerate("ijk") if any(getattr(t, name) for t in tables)]
        for axis in varying:
            tile[axis] = 1
        for axis in varying[-1:]:
            # A run of table rows, so that heads outside that axis (BNSD) still read long stretches.
            tile[axis], slot_strides[axis] = min(shape[axis], SLOT_BYTES // slot), slot

        def counts() -> list[int]:
            return [-(-size // extent) for size, extent in zip(shape, tile, strict=True)]

        # With few table rows, as in decoding, the threads divide a broadcast axis too.
        heads = 1 if self.lone else sum(p.groups * p.heads for p in self.call.spec.pieces)
        for axis in varying if self.summing else range(3):
            wanted = math.ceil(tile[axis] / math.ceil(_LEAST_TILES / math.prod(counts())))
            least = math.ceil(_LEAST_TILE_ROWS * tile[axis] / (math.prod(tile) * heads))
            tile[axis] = max(wanted, min(tile[axis], least))
        job.shape, job.tile, job.tiles = Axes(*shape), Axes(*tile), Axes(*counts())
        job.slot_stride, job.units = Axes(*slot_strides), math.prod(counts())

    def _set_piece(self, index: int, function: int) -> None:
        spec, move, fields = self.call.spec, self.call.moves[index], self.job.pieces[index]
        piece, size = spec.pieces[index], spec.dtype.itemsize
        groups, heads = piece.groups, 1 if self.lone else piece.heads
        fields.function, fields.backward, fields.summed = function, spec.backward, 1
        if piece.shared and spec.backward:
            fields.summed, fields.summed_stride, heads = heads, size * move.read.head, 1
        if self.along_tokens:
            fields.groups, fields.slot_stride = heads, self.job.slot_stride.k
        else:
            fields.groups, fields.rows = (groups, heads) if heads > 1 else (1, groups)
        if piece.rotary_start is None and not piece.norm:
            fields.lead = piece.channels
        else:
            fields.lead = piece.rotary_start or 0
            fields.rest = piece.channels - fields.lead - spec.rotary_dim

        def operand(view: View, size: int, written: bool = False) -> Operand:
            found = self._operand(view, size, written)
            if self.along_tokens:
                found.group, found.row = size * view.head, found.k
            else:
                found.group, found.row = (
                    size * view.group,
                    size * (view.head if heads > 1 else view.group),
                )
            counts = fields.rows or self.shape[2], fields.groups, self.shape[1], self.shape[0]
            block = size * piece.channels
            for count, stride in zip(
                counts, (found.row, found.group, found.j, found.i), strict=True
            ):
                distance = math.ceil(_PREFETCH_BYTES / block)
                if count > 4 * distance:
                    found.ahead = distance * stride
                    break
                block *= count
            return found

        fields.source = operand(move.read, size)
        fields.target = target = operand(move.write, 4 if self.summing else size, written=True)
        if move.saved:
            fields.saved = operand(move.saved, size)
        runs = size * math.gcd(fields.lead, fields.rest, piece.channels)
        alignment = math.gcd(runs, target.offset, target.i, target.j, target.group, target.row)
        # Eager rounding's backward pass reads back what it has copied.
        reread = spec.rotation.eager and spec.backward
        large = self.size >= _STREAMED_BYTES
        fields.streaming = large and not reread and alignment % STREAM_ALIGNMENT == 0
        if piece.norm:
            self._set_norm(piece, piece.norm, fields)

    def _set_norm(self, piece: Piece, norm: Norm, fields: Any) -> None:
        job, spec = self.job, self.call.spec
        size = piece.channels * (piece.groups * piece.heads if norm.across_heads else 1)
        fields.across, fields.layer = norm.across_heads, norm.kind == "layer"
        fields.eps, fields.inverse_size, fields.weight = norm.eps, 1 / size, job.parameter_bytes
        if norm.across_heads:
            fields.weight_row = 4 * piece.channels * bool(fields.rows)
            fields.weight_group = 4 * piece.channels * (fields.rows or 1)
        fields.bias = padded = -(-size // 64) * 256
        gain = piece.weight, not piece.weight or norm.zero_centered
        for given, addend in (gain, (piece.bias, 0))[: 1 + _is_affine(piece)]:
            entry = job.parameters[job.parameter_count]
            entry.offset, entry.size, entry.channels = job.parameter_bytes, size, piece.channels
            entry.block, entry.split = _block(spec, piece), spec.dtype == torch.bfloat16
            entry.addend, entry.form = addend, -1
            if given:
                entry.form = rope_norm.PARAMETER_FORMS.index(FORMATS[given.dtype])
                entry.tensor, entry.item_size = self._address(given.tensor), given.dtype.itemsize
                entry.grad = self._address(given.grad, written=True)
            job.parameter_count += 1
            job.parameter_bytes += padded

    def launch(self, outputs: Sequence[Any]) -> Launch:
        job, size, count, shares = self.job, self.size, len(outputs), 0
        if job.parameter_count:
            # A power of two, which threads divide evenly. Each must outweigh its row of sums.
            most = size // max(BYTES_PER_THREAD, 16 * job.parameter_bytes)
            shares = 1 << min(max(most, 1), job.units, _MAX_SHARES).bit_length() - 1
            job.share_bytes = job.parameter_bytes * (1 + job.backward)
            job.use_workspace = rope_norm.workspace_kernel().address
            job.workspace = self._address(count, written=True)
            outputs = [*outputs, ((shares, job.share_bytes), torch.uint8)]
        kernel, template, sizes = job_kernel(), bytes(job), allocations(outputs)
        used = bytes(index in self.inputs for index in range(len(BACKWARD_INPUTS)))
        write_addresses = struct.Struct(f"{len(self.inputs) + len(sizes)}q").pack_into
        new_job, offset, address = Job.from_buffer_copy, Job.addresses.offset, Tensor.data_ptr

        def launch(*tensors: Any) -> Tensors:
            results, job = allocate(sizes), new_job(template)
            write_addresses(job, offset, *map(address, (*compress(tensors, used), *results)))
            run(kernel, job, size, shares)
            return results[:count]

        return launch
