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
from .pending import Joined, Normalized, Pending, force, is_plain_norm
from .probing import PLAIN, Order, Prover, inverse, is_tensor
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
    first: Any
    """The signature of the first argument alone, if that is a tensor."""
    together: Launch | None
    differ: int
    """The negative axis along which q and k have different sizes, or 0."""
    apart: tuple[Launch, ...]


class Rotary(Prover):
    """Stands in for one function. Raises `Unfusable` unless that is plain tensor arithmetic."""

    family = "rope"

    def __init__(self, function: Any, name: str, is_local: bool) -> None:
        super().__init__(name)
        self.purity = Purity(function, _NAMES)
        self.function = None if is_local else function  # A local function is made on every call.

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        plan = self._find(function, args, kwargs, tensors)
        if plan is None:
            return function(*map(force, args), **kwargs)
        outputs = _run(plan, tensors[: len(plan.apart)], tensors)
        return tuple(outputs) if plan.proof.returns_tuple else outputs[0]

    def twice(self, function: Any, q: Any, k: Any, /, *args: Any, **kwargs: Any) -> Sequence[Any]:
        """`function` of q and of k, in one launch if they are alike."""
        tensors: list[Any] = []
        plan = self._find(function, (q, *args), kwargs, tensors)
        if plan and not plan.proof.returns_tuple and _signature((k,), tensors) == plan.first:
            return _run(plan, [tensors[0], tensors[-1]], tensors)
        return self(function, q, *args, **kwargs), self(function, k, *args, **kwargs)

    def _find(self, function: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Plan | None:
        known = self.function is None or function is self.function
        if known and not is_compiling() and self.purity.holds():
            signature = _signature((*args, *kwargs.values()) if kwargs else args, tensors)
            if signature and tensors and isinstance(tensors[-1], Tensor):
                return self.plan((tuple(kwargs), signature), tensors[-1], function)
        return None

    def prove(self, samples: tuple[Any, ...], subject: Any) -> Proof:
        return rotation_proof.prove(subject, samples[1], samples[0])

    def bind(self, proof: Proof, signature: Any, shapes: Sequence[Sequence[int]]) -> Plan:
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

        apart = tuple(map(launch, range(len(heads))))
        q, k = heads[0], heads[-1]
        differ = [axis - len(q) for axis in range(len(q)) if q[axis] != k[axis]]
        together = apart[0] if _can_share(proof, k, differ) else None
        first = signature[1][:1] if is_tensor(signature[1][0]) else ()
        return Plan(proof, shape, first, together, sum(differ), apart)


def _can_share(proof: Proof, k: Sequence[int], differ: list[int]) -> bool:
    """Whether one launch can take q and k: they differ only in their numbers of heads."""
    orders = [[a for a in order or range(len(k)) if k[a] > 1] for order in proof.orders]
    fixed = {-1, *(axis - len(k) for axis in proof.table_axes)}
    heads_only = len(differ) <= 1 and fixed.isdisjoint(differ)
    return heads_only and orders[0] == orders[-1] and proof.dtypes[0] == proof.dtypes[-1]


def _signature(args: Sequence[Any], tensors: list[Any]) -> tuple[Any, ...] | None:
    """A `Prover`'s signature, or None for an unknown kind of argument. Collects the tensors."""
    signature: list[Any] = []
    for arg in args:
        if type(arg) is not Tensor and isinstance(arg, Pending):
            if is_plain_norm(arg):
                x = arg.x
                signature.append((Tensor, x.shape, x.stride(), arg.plan.dtype, x.device))
                tensors.append(arg)
                continue
            if type(arg) is Joined and arg.value is None and all(map(is_plain_norm, arg.parts)):
                first, shape = arg.parts[0], list(arg.parts[0].x.shape)
                shape[arg.axis] = sum(arg.sizes)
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


def _run(plan: Plan, heads: list[Any], tensors: list[Any]) -> Sequence[Tensor]:
    tables = []
    for index, part, columns in plan.proof.tables:
        table = tensors[index] if type(tensors[index]) is Tensor else force(tensors[index])
        table = getattr(table, part) if part else table
        table = table[..., columns] if columns else table
        tables.append(table.float() if table.dtype is torch.float64 else table)
    if plan.together and _kind(heads[0]) == _kind(heads[-1]):
        return _rotate(plan, plan.together, heads, tables)
    launches = zip(itertools.cycle(plan.apart), heads)
    return [_rotate(plan, launch, [x], tables)[0] for launch, x in launches]


def _kind(x: Any) -> Any:
    """Inputs of one kind can share a launch."""
    if type(x) is Joined:
        return x.axis, x.sizes
    return x.head_axis if isinstance(x, Normalized) else 0


def _rotate(plan: Plan, launch: Launch, heads: list[Any], tables: list[Tensor]) -> Sequence[Tensor]:
    rotation, shape, first = plan.proof.rotation, plan.table_shape, heads[0]
    if type(first) is not Joined:
        axis = _kind(first)
        if axis and (shape[axis + 1] > 1 or plan.differ not in (0, axis)):
            heads = [force(x) for x in heads]  # A norm across heads needs tables that they share.
        return _launch(launch, rotation, heads, tables)
    if launch.order or shape[first.axis + 1] == 1:
        return _launch(launch, rotation, [force(x) for x in heads], tables)
    # Each part is normalized and rotated by its own rows, and only then are they joined.
    rows = [t.view(*shape, t.shape[-1]).split(first.sizes, first.axis) for t in tables]
    launch = launch._replace(table_shape=None)
    parts = [
        _launch(launch, rotation, [x.parts[i] for x in heads], [t[i] for t in rows])
        for i in range(len(first.sizes))
    ]
    return [torch.cat(outputs, first.axis) for outputs in zip(*parts, strict=True)]


def _launch(
    launch: Launch, rotation: Rotation, heads: Sequence[Any], tables: Sequence[Tensor]
) -> Sequence[Tensor]:
    dtype, order, back, table_shape, table_order = launch
    inputs: list[Any] = [None, None]
    norms: list[Any] = [_NO_NORM, _NO_NORM]
    head_axis = 0
    for index, x in enumerate(heads):
        if isinstance(x, Normalized):
            norm, head_axis, x_plan, x = x.norm, x.head_axis, x.plan, x.x
            if head_axis:
                norm = x_plan.across_heads, *norm[1:]
                head_axis = back[head_axis] - x.ndim if back else head_axis
            norms[index] = norm
        x = x if x.dtype is dtype else x.float()  # Kernels round to their input's dtype.
        inputs[index] = x.permute(order) if order else x
    q, k = inputs
    if k is not None and k.dtype is not q.dtype:
        q, k = q.float(), k.float()
    if table_shape is not None:
        tables = [table.view(*table_shape, table.shape[-1]) for table in tables]
    if table_order:
        tables = [table.permute(table_order) for table in tables]
    outputs: Sequence[Tensor] = rotate_qk(
        q, k, tables, rotation, None, norms[0], norms[1], head_axis
    )
    if q.dtype is not dtype:
        outputs = [y.to(dtype) for y in outputs]
    return [y.permute(back) for y in outputs] if back else outputs
