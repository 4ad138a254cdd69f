"""Bind a RoPE call's sizes and strides to a job for the CPU kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from ...ops.rope.spec import BACKWARD_INPUTS, Call, Norm, Piece, View
from ...runtime.operation import Launch, Tensors
from .formats import STREAM_ALIGNMENT
from .launcher import BYTES_PER_THREAD, FORMATS, Kernel, allocate, allocations, run
from .rope_job import POSITION_KINDS, SLOT_BYTES, TABLE_ORDERS, Axes, Job, Operand, job_kernel
from .rope_norm import PARAMETER_FORMS, workspace_kernel

# An output this large leaves the caches anyway. Writing past them saves reading it first, which
# was a quarter of the time, even with the next operation's reads counted.
_STREAMED_BYTES = 10 << 20
# Fetching this far ahead made a rotation of 16 MiB a quarter faster.
_PREFETCH_BYTES = 4096
_LEAST_TILES = 128
# With fewer rows, preparing a tile's table rows costs more than using them.
_LEAST_TILE_ROWS = 128
_MAX_UNITS = 64
_HEADS, _UNIT = 3, 4
"""After the three axes of tokens: that of the heads, and one with a single entry."""


def is_affine(piece: Piece) -> bool:
    return bool(piece.bias or (piece.norm and piece.norm.kind == "layer"))


def spans_heads(piece: Piece) -> bool:
    return bool(piece.norm and piece.norm.across_heads and piece.groups * piece.heads > 1)


def _strides(view: View) -> tuple[int, ...]:
    return *view.tokens, view.head, 0


class Binding:
    """A call's job, with everything but the tensors' addresses.

    When `summing`, the tables are two fp32 outputs, and the first is also the target.
    """

    def __init__(
        self, call: Call, prepare: Kernel | None, kernels: Sequence[Kernel], summing: bool = False
    ) -> None:
        self.call, self.summing, spec = call, summing, call.spec
        self.tables, self.positions = call.tables, call.positions
        if call.positions:  # They choose the row, in place of the first axis.
            self.tables = tuple(t._replace(tokens=(0, *t.tokens[1:])) for t in call.tables)
            if spec.positions.kind == "packed":
                self.positions = call.positions._replace(tokens=(1, 0, 0))
        read: list[Any] = [view for move in call.moves for view in (move.read, move.saved)]
        read += [] if summing else [*self.tables, self.positions]
        read += [parameter for piece in spec.pieces for parameter in (piece.weight, piece.bias)]
        self.inputs = sorted({entry.tensor for entry in read if entry})
        self.heads = sum(piece.groups * piece.heads for piece in spec.pieces)
        channels = sum(piece.groups * piece.heads * piece.channels for piece in spec.pieces)
        self.size = math.prod(call.tokens) * channels * spec.dtype.itemsize
        self.job = Job(backward=spec.backward, width=spec.rotary_dim, piece_count=len(kernels))
        self._choose_axes()
        if prepare:
            self._set_tables(prepare)
        self._cut_tiles()
        for index, kernel in enumerate(kernels):
            self._set_piece(index, kernel)

    def _choose_axes(self) -> None:
        """The job's three axes, and whether a piece's rows follow the last of them or the heads."""
        call, pieces = self.call, self.call.spec.pieces
        sizes, order = [*call.tokens, pieces[0].heads, 1], [0, 1, 2]
        self.lone = len(pieces) == 1 and not pieces[0].norm
        if self.lone and call.head_axis:  # Its heads count as tokens, which threads can divide.
            order.insert(len(call.outputs[0].shape) + call.head_axis, _HEADS)
        views = [*(view for move in call.moves for view in move), *self.tables, self.positions]
        strides, axes = [_strides(view) for view in views if view], [_UNIT] * 3
        for axis in (axis for axis in order if sizes[axis] > 1):
            if len(axes) > 3 and all(s[axes[-1]] == s[axis] * sizes[axis] for s in strides):
                sizes[axis] *= sizes[axes.pop()]  # Two axes that can be walked as one.
            axes.append(axis)
        write = _strides(call.moves[0].write)
        tokens_inside = self.lone or not call.head_axis or 0 < write[axes[-1]] < write[_HEADS]
        self.along_tokens = tokens_inside and not any(piece.norm for piece in pieces)
        self.axes = axes[-3:] if self.along_tokens or axes[-3] != _UNIT else [*axes[-2:], _UNIT]
        self.shape = [sizes[axis] for axis in self.axes]

    def _address(self, tensor: int, written: bool = False) -> int:
        """Where in the job the address of an input or an output is."""
        index = len(self.inputs) + tensor if written else self.inputs.index(tensor)
        return Job.addresses.offset + 8 * index

    def _operand(self, view: View, size: int, written: bool = False) -> Operand:
        strides, address = _strides(view), self._address(view.tensor, written)
        i, j, k = (size * strides[axis] for axis in self.axes)
        return Operand(address, size * view.offset, i, j, k, size * view.channel, size)

    def _set_tables(self, prepare: Kernel) -> None:
        call, job, spec = self.call, self.job, self.call.spec
        rotation, positions = call.options.rotation, spec.positions
        job.prepare, job.columns = prepare.address, spec.rotary_dim // (1 + rotation.per_pair)
        job.cos_scale, job.sin_scale = rotation.cos_scale, rotation.sin_scale
        for name, index in (("cos", 0), ("sin", -1)):
            size = 4 if self.summing else spec.table_dtypes[index].itemsize
            table = self._operand(self.tables[index], size, self.summing)
            table.row = size * call.tables[index].tokens[0]
            setattr(job, name, table)
        if self.positions and call.positions and spec.positions_dtype:
            size = spec.positions_dtype.itemsize
            job.positions = self._operand(self.positions, size if positions.kind == "ids" else 1)
            job.positions.row, job.positions.item_size = size * call.positions.tokens[0], size
            job.position_kind = POSITION_KINDS.index(positions.kind)
            job.table_order = TABLE_ORDERS.index(positions.table_order)
            job.table_rows, job.sequences = call.table_rows, call.sequences
            job.cp_size, job.cp_rank = positions.cp_size, positions.cp_rank

    def _cut_tiles(self) -> None:
        job, shape, slot = self.job, self.shape, 8 * self.job.width
        tile, slot_strides, tables = list(shape), [0, 0, 0], (job.cos, job.sin, job.positions)
        varying = [a for a, name in enumerate("ijk") if any(getattr(t, name) for t in tables)]
        for axis in varying:
            tile[axis] = 1
        for axis in varying[-1:]:
            # A run of table rows, so that heads outside that axis (BNSD) still read long stretches.
            tile[axis], slot_strides[axis] = min(shape[axis], SLOT_BYTES // slot), slot
        if not self.along_tokens:
            tile[2] = 1
        counts = [-(-size // extent) for size, extent in zip(shape, tile, strict=True)]
        # With few table rows, as in decoding, the threads divide a broadcast axis too.
        for axis in varying if self.summing else range(3):
            rows = math.prod(tile) * (1 if self.lone else self.heads)
            wanted = math.ceil(tile[axis] / math.ceil(_LEAST_TILES / math.prod(counts)))
            least = math.ceil(_LEAST_TILE_ROWS * tile[axis] / rows)
            tile[axis] = max(wanted, min(tile[axis], least))
            counts[axis] = -(-shape[axis] // tile[axis])
        job.shape, job.tile, job.tiles = Axes(*shape), Axes(*tile), Axes(*counts)
        job.slot_stride, job.units = Axes(*slot_strides), math.prod(counts)

    def _set_piece(self, index: int, kernel: Kernel) -> None:
        spec, move, fields = self.call.spec, self.call.moves[index], self.job.pieces[index]
        piece, size = spec.pieces[index], spec.dtype.itemsize
        groups, heads = piece.groups, 1 if self.lone else piece.heads
        fields.function, fields.backward, fields.summed = kernel.address, spec.backward, 1
        if piece.shared and spec.backward:
            fields.summed, fields.summed_stride, heads = heads, size * move.read.head, 1
        if self.along_tokens:
            fields.groups, fields.slot_stride = heads, self.job.slot_stride.k
        else:
            fields.groups, fields.rows = (groups, heads) if heads > 1 else (1, groups)
        fields.lead = piece.channels if piece.rotary_start is None else piece.rotary_start
        fields.rest = max(piece.channels - fields.lead - spec.rotary_dim, 0)

        def operand(view: View, size: int, written: bool = False) -> Operand:
            found = self._operand(view, size, written)
            group, head = size * view.group, size * view.head
            rows = (head, found.k) if self.along_tokens else (group, head if heads > 1 else group)
            found.group, found.row = rows
            counts = fields.rows or self.shape[2], fields.groups, self.shape[1], self.shape[0]
            block = size * piece.channels
            for axis, stride in enumerate((found.row, found.group, found.j, found.i)):
                distance = math.ceil(_PREFETCH_BYTES / block)
                # A norm across heads prefetches while it writes, so it needs another token.
                if counts[axis] > 4 * distance and not (axis < 2 and spans_heads(piece)):
                    found.ahead = distance * stride
                    break
                block *= counts[axis]
            return found

        fields.source = operand(move.read, size)
        fields.target = target = operand(move.write, 4 if self.summing else size, written=True)
        if move.saved:
            fields.saved = operand(move.saved, size)
        runs = size * math.gcd(fields.lead, fields.rest, piece.channels)
        alignment = math.gcd(runs, target.offset, target.i, target.j, target.group, target.row)
        reread = spec.rotation.eager and spec.backward  # It clears the signs of copied zeros.
        large = self.size >= _STREAMED_BYTES
        fields.streaming = large and not reread and alignment % STREAM_ALIGNMENT == 0
        if piece.norm:
            self._set_norm(piece, piece.norm, fields)

    def _set_norm(self, piece: Piece, norm: Norm, fields: Any) -> None:
        job, channels = self.job, piece.channels
        size = channels * (piece.groups * piece.heads if norm.across_heads else 1)
        fields.layer, fields.eps, fields.inverse_size = norm.kind == "layer", norm.eps, 1 / size
        fields.weight, fields.bias = job.parameter_bytes, -(-size // 16) * 64
        gain = piece.weight, not piece.weight or norm.zero_centered
        for given, addend in (gain, (piece.bias, 0))[: 1 + is_affine(piece)]:
            entry = job.parameters[job.parameter_count]
            entry.offset, entry.size, entry.channels = job.parameter_bytes, size, channels
            entry.split = self.call.spec.dtype == torch.bfloat16 and channels % 2 == 0
            entry.addend, entry.form = addend, -1
            if given:
                entry.form = PARAMETER_FORMS.index(FORMATS[given.dtype])
                entry.tensor, entry.item_size = self._address(given.tensor), given.dtype.itemsize
                entry.grad = self._address(given.grad, written=True)
            job.parameter_count += 1
            job.parameter_bytes += fields.bias

    def launch(self, outputs: Sequence[Any]) -> Launch:
        job, size, count = self.job, self.size, len(outputs)
        if job.parameter_count:
            # A power of two, which threads divide evenly. Each must outweigh its row of sums.
            most = size // max(BYTES_PER_THREAD, 16 * job.parameter_bytes)
            job.units = 1 << (min(max(most, 1), job.units, _MAX_UNITS).bit_length() - 1)
            job.unit_bytes = job.parameter_bytes * (1 + job.backward)
            job.use_workspace = workspace_kernel().address
            job.workspace = self._address(count, written=True)
            outputs = [*outputs, ((job.units, job.unit_bytes), torch.uint8)]
        kernel, template, sizes = job_kernel(), bytes(job), allocations(outputs)
        used = bytes(index in self.inputs for index in range(len(BACKWARD_INPUTS)))
        write_addresses = struct.Struct(f"{len(self.inputs) + len(sizes)}q").pack_into
        new_job, offset, address = Job.from_buffer_copy, Job.addresses.offset, torch.Tensor.data_ptr

        def launch(*tensors: Any) -> Tensors:
            results, job = allocate(sizes), new_job(template)
            write_addresses(job, offset, *map(address, (*compress(tensors, used), *results)))
            run(kernel, job, size)
            return results[:count]

        return launch
