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
def load_index(_: Any, address: Any) -> Any:
    def generate(builder: Any, at: Any) -> Any:
        return builder.load(builder.inttoptr(at, I64.as_pointer()))

    return static(generate, types.int64, types.int64)


@intrinsic
def count_up(_: Any, address: Any) -> Any:
    """Add one to an int64 atomically, and return its old value."""

    def generate(builder: Any, at: Any) -> Any:
        counter = builder.bitcast(at, I64.as_pointer())
        return builder.atomic_rmw("add", counter, I64(1), "monotonic")

    return static(generate, types.int64, types.voidptr)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch a cache line. Any address is safe."""

    def generate(builder: Any, at: Any) -> None:
        at = builder.inttoptr(at, I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [at.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [at, I32(0), I32(3), I32(1)])

    return static(generate, types.none, types.int64)
