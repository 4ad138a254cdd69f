"""Compile and launch Triton kernels, with little host time and no specialisation on sizes.

Triton's own launch path inspects every argument on every call, and compiles again when an integer
becomes 1 or a multiple of 16. Here a kernel depends only on its constants, on its tensors' dtypes
and on their alignment. That takes private names of Triton and torch, which are all in this file.
Where one is missing or has changed, the public `kernel[grid](...)` serves.
"""

from __future__ import annotations

import copy
import functools
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor

from ...runtime.operation import BuildFailed, Declined, Output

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
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def check_supported(device: torch.device, *dtypes: torch.dtype) -> None:
    """Raise `Declined` unless kernels can run on this device, on data of these dtypes."""
    _check_device(device)
    for dtype in dtypes:
        if dtype not in DTYPES:
            raise Declined(f"it has no {dtype} kernel")


def _check_device(device: torch.device) -> None:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise Declined(f"it needs compute capability 8.0, and {device} has {major}.{minor}")
    elif not (INTERPRETED.value and device.type == "cpu"):
        raise Declined(
            f"it runs on CUDA, or on CPU with TRITON_INTERPRET=1, and x is on {device.type}"
        )


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":  # The interpreter
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


class Variant(NamedTuple):
    """All that the machine code depends on, but for the GPU."""

    kernel: Any
    pointers: tuple[tuple[tuple[str, int] | None, ...], ...]
    """The type and alignment of each input, and of each output."""
    numbers: tuple[Any, ...]
    """Their types."""
    constants: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]


class Launch:
    """`launch(*inputs)` allocates `outputs`, runs the kernel and returns them.

    The kernel's parameters are the tuple of inputs, any of which may be None, the tuple of outputs,
    each of `numbers` and each of `constants`. The inputs' dtypes must be the same on every call.

    A number is an int, a float (fp32) or a tuple of numbers, which may be named. An int arrives as
    int64, but on the public path as int32 or a constant, so convert it with `tl.cast`. Nothing is
    known about its value, so pass a stride in units of a constant and multiply in the kernel.
    `options` are Triton's; `num_warps` counts 32 threads each, also where ROCm's have 64.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        programs: int,
        outputs: Sequence[Output],
        numbers: Sequence[Any],
        constants: Sequence[Any],
        **options: Any,
    ) -> None:
        self.kernel, self.device, self.programs, self.outputs = kernel, device, programs, outputs
        self.numbers, self.constants = tuple(numbers), tuple(constants)
        # Triton 3.9 warns if enable_fp_fusion is left unsaid.
        self.options = {"enable_fp_fusion": True, "num_warps": 4, **options}
        self._index, self._scalars = device.index or 0, (*numbers, *constants)
        self._entries: dict[Any, _Entry | None] = {}

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Run on the device's current stream. This is the host path, so it calls only C."""
        device, index = self.device, self._index
        if not INTERPRETED.value and index != _current_device():
            with torch.cuda.device(index):
                return self(*inputs)
        outputs = tuple([torch.empty(*s, dtype=dtype, device=device) for s, dtype in self.outputs])
        reads = tuple([0 if tensor is None else tensor.data_ptr() for tensor in inputs])
        writes = tuple(map(Tensor.data_ptr, outputs))
        key = math.gcd(16, *reads, *writes) == 16 or tuple([at % 16 for at in reads + writes])
        if INTERPRETED.value:
            entry = None
        elif (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = _load(index, self.variant(inputs, outputs))
        if entry is None:
            self.run_public(inputs, outputs)
            return outputs
        launch, handles, packed, _ = entry
        arguments = reads, writes, *self._scalars
        stream = _current_stream(index)
        launch(self.programs, 1, 1, stream, *handles, *((arguments,) if packed else arguments))
        return outputs

    def run_public(self, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        options = _for_warp_size(self.options, 64 if torch.version.hip else 32)
        try:
            self.kernel[self.programs,](inputs, outputs, *self._scalars, **options)
        except Exception as error:
            raise _failure(error) from error

    def variant(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Variant:
        def pointer(tensor: Tensor | None) -> tuple[str, int] | None:
            if tensor is None:
                return None
            return _POINTERS[tensor.dtype], math.gcd(16, tensor.data_ptr())

        pointers = tuple(map(pointer, inputs)), tuple(map(pointer, outputs))
        options = tuple(self.options.items())
        return Variant(self.kernel, pointers, _types(self.numbers), self.constants, options)


def _failure(error: BaseException) -> BuildFailed:
    """Triton wraps an error once for each device function on the way to it."""
    while error.__cause__ is not None:
        error = error.__cause__
    return BuildFailed(f"{type(error).__name__}: {error}")


def _types(number: Any) -> Any:
    if isinstance(number, tuple):
        return tuple.__new__(type(number), map(_types, number))
    return "fp32" if isinstance(number, float) else "i64"


def _for_warp_size(options: Any, warp_size: int) -> dict[str, Any]:
    chosen = dict(options)
    if warp_size != 32:
        chosen["num_warps"] = max(chosen["num_warps"] * 32 // warp_size, 1)
        chosen.pop("maxnreg", None)
    return chosen


def build(variant: Variant, target: Any) -> Any:
    """Compile for a `GPUTarget`, which need not be this machine's."""
    kernel, pointers, numbers, constants, options = variant
    types = [tuple(p[0] if p else "constexpr" for p in group) for group in pointers] + [*numbers]
    values: dict[Any, Any] = {(i,): value for i, value in enumerate(constants, len(types))}
    hints: dict[Any, Any] = {}
    for i, group in enumerate(pointers):
        values |= {(i, j): None for j, pointer in enumerate(group) if not pointer}
        hints |= {(i, j): [["tt.divisibility", p[1]]] for j, p in enumerate(group) if p}
    names = inspect.signature(kernel.fn).parameters
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, values, hints)
    return triton.compile(source, target, _for_warp_size(options, target.warp_size))


class _Entry(NamedTuple):
    """Triton's C function, as `launch(*grid, stream, *handles, *arguments)`."""

    launch: Callable[..., None]
    handles: tuple[Any, ...]
    packed: bool
    """It takes the kernel's arguments as one tuple."""
    code: Any
    """Keeps the kernel loaded."""


@functools.cache
def _load(device: int, variant: Variant) -> _Entry | None:
    """Load a kernel on the current device, which is `device`. None leaves it to the public path."""
    try:
        code = build(variant, triton.runtime.driver.active.get_current_target())
        return _find_entry(code, 2 + len(variant.numbers) + len(variant.constants))
    except triton.TritonError as error:
        raise _failure(error) from error
    except Exception:
        logging.getLogger("mindspeed_rope").info("using Triton's public launch path", exc_info=True)
        return None


def _find_entry(code: Any, count: int) -> _Entry:
    """See what Triton's Python launcher hands its C function, which differs between versions."""
    run, seen = code.run, []  # Asking for `run` loads the code and sets `function`.
    # No launch metadata and no hooks, which cost microseconds even when none is registered.
    handles = code.function, code.packed_metadata, None, None, None
    place, arguments = [object() for _ in range(4)], tuple(object() for _ in range(count))
    probe = copy.copy(run)
    launch, probe.launch = run.launch, lambda *passed: seen.extend(passed)
    probe(*place, *handles, *arguments)  # Raises if it needs the grid, as for scratch memory.
    start, packed = seen.index(place[0]), seen[-1] == arguments
    end = -1 if packed else -count
    if seen[start : start + 4] != place or not (packed or tuple(seen[end:]) == arguments):
        raise TypeError("its launcher takes other arguments")
    if start:
        launch = functools.partial(launch, *seen[:start])
    return _Entry(launch, tuple(seen[start + 4 : end]), packed, code)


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
