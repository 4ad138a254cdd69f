"""Fixed-width vectors for Numba kernels.

LLVM splits a vector of any width into the registers of the CPU at hand. Its loop vectoriser does
far worse on our short loops, with alias checks, scalar remainders and needless shuffles.
Lane lists must be compile-time constants.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
LANES = 16
"""The width of lane-wise sums."""
constant_intrinsic = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.width))


def static(generate: Callable[..., Any], result: Any, *args: Any) -> Any:
    """An intrinsic's signature and code, from `generate(builder, *values)`."""
    return result(*args), lambda context, builder, signature, values: generate(builder, *values)


def shuffle(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def reinterpret(builder: Any, value: Any, lane: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(lane, value.type.count))


@constant_intrinsic
def take(_: Any, vector: Any, lanes: Any) -> Any:
    """`vector[lanes]`."""
    picked = [lane.literal_value for lane in lanes]
    result = Vector(vector.dtype, len(picked))
    return static(lambda builder, value, _: shuffle(builder, value, picked), result, vector, lanes)


@intrinsic
def join(_: Any, first: Any, second: Any) -> Any:
    """Two vectors, end to end. The second is no wider than the first."""
    result = Vector(first.dtype, first.width + second.width)

    def generate(builder: Any, x: Any, y: Any) -> Any:
        padded = shuffle(builder, y, [lane % second.width for lane in range(first.width)])
        return shuffle(builder, x, range(result.width), padded)

    return static(generate, result, first, second)


@constant_intrinsic
def constant(_: Any, values: Any) -> Any:
    """A float32 vector of the given whole numbers."""
    lanes = ir.Constant(ir.VectorType(F32, len(values)), [float(v.literal_value) for v in values])
    return static(lambda builder, _: lanes, Vector(types.float32, len(values)), values)


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert between float32 and float64, or keep the low 32 bits of float64 lanes as int32."""
    result = Vector(dtype.instance_type, vector.width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = context.get_value_type(result)
        if result.dtype == types.int32:
            return builder.trunc(reinterpret(builder, args[0], I64), target)
        return (builder.fpext if result.dtype == types.float64 else builder.fptrunc)(
            args[0], target
        )

    return result(vector, dtype), generate


@intrinsic
def where(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    """Lane by lane, `yes if mask else no`, as float32. Either may be a scalar."""
    result = Vector(types.float32, mask.width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_spread(context, builder, result, (yes, no), args[1:]))

    return result(mask, yes, no), generate


@intrinsic
def every(_: Any, mask: Any) -> Any:
    def generate(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, ir.IntType(mask.width))
        return builder.icmp_unsigned("==", bits, bits.type(-1))

    return static(generate, types.boolean, mask)


def math_call(builder: Any, name: str, *args: Any) -> Any:
    """Call one of LLVM's lane-wise functions."""
    vector = args[0].type
    kind = ir.FunctionType(vector, [vector] * len(args))
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, with one rounding where the CPU can. The operators never fuse."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return math_call(builder, "fmuladd", *_spread(context, builder, a, (a, b, c), args))

    return a(a, b, c), generate


@intrinsic
def inverse_root(_: Any, a: Any) -> Any:
    return static(lambda b, x: b.fdiv(x.type([1.0] * a.width), math_call(b, "sqrt", x)), a, a)


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """`LANES` partial sums of `a * b`, in a fixed order. `b` may be a scalar."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors, total = _spread(context, builder, a, (a, b), args), None
        for start in range(0, a.width, LANES):
            lanes = [min(lane, a.width) for lane in range(start, start + LANES)]  # Pads with 0.
            x, y = (shuffle(builder, factor, lanes, factor.type(None)) for factor in factors)
            total = math_call(builder, "fmuladd", x, y, total) if start else builder.fmul(x, y)
        return total

    return Vector(a.dtype, LANES)(a, b), generate


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    """The sum of a power of two of lanes, in a fixed order."""

    def generate(builder: Any, value: Any) -> Any:
        while half := value.type.count // 2:
            halves = (shuffle(builder, value, range(at, at + half)) for at in (0, half))
            value = builder.fadd(*halves)
        return builder.extract_element(value, I32(0))

    return static(generate, vector.dtype, vector)


@intrinsic
def row_sums(_: Any, vector: Any) -> Any:
    """The sum of each run of `LANES` lanes, in a fixed order."""
    result = Vector(vector.dtype, vector.width // LANES)

    def generate(builder: Any, value: Any) -> Any:
        while (count := value.type.count) > result.width:
            value = builder.fadd(*(shuffle(builder, value, range(at, count, 2)) for at in (0, 1)))
        return value

    return static(generate, result, vector)


def _spread(context: Any, builder: Any, vector: Vector, kinds: Any, values: Any) -> list[Any]:
    """The values as vectors: a scalar takes the lanes' type and fills them."""

    def fill(value: Any, kind: Any) -> Any:
        lanes = ir.Constant(context.get_value_type(vector), None)
        scalar = context.cast(builder, value, kind, vector.dtype)
        return shuffle(builder, builder.insert_element(lanes, scalar, I32(0)), [0] * vector.width)

    return [v if isinstance(k, Vector) else fill(v, k) for k, v in zip(kinds, values, strict=True)]


def _define(op: Any, generate: Callable[..., Any], lane: Any = None) -> None:
    """Define `vector op vector` and `vector op scalar`."""

    def result(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and (left == right or isinstance(right, types.Number)):
            return Vector(lane or left.dtype, left.width)
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kinds = signature.args
        return generate(builder, *_spread(context, builder, kinds[0], kinds, args))

    type_callable(op)(lambda context: result)
    for right in (Vector, types.Number):
        lower_builtin(op, Vector, right)(lower)


def _equal(builder: Any, a: Any, b: Any) -> Any:
    compare = builder.icmp_signed if a.type.element == I32 else builder.fcmp_ordered
    return compare("==", a, b)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.eq, _equal, types.boolean)
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), types.boolean)
