"""Load and store vectors of float32 lanes in each float format.

Addresses are plain integers; formats and widths must be compile-time constants.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .simd import F32, I16, I32, Vector, constant_intrinsic, math_call, reinterpret, shuffle, static

SPLIT = "bfloat16, even channels first"
"""A format that needs no shuffles: two channels share a 32-bit word, and a shift or a mask widens
either. `store` rounds it without a test for NaN, so a NaN's low 16 bits must be zero."""
SPLIT_TIES_AWAY = f"{SPLIT}, ties away from zero"
"""Rounds in half the instructions. For results whose low bits are noise, and so make no ties."""

STREAM_ALIGNMENT = 32


def item_size(form: str) -> int:
    return 4 if form == "float32" else 2


def _filled(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _read(builder: Any, address: Any, lane: Any, width: int) -> Any:
    vector = ir.VectorType(lane, width)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any, streaming: bool = False) -> None:
    at = builder.inttoptr(address, value.type.as_pointer())
    written = builder.store(value, at, align=STREAM_ALIGNMENT if streaming else 1)
    if streaming:
        written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def _bfloat16_bits(builder: Any, value: Any) -> Any:
    """Words whose high half is `value` rounded to nearest even."""
    bits = reinterpret(builder, value, I32)
    odd = builder.and_(builder.lshr(bits, _filled(bits, 16)), _filled(bits, 1))
    return builder.add(builder.add(bits, _filled(bits, 0x7FFF)), odd)


def _high(builder: Any, words: Any) -> Any:
    return builder.and_(words, _filled(words, -0x10000))


def _encode_split(builder: Any, value: Any, ties_away: bool) -> Any:
    """Round in 16-bit lanes, which takes 8 instructions for 16 values instead of 10."""
    width, bits = value.type.count, reinterpret(builder, value, I32)
    if ties_away:
        bits = builder.add(bits, _filled(bits, 0x8000))
    even, odd = (shuffle(builder, bits, range(at, at + width // 2)) for at in (0, width // 2))
    halves, sixteen = ir.VectorType(I16, width), _filled(even, 16)
    high = builder.or_(builder.lshr(even, sixteen), _high(builder, odd))
    if ties_away:
        return high
    low = builder.or_(builder.and_(even, _filled(even, 0xFFFF)), builder.shl(odd, sixteen))
    high, low = builder.bitcast(high, halves), builder.bitcast(low, halves)
    # The low half's top bit rounds up, but for a tie beside an even high half.
    low = math_call(builder, "usub.sat", low, builder.and_(builder.not_(high), _filled(high, 1)))
    return builder.add(high, builder.lshr(low, _filled(low, 15)))


def _encode(builder: Any, value: Any, form: str) -> Any:
    width = value.type.count
    if form == "float16":
        return builder.fptrunc(value, ir.VectorType(ir.HalfType(), width))
    if form == "float32":
        return value
    if form.startswith(SPLIT):
        return _encode_split(builder, value, form == SPLIT_TIES_AWAY)
    bits = _bfloat16_bits(builder, value)
    bits = builder.lshr(bits, _filled(bits, 16))
    bits = builder.select(builder.fcmp_unordered("uno", value, value), _filled(bits, 0x7FC0), bits)
    return builder.trunc(bits, ir.VectorType(I16, width))


def _decode(builder: Any, address: Any, form: str, width: int) -> Any:
    floats = ir.VectorType(F32, width)
    if form == "float32":
        return _read(builder, address, F32, width)
    if form == "float16":
        return builder.fpext(_read(builder, address, ir.HalfType(), width), floats)
    if form.startswith(SPLIT):
        words = _read(builder, address, I32, width // 2)
        even = builder.shl(words, _filled(words, 16))
        return reinterpret(
            builder, shuffle(builder, even, range(width), _high(builder, words)), F32
        )
    words = builder.zext(_read(builder, address, I16, width), ir.VectorType(I32, width))
    return reinterpret(builder, builder.shl(words, _filled(words, 16)), F32)


@constant_intrinsic
def load(_: Any, address: Any, form: Any, width: Any) -> Any:
    """`width` values stored as "float32", "float16", "bfloat16" or SPLIT, widened to float32."""

    def generate(builder: Any, at: Any, *_: Any) -> Any:
        return _decode(builder, at, form.literal_value, width.literal_value)

    return static(generate, Vector(types.float32, width.literal_value), types.int64, form, width)


@constant_intrinsic
def store(_: Any, address: Any, form: Any, vector: Any) -> Any:
    """The reverse of `load`, rounding to nearest even."""

    def generate(builder: Any, at: Any, _: Any, value: Any) -> None:
        _write(builder, at, _encode(builder, value, form.literal_value))

    return static(generate, types.none, types.int64, form, vector)


@constant_intrinsic
def put(_: Any, address: Any, form: Any, vector: Any, streaming: Any) -> Any:
    """`store`, which with `streaming` bypasses the caches and needs an aligned address.

    The thread's next `count_up` makes streamed values visible to other threads.
    """

    def generate(builder: Any, at: Any, _: Any, value: Any, flag: Any) -> None:
        encoded = _encode(builder, value, form.literal_value)
        # Between basic blocks, LLVM scalarizes a vector whose width is no power of two.
        count, start, parts = encoded.type.count, 0, []
        lane_bytes = item_size(form.literal_value) * vector.width // count
        while start < count:
            end = start + (1 << ((count - start).bit_length() - 1))
            address = builder.add(at, at.type(start * lane_bytes))
            parts.append((address, shuffle(builder, encoded, range(start, end))))
            start = end
        with builder.if_else(flag) as branches:
            for branch, streamed in zip(branches, (True, False), strict=True):
                with branch:
                    for address, part in parts:
                        _write(builder, address, part, streamed)

    return static(generate, types.none, types.int64, form, vector, types.boolean)


@constant_intrinsic
def rounded(_: Any, vector: Any, form: Any) -> Any:
    """The float32 values that `store` and then `load` would give, with SPLIT's rule for NaN."""

    def generate(builder: Any, value: Any, _: Any) -> Any:
        if form.literal_value.startswith("bfloat16"):
            return reinterpret(builder, _high(builder, _bfloat16_bits(builder, value)), F32)
        return builder.fpext(_encode(builder, value, form.literal_value), value.type)

    return static(generate, vector, vector, form)
