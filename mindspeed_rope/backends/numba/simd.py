"""Fixed-width vectors for Numba kernels.

LLVM splits a vector of any width into the registers of the CPU at hand. Its loop vectoriser does
far worse on our short loops, with alias checks, scalar remainders and needless shuffles.
Addresses are plain integers; formats, widths and lane lists must be compile-time constants.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()
_constant_intrinsic = intrinsic(prefer_literal=True)

SPLIT = "bfloat16, even channels first"
"""A format that needs no shuffles: two channels share a 32-bit word, and a shift or a mask widens
either. `store` rounds it without a test for NaN, so a NaN's low 16 bits must be zero."""

STREAM_ALIGNMENT = 32


class Vector(types.Type):
    def __init__(self, dtype: types.Type, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.width))


def _static(generate: Callable[..., Any], result: Any, *args: Any) -> Any:
    """An intrinsic's signature and code, from `generate(builder, *values)`."""
    return result(*args), lambda context, builder, signature, values: generate(builder, *values)


def _shuffle(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def _filled(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _read(builder: Any, address: Any, lane: Any, width: int) -> Any:
    vector = ir.VectorType(lane, width)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any, streaming: bool = False) -> None:
    at = builder.inttoptr(address, value.type.as_pointer())
    written = builder.store(value, at, align=STREAM_ALIGNMENT if streaming else 1)
    if streaming:
        written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


def _as(builder: Any, value: Any, lane: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(lane, value.type.count))


def _bfloat16_bits(builder: Any, value: Any) -> Any:
    """Words whose high half is `value` rounded to nearest even."""
    bits = _as(builder, value, _I32)
    odd = builder.and_(builder.lshr(bits, _filled(bits, 16)), _filled(bits, 1))
    return builder.add(builder.add(bits, _filled(bits, 0x7FFF)), odd)


def _high(builder: Any, words: Any) -> Any:
    return builder.and_(words, _filled(words, -0x10000))


def _encode_split(builder: Any, value: Any) -> Any:
    """Round in 16-bit lanes, which takes 8 instructions for 16 values instead of 10."""
    width, bits = value.type.count, _as(builder, value, _I32)
    even, odd = (_shuffle(builder, bits, range(at, at + width // 2)) for at in (0, width // 2))
    halves, sixteen = ir.VectorType(_I16, width), _filled(even, 16)
    high = builder.or_(builder.lshr(even, sixteen), _high(builder, odd))
    low = builder.or_(builder.and_(even, _filled(even, 0xFFFF)), builder.shl(odd, sixteen))
    high, low = builder.bitcast(high, halves), builder.bitcast(low, halves)
    # The low half's top bit rounds up, but for a tie beside an even high half.
    kind = ir.FunctionType(halves, [halves, halves])
    less = cgutils.get_or_insert_function(builder.module, kind, f"llvm.usub.sat.v{width}i16")
    low = builder.call(less, [low, builder.and_(builder.not_(high), _filled(high, 1))])
    return builder.add(high, builder.lshr(low, _filled(low, 15)))


def _encode(builder: Any, value: Any, form: str) -> Any:
    width = value.type.count
    if form == "float16":
        return builder.fptrunc(value, ir.VectorType(ir.HalfType(), width))
    if form == "float32":
        return value
    if form == SPLIT:
        return _encode_split(builder, value)
    bits = _bfloat16_bits(builder, value)
    bits = builder.lshr(bits, _filled(bits, 16))
    bits = builder.select(builder.fcmp_unordered("uno", value, value), _filled(bits, 0x7FC0), bits)
    return builder.trunc(bits, ir.VectorType(_I16, width))


def _decode(builder: Any, address: Any, form: str, width: int) -> Any:
    floats = ir.VectorType(_F32, width)
    if form == "float32":
        return _read(builder, address, _F32, width)
    if form == "float16":
        return builder.fpext(_read(builder, address, ir.HalfType(), width), floats)
    if form == SPLIT:
        words = _read(builder, address, _I32, width // 2)
        even = builder.shl(words, _filled(words, 16))
        return _as(builder, _shuffle(builder, even, range(width), _high(builder, words)), _F32)
    words = builder.zext(_read(builder, address, _I16, width), ir.VectorType(_I32, width))
    return _as(builder, builder.shl(words, _filled(words, 16)), _F32)


@_constant_intrinsic
def load(_: Any, address: Any, form: Any, width: Any) -> Any:
    """`width` values stored as "float32", "float16", "bfloat16" or SPLIT, widened to float32."""

    def generate(builder: Any, at: Any, *_: Any) -> Any:
        return _decode(builder, at, form.literal_value, width.literal_value)

    return _static(generate, Vector(types.float32, width.literal_value), types.int64, form, width)


@_constant_intrinsic
def store(_: Any, address: Any, form: Any, vector: Any) -> Any:
    """The reverse of `load`, rounding to nearest even."""

    def generate(builder: Any, at: Any, _: Any, value: Any) -> None:
        _write(builder, at, _encode(builder, value, form.literal_value))

    return _static(generate, types.none, types.int64, form, vector)


@_constant_intrinsic
def put(_: Any, address: Any, form: Any, vector: Any, streaming: Any) -> Any:
    """`store`, which with `streaming` bypasses the caches and needs an aligned address.

    The thread's next `count_up` makes streamed values visible to other threads.
    """

    def generate(builder: Any, at: Any, _: Any, value: Any, __: Any) -> None:
        _write(builder, at, _encode(builder, value, form.literal_value), streaming.literal_value)

    return _static(generate, types.none, types.int64, form, vector, streaming)


@_constant_intrinsic
def rounded(_: Any, vector: Any, form: Any) -> Any:
    """The float32 values that `store` and then `load` would give, with SPLIT's rule for NaN."""

    def generate(builder: Any, value: Any, _: Any) -> Any:
        if form.literal_value.startswith("bfloat16"):
            return _as(builder, _high(builder, _bfloat16_bits(builder, value)), _F32)
        return builder.fpext(_encode(builder, value, form.literal_value), value.type)

    return _static(generate, vector, vector, form)


@_constant_intrinsic
def take(_: Any, vector: Any, lanes: Any) -> Any:
    """`vector[lanes]`."""
    picked = [lane.literal_value for lane in lanes]
    result = Vector(vector.dtype, len(picked))
    return _static(
        lambda builder, value, _: _shuffle(builder, value, picked), result, vector, lanes
    )


@intrinsic
def join(_: Any, first: Any, second: Any) -> Any:
    """Two vectors of one width, end to end."""
    result = Vector(first.dtype, 2 * first.width)
    return _static(lambda b, x, y: _shuffle(b, x, range(result.width), y), result, first, second)


@_constant_intrinsic
def constant(_: Any, values: Any) -> Any:
    """A float32 vector of the given whole numbers."""
    lanes = ir.Constant(ir.VectorType(_F32, len(values)), [float(v.literal_value) for v in values])
    return _static(lambda builder, _: lanes, Vector(types.float32, len(values)), values)


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert between float32 and float64, or keep the low 32 bits of float64 lanes as int32."""
    result = Vector(dtype.instance_type, vector.width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = context.get_value_type(result)
        if result.dtype == types.int32:
            return builder.trunc(_as(builder, args[0], _I64), target)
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

    return _static(generate, types.boolean, mask)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, with one rounding where the CPU can. The operators never fuse."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product, *args = _spread(context, builder, a, (a, b, c), args)
        product = builder.fmul(product, args[0], flags=["contract"])
        return builder.fadd(product, args[1], flags=["contract"])

    return a(a, b, c), generate


def _spread(context: Any, builder: Any, vector: Vector, kinds: Any, values: Any) -> list[Any]:
    """The values as vectors: a scalar takes the lanes' type and fills them."""

    def fill(value: Any, kind: Any) -> Any:
        lanes = ir.Constant(context.get_value_type(vector), None)
        scalar = context.cast(builder, value, kind, vector.dtype)
        return _shuffle(builder, builder.insert_element(lanes, scalar, _I32(0)), [0] * vector.width)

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
    compare = builder.icmp_signed if a.type.element == _I32 else builder.fcmp_ordered
    return compare("==", a, b)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.eq, _equal, types.boolean)


@_constant_intrinsic
def scratch(_: Any, size: Any) -> Any:
    """The address of `size` bytes on the stack, aligned to a cache line."""

    def generate(builder: Any, _: Any) -> Any:
        block = cgutils.alloca_once(builder, _I8, size=size.literal_value)
        block.align = 64
        return builder.ptrtoint(block, _I64)

    return _static(generate, types.int64, size)


@_constant_intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes."""

    def generate(builder: Any, to: Any, at: Any, count: Any) -> None:
        to, at = (builder.inttoptr(address, _I8.as_pointer()) for address in (to, at))
        cgutils.raw_memcpy(builder, to, at, count, 1)

    return _static(generate, types.none, types.int64, types.int64, types.int64)


@intrinsic
def load_index(_: Any, address: Any) -> Any:
    def generate(builder: Any, at: Any) -> Any:
        return builder.load(builder.inttoptr(at, _I64.as_pointer()))

    return _static(generate, types.int64, types.int64)


@intrinsic
def count_up(_: Any, address: Any) -> Any:
    """Add one to an int64 atomically, and return its old value."""

    def generate(builder: Any, at: Any) -> Any:
        counter = builder.bitcast(at, _I64.as_pointer())
        return builder.atomic_rmw("add", counter, _I64(1), "monotonic")

    return _static(generate, types.int64, types.voidptr)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch a cache line. Any address is safe."""

    def generate(builder: Any, at: Any) -> None:
        at = builder.inttoptr(at, _I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [at.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [at, _I32(0), _I32(3), _I32(1)])

    return _static(generate, types.none, types.int64)
