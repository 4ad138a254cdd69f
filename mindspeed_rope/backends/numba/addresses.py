"""Raw memory for Numba kernels, whose addresses are plain integers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import I8, I32, I64, constant_intrinsic, static


@constant_intrinsic
def scratch(_: Any, size: Any) -> Any:
    """The address of `size` bytes on the stack, aligned to a cache line."""

    def generate(builder: Any, _: Any) -> Any:
        block = cgutils.alloca_once(builder, I8, size=size.literal_value)
        block.align = 64
        return builder.ptrtoint(block, I64)

    return static(generate, types.int64, size)


@constant_intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes."""

    def generate(builder: Any, to: Any, at: Any, count: Any) -> None:
        to, at = (builder.inttoptr(address, I8.as_pointer()) for address in (to, at))
        cgutils.raw_memcpy(builder, to, at, count, 1)

    return static(generate, types.none, types.int64, types.int64, types.int64)


@intrinsic
def fill_zeros(_: Any, address: Any, size: Any) -> Any:
    def generate(builder: Any, at: Any, count: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(at, I8.as_pointer()), count, 0)

    return static(generate, types.none, types.int64, types.int64)


@intrinsic
def load_scalar(_: Any, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(args[0], kind.as_pointer()), align=1)

    return dtype.instance_type(types.int64, dtype), generate


@intrinsic
def store_scalar(_: Any, address: Any, value: Any) -> Any:
    def generate(builder: Any, at: Any, scalar: Any) -> None:
        builder.store(scalar, builder.inttoptr(at, scalar.type.as_pointer()), align=1)

    return static(generate, types.none, types.int64, value)


@intrinsic
def as_record(_: Any, address: Any, dtype: Any) -> Any:
    """The structure at an address, whose fields a NumPy dtype names."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return dtype.dtype(types.int64, dtype), generate


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def generate(builder: Any, at: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(at, kind.as_pointer()), cgutils.unpack_tuple(builder, values))

    return static(generate, types.none, types.int64, types.UniTuple(types.int64, len(arguments)))


@intrinsic
def quotient(_: Any, a: Any, b: Any) -> Any:
    """`a // b` of positive 32-bit numbers, without Python's tests for zero and for signs."""

    def generate(builder: Any, *values: Any) -> Any:
        return builder.zext(builder.udiv(*(builder.trunc(value, I32) for value in values)), I64)

    return static(generate, types.int64, types.int64, types.int64)


@intrinsic
def out_of_line(_: Any) -> Any:
    """Mark the calling function as rarely used, so that it takes no registers from its callers."""

    def generate(builder: Any) -> None:
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("cold")

    return static(generate, types.none)


@intrinsic
def count_up(_: Any, address: Any) -> Any:
    """Add one to an int64 atomically, and return its old value. It orders memory as a lock does."""

    def generate(builder: Any, at: Any) -> Any:
        cast = builder.inttoptr if at.type == I64 else builder.bitcast
        return builder.atomic_rmw("add", cast(at, I64.as_pointer()), I64(1), "seq_cst")

    return static(generate, types.int64, address)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch a cache line. Any address is safe."""

    def generate(builder: Any, at: Any) -> None:
        at = builder.inttoptr(at, I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [at.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [at, I32(0), I32(3), I32(1)])

    return static(generate, types.none, types.int64)
