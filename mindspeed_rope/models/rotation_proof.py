"""Find out on a probe which rotation a function is, and how it reads its tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.rope.describe import MAX_AXES
from ..ops.rope.reference import evens_first, per_channel, quarter_turn
from ..ops.rope.spec import Rotation
from .probing import DTYPES, Order, Sample, agree, isolated, output_order, spread
from .source import Unfusable

UNKNOWN = object()
"""An argument whose value the source does not show."""

_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)
_PAIRINGS = (Rotation(), Rotation(interleaved=True), Rotation(mla_order=True))


class Table(NamedTuple):
    tensor: int
    """The index among the call's tensors."""
    part: str = ""
    """"real" or "imag", for a complex tensor."""
    columns: slice | None = None


class Proof(NamedTuple):
    """The function rotates its first tensors, one for each of `dtypes`, by the others."""

    rotation: Rotation
    tables: tuple[Table, ...]
    """cos and sin, or the angles."""
    table_axes: tuple[int, ...]
    """The axes of the inputs along which the tables change."""
    dtypes: tuple[torch.dtype, ...] = ()
    orders: tuple[Order | None, ...] = ()
    returns_tuple: bool = False


def prove(function: Any, samples: Sequence[Any], keywords: Sequence[str]) -> Proof:
    """The last of `samples` are passed by `keywords`. Raises unless the function is a rotation."""
    generator, proof = torch.Generator().manual_seed(0), None
    for exact in True, False:
        tensors: list[Tensor] = []
        args = _drawn(samples, generator, exact, tensors)
        if exact:
            spread(tensors[0])
        before, count = [tensor.clone() for tensor in tensors], len(args) - len(keywords)
        result = function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        outputs = result if type(result) is tuple else (result,)
        _check_call(tensors, before, outputs)
        candidates = _candidates(tensors, len(outputs)) if proof is None else [proof]
        proof = next((found for found in candidates if _fits(found, tensors, outputs, exact)), None)
        if proof is None:
            raise Unfusable("on a probe it is none of the rotations that the kernels have")
    assert proof is not None
    if any(y.dtype not in DTYPES for y in (*outputs, *tensors[: len(outputs)])):
        raise Unfusable("it is not in fp32, bf16 or fp16")
    if len(proof.tables) == 1 and tensors[-1].dtype is torch.float64:
        raise Unfusable("its angles are in float64, and the kernels would round them to fp32")
    dtypes, orders = tuple(y.dtype for y in outputs), tuple(map(output_order, outputs))
    return proof._replace(dtypes=dtypes, orders=orders, returns_tuple=type(result) is tuple)


def _drawn(item: Any, generator: torch.Generator, exact: bool, tensors: list[Tensor]) -> Any:
    if isinstance(item, Sample):
        if not (item.dtype.is_floating_point or item.dtype.is_complex):
            raise Unfusable(f"it takes a tensor of {item.dtype}")
        tensors.append(item.draw(generator, exact))
        return tensors[-1]
    if type(item) is tuple:
        return tuple(_drawn(part, generator, exact, tensors) for part in item)
    return item


def _check_call(tensors: list[Tensor], before: list[Tensor], outputs: Sequence[Any]) -> None:
    if not all(map(torch.equal, tensors, before)):
        raise Unfusable("it changes its inputs")
    heads, tables = tensors[: len(outputs)], tensors[len(outputs) :]
    if len(outputs) > 2 or not 0 < len(tables) <= 2 or tables[0].shape != tables[-1].shape:
        raise Unfusable("it does not take one or two inputs and then their tables")
    if any(t.is_complex() for t in (heads if len(tables) == 1 else tensors)):
        raise Unfusable("it takes complex numbers other than one table")
    if any(getattr(y, "shape", None) != x.shape for x, y in zip(heads, outputs, strict=True)):
        raise Unfusable("its outputs do not have its inputs' shapes")
    if len({x.dim() for x in heads}) > 1 or heads[0].dim() > MAX_AXES:
        raise Unfusable(f"its inputs do not have the same number of axes, at most {MAX_AXES}")
    if len({tensor.device for tensor in tensors}) > 1:
        raise Unfusable("its tables are on another device")


def _candidates(tensors: list[Tensor], count: int) -> Iterator[Proof]:
    """Every rotation that the shapes allow, the usual ones first."""
    shape, table = tensors[0].shape, tensors[count]
    sources: list[tuple[Table, ...]]
    if len(tensors) == count + 2:
        sources = [(Table(count), Table(count + 1)), (Table(count + 1), Table(count))]
    elif table.is_complex():
        sources = [(Table(count, "real"), Table(count, "imag"))]
    else:
        sources = [(Table(count),)]
    half = slice(table.shape[-1] // 2)
    columns = [(None, None), (None, None), (half, half), (_EVEN, _ODD), (_EVEN, _EVEN)]
    sizes = [n for n in table.shape[:-1] if n != 1]
    places = itertools.combinations(range(len(shape) - 1), len(sizes))
    places_that_fit = [axes for axes in places if [shape[axis] for axis in axes] == sizes]
    for sign, source, (per_pair, chosen), axes, pairing in itertools.product(
        (1.0, -1.0), sources, enumerate(columns), places_that_fit, _PAIRINGS
    ):
        tables = tuple(t._replace(columns=c) for t, c in zip(source, chosen, strict=False))
        yield Proof(pairing._replace(per_pair=bool(per_pair), sin_scale=sign), tables, axes)


def _fits(proof: Proof, tensors: list[Tensor], outputs: Sequence[Tensor], exact: bool) -> bool:
    rotation, tables = proof.rotation, []
    shape = [n if a in proof.table_axes else 1 for a, n in enumerate(tensors[0].shape[:-1])]
    for index, part, columns in proof.tables:
        table = getattr(tensors[index], part) if part else tensors[index]
        table = table[..., columns or slice(None)].cpu().double().reshape(*shape, -1)
        tables.append(per_channel(table, rotation))
    cos, sin = tables if len(tables) == 2 else (tables[0].cos(), tables[0].sin())
    width = cos.shape[-1]
    for x, y in zip(tensors, outputs, strict=False):
        if width % 2 or width > x.shape[-1] or sin.shape != cos.shape:
            return False
        x = x.cpu().double()
        head = evens_first(x[..., :width]) if rotation.mla_order else x[..., :width]
        head = head * cos + quarter_turn(head, rotation.interleaved) * sin * rotation.sin_scale
        if not agree(y, torch.cat((head, x[..., width:]), -1), exact):
            return False
    return True


def prove_some_call(
    function: Any, arguments: Sequence[Any], keywords: Sequence[str], try_complex: bool
) -> None:
    """Raises unless the function is a rotation for some usual values of the `UNKNOWN` arguments."""

    def search() -> None:
        reason = "it takes none of the usual inputs and tables"
        unknown = sum(argument is UNKNOWN for argument in arguments)
        for guess in map(iter, _guesses(unknown, try_complex)):
            samples = tuple(next(guess, None) if a is UNKNOWN else a for a in arguments)
            try:
                prove(function, samples, keywords)
            except Unfusable as refusal:
                reason = str(refusal) if "rotations" not in reason else reason
            except Exception:  # A wrong guess fails in any way.
                continue
            else:
                return
        raise Unfusable(reason)

    if (refusal := isolated(search)) is not None:
        raise refusal


def _guesses(count: int, try_complex: bool) -> Iterator[tuple[Any, ...]]:
    """Inputs have as many heads as tokens, so that either layout fits."""
    for leading, width, x in itertools.product(
        ((1, 3), (3,), (1, 3, 1)), (16, 8), (Sample.on_cpu(1, 3, 3, 16), Sample.on_cpu(1, 3, 16))
    ):
        real = Sample.on_cpu(*leading, width)
        complex_ = [(real._replace(dtype=torch.complex64),)] * try_complex
        for tables in (real, real), ((real, real),), *complex_, (real,):
            yield from ((x,) * n + tables for n in (2, 1) if n + len(tables) <= count)
