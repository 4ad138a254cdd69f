"""Run a model's rotary function in a kernel, with the norms that are pending on its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops.rope.api import HeadNorm, rotate_qk
from ..ops.rope.spec import Rotation
from . import rotation_proof
from .norms import widened_to
from .pending import Joined, Normalized, Pending, force, is_plain_norm
from .probing import PLAIN, Order, Prover, inverse
from .purity import LAYOUT_NAMES, SMALL, Purity
from .rotation_proof import Proof

_NAMES = LAYOUT_NAMES | {"amp", "autocast", "cos", "sin", "view_as_complex", "view_as_real"}
_NO_NORM = HeadNorm()


class Launch(NamedTuple):
    """One launch, on one input or two. It writes the axes in `order`, which None leaves alone."""

    dtype: torch.dtype
    order: Order | None
    back: Order | None
    table_shape: tuple[int, ...] | None
    """The tables' shape but for their width, unless they broadcast as they are."""
    table_order: Order | None


class Plan(NamedTuple):
    proof: Proof
    table_shape: tuple[int, ...]
    """With the inputs' number of axes, less the last."""
    together: Launch | None
    apart: tuple[Launch, ...]


class Rotary(Prover):
    """Stands in for one function. Raises `Unfusable` unless that is plain tensor arithmetic."""

    family = "rope"

    def __init__(self, function: Any, name: str, is_local: bool) -> None:
        super().__init__(name)
        self.purity = Purity(function, _NAMES)
        self.function = None if is_local else function  # A local function is made on every call.

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        known = self.function is None or function is self.function
        if known and not is_compiling() and self.purity.holds():
            tensors: list[Any] = []
            signature = _signature((*args, *kwargs.values()), tensors)
            if signature and tensors and isinstance(tensors[-1], Tensor):
                device = tensors[-1].device.type
                plan = self.plan((tuple(kwargs), *signature), device, function)
                if plan is not None:
                    return _run(plan, tensors)
        return function(*map(force, args), **kwargs)

    def prove(self, samples: tuple[Any, ...], subject: Any) -> Proof:
        return rotation_proof.prove(subject, samples[1:], samples[0])

    def bind(self, proof: Proof, shapes: Sequence[Sequence[int]]) -> Plan:
        heads, given = shapes[: len(proof.dtypes)], tuple(shapes[proof.tables[0].tensor][:-1])
        sizes = iter(n for n in given if n != 1)
        axes = range(len(heads[0]) - 1)
        shape = tuple(next(sizes) if axis in proof.table_axes else 1 for axis in axes)

        def launch(index: int) -> Launch:
            order, dtype = proof.orders[index], proof.dtypes[index]
            back, table_order, wanted = order and inverse(order), None, shape
            if order and tuple(a for a in order if a in proof.table_axes) != proof.table_axes:
                table_order = order
            elif order:
                wanted = tuple(shape[axis] for axis in order[:-1])
            as_given = not table_order and (1,) * (len(shape) - len(given)) + given == wanted
            as_given = as_given and len(given) <= len(shape)
            return Launch(dtype, order, back, None if as_given else wanted, table_order)

        together = launch(0) if len(heads) == 2 and _can_share(proof, *heads) else None
        return Plan(proof, shape, together, tuple(map(launch, range(len(heads)))))


def _can_share(proof: Proof, q: Sequence[int], k: Sequence[int]) -> bool:
    """Whether one launch can take both: they differ only in their numbers of heads."""
    orders = ([a for a in order or range(len(k)) if k[a] > 1] for order in proof.orders)
    differ = [axis for axis in range(len(q)) if q[axis] != k[axis]]
    heads_only = len(differ) <= 1 and not {*differ} & {*proof.table_axes, len(q) - 1}
    return heads_only and next(orders) == next(orders) and proof.dtypes[0] == proof.dtypes[1]


def _signature(args: Sequence[Any], tensors: list[Any]) -> tuple[Any, ...] | None:
    """A `Prover`'s signature, or None for an unknown kind of argument. Collects the tensors."""
    signature: list[Any] = []
    for arg in args:
        if isinstance(arg, Pending):
            if is_plain_norm(arg):
                signature.append(
                    (Tensor, arg.x.shape, arg.x.stride(), arg.plan.dtype, arg.x.device)
                )
                tensors.append(arg)
                continue
            if type(arg) is Joined and arg.value is None and all(p.is_open() for p in arg.parts):
                first, shape = arg.parts[0], list(arg.parts[0].x.shape)
                shape[arg.axis] = sum(part.x.shape[arg.axis] for part in arg.parts)
                signature.append((Tensor, tuple(shape), None, first.plan.dtype, first.x.device))
                tensors.append(arg)
                continue
            arg = force(arg)
        kind = type(arg)
        if kind in PLAIN:
            signature.append((Tensor, arg.shape, arg.stride(), arg.dtype, arg.device))
            tensors.append(arg)
        elif (kind is tuple or kind is list) and (inner := _signature(arg, tensors)):
            signature.append(inner)
        elif arg is None or kind is str or (kind in (int, bool) and abs(arg) <= SMALL):
            signature.append(arg)
        else:
            return None
    return tuple(signature)


def _run(plan: Plan, tensors: list[Any]) -> Any:
    proof, tables = plan.proof, []
    for index, part, columns in proof.tables:
        table = force(tensors[index])
        table = getattr(table, part) if part else table
        table = table[..., columns] if columns else table
        tables.append(table.float() if table.dtype is torch.float64 else table)

    heads = tensors[: len(plan.apart)]
    if plan.together and all(type(x) is not Joined and not _head_axis(x) for x in heads):
        outputs = _launch(plan.together, proof.rotation, heads, tables)
    else:
        outputs = [_alone(plan, one, x, tables) for one, x in zip(plan.apart, heads, strict=True)]
    return tuple(outputs) if proof.returns_tuple else outputs[0]


def _head_axis(x: Any) -> int:
    return getattr(x, "head_axis", 0)


def _alone(plan: Plan, launch: Launch, x: Any, tables: list[Tensor]) -> Tensor:
    rotation, shape = plan.proof.rotation, plan.table_shape
    if type(x) is Joined and launch.order is None:
        # Each part is normalized and rotated by its own rows, and only then are they joined.
        sizes = [part.x.shape[x.axis] for part in x.parts]
        rows: Any = itertools.repeat([t.view(*shape, t.shape[-1]) for t in tables])
        if shape[x.axis + 1] > 1:
            rows = zip(*(table.split(sizes, x.axis) for table in next(rows)), strict=True)
        launch = launch._replace(table_shape=None)
        parts = [_launch(launch, rotation, [p], r)[0] for p, r in zip(x.parts, rows, strict=False)]
        return torch.cat(parts, x.axis)
    if type(x) is Joined or (_head_axis(x) and shape[x.head_axis + 1] > 1):
        x = force(x)
    return _launch(launch, rotation, [x], tables)[0]


def _launch(
    launch: Launch, rotation: Rotation, heads: Sequence[Any], tables: Sequence[Tensor]
) -> Sequence[Tensor]:
    dtype, order, back, table_shape, table_order = launch
    inputs: list[Any] = [None, None]
    norms, head_axis = [_NO_NORM, _NO_NORM], 0
    for index, x in enumerate(heads):
        if isinstance(x, Normalized):
            norm, head_axis, x = x.norm, x.head_axis, x.x
            if head_axis:
                norm = norm._replace(norm=norm.norm._replace(across_heads=True))
                head_axis = back[head_axis] - x.ndim if back else head_axis
            norms[index] = norm
        x = widened_to(x, dtype)
        inputs[index] = x.permute(order) if order else x
    q, k = inputs
    if k is not None and k.dtype is not q.dtype:
        q, k = q.float(), k.float()
    if table_shape is not None:
        tables = [table.view(*table_shape, table.shape[-1]) for table in tables]
    if table_order:
        tables = [table.permute(table_order) for table in tables]
    outputs: Sequence[Tensor] = rotate_qk(q, k, tables, rotation, None, *norms, head_axis)
    if q.dtype is not dtype:
        outputs = [y.to(dtype) for y in outputs]
    return [y.permute(back) for y in outputs] if back else outputs
