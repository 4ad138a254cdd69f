"""Compile and launch Triton kernels, with little host time and no specialisation on sizes.

Triton's own launch path inspects every argument on every call, and compiles again when an integer
becomes 1 or a multiple of 16. Here a kernel depends only on its constants, on its tensors' dtypes
and on their alignment.
"""

from __future__ import annotations

import functools
import math
import subprocess
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime import driver

if Version(triton.__version__).release < (3, 6):
    raise ImportError(f"Triton is {triton.__version__}; it must be 3.6 or newer")

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
"""The dtypes that fp32 arithmetic serves."""

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}


def decline_device(x: Tensor) -> str | None:
    """The reason why no Triton kernel can run on x's device, or None."""
    if INTERPRETED.value and x.is_cpu:
        return None
    return _device_problem(x.device)


@functools.cache
def _device_problem(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it runs on CUDA, or on CPU with TRITON_INTERPRET=1, and x is on {device.type}"
    try:
        with torch.cuda.device(device.index):
            target = driver.active.get_current_target()
    # Triton builds its driver with the C compiler, and asserts that it finds libcuda.
    except (AssertionError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        return f"its driver does not start: {error}"
    if target.backend == "cuda" and target.arch < 80:
        return f"it needs compute capability 8.0, and {device} has {target.arch / 10}"
    return None


class Launch:
    """One launch, to be cached by its tensors' layouts and called with the tensors.

    The kernel's parameters are the tensors, then `numbers`, then `constants`. A number is an int
    (int64, but int32 under the interpreter), a float (fp32) or a tuple of numbers. Nothing is known
    about its value, so pass a stride in units of a constant and multiply in the kernel. `options`
    are Triton's; `num_warps` counts 32 threads each, also where ROCm's have 64.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        numbers: Sequence[Any],
        constants: Sequence[Any],
        **options: Any,
    ) -> None:
        self.kernel, self.grid = kernel, (programs, 1, 1)
        self.options = {"enable_fp_fusion": True, **options}  # Triton 3.9 warns if it is unsaid.
        self.numbers, self.constants = tuple(numbers), tuple(constants)
        self._scalars = (*numbers, *constants)
        self._loaded: dict[tuple[int, int], tuple[Any, ...]] = {}

    def __call__(self, *tensors: Any) -> None:
        """Run on the first tensor's device and its current stream.

        Later tensors may be None. Their dtypes must be the same on every call.
        """
        if INTERPRETED.value:
            self.kernel[self.grid](*tensors, *self._scalars)
            return
        device = tensors[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*tensors)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = device, math.gcd(16, *pointers)
        if (loaded := self._loaded.get(key)) is None:
            variant = self.variant(tensors, driver.active.get_current_target())
            loaded = self._loaded[key] = _load(device, *variant)
        run, stream, handles, _ = loaded
        run(*self.grid, stream(device), *handles, *pointers, *self._scalars)

    def variant(self, tensors: Sequence[Tensor | None], target: Any) -> tuple[Any, ...]:
        """The arguments of `build`: all that the machine code depends on."""
        types = [None if tensor is None else _POINTERS[tensor.dtype] for tensor in tensors]
        alignment = math.gcd(16, *(tensor.data_ptr() for tensor in tensors if tensor is not None))
        return (
            self.kernel,
            (*types, *_types(self.numbers)),
            alignment,
            self.constants,
            tuple(self.options.items()),
            target,
        )


def _types(number: Any) -> Any:
    if isinstance(number, tuple):
        return tuple(map(_types, number))
    return "fp32" if isinstance(number, float) else "i64"


def build(
    kernel: Any,
    types: tuple[Any, ...],
    alignment: int,
    constants: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    target: Any,
) -> Any:
    """Compile for a `GPUTarget`, which need not be this machine's."""
    names = kernel.arg_names
    values = dict(zip(names[len(types) :], constants, strict=True))
    values.update((name, None) for name, kind in zip(names, types, strict=False) if kind is None)
    signature = dict(zip(names, types, strict=False)) | dict.fromkeys(values, "constexpr")
    pointers = [i for i, kind in enumerate(types) if kind in _POINTERS.values()]
    hints = {(i,): [["tt.divisibility", alignment]] for i in pointers}
    chosen = dict(options)
    chosen["num_warps"] = max(chosen.get("num_warps", 4) * 32 // target.warp_size, 1)
    return triton.compile(ASTSource(kernel, signature, values, hints), target, chosen)


@functools.cache
def _load(device: int, *variant: Any) -> tuple[Any, ...]:
    """Load a kernel on the current device, which is `device`. The last item keeps it loaded."""
    code = build(*variant)
    run = code.run  # Asking for this loads the code and sets `function`.
    # No launch metadata and no hooks, which cost microseconds even when none is registered.
    handles = code.function, code.packed_metadata, None, None, None
    return run, driver.active.get_current_stream, handles, code


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own conversion truncates.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Convert to fp32."""
    if INTERPRETED and value.dtype == tl.bfloat16:  # The interpreter's own garbles subnormals.
        result = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(
            tl.float32, bitcast=True
        )
    else:
        result = value.to(tl.float32)
    return result
