"""Take Triton's real launch path to a CUDA driver that only records what it is given.

This proves that arguments reach the machine code in the right order and types, which neither the
interpreter nor a compilation shows. It replaces libcuda for good, so it needs its own process:
`python -m tests.backends.triton.fake_driver FOLDER`. To time the host path, call `install(folder)`,
and then use `backend="triton"` on CPU tensors.
"""

import copy
import ctypes
import importlib
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.nvidia import driver as nvidia

import mindspeed_rope
from mindspeed_rope.backends.triton import launcher
from mindspeed_rope.runtime import plans

from .ahead_of_time import GPUS
from .model_calls import MODELS

STREAM = 77
PRIVATE_NAMES = (
    *("triton.compiler", "triton.runtime", "code.run", "code.function", "code.packed_metadata"),
    *("run.launch", "run's arguments", "torch._cuda_getDevice", "torch._cuda_getCurrentRawStream"),
)
_FUNCTIONS = {
    "cuCtxGetCurrent": "(long *context) { *context = 1; return 0; }",
    "cuDeviceGetAttribute": "(int *value) { *value = 49152; return 0; }",
    "cuFuncGetAttribute": "(int *value) { *value = 1024; return 0; }",
    "cuPointerGetAttribute": "(long *value, int name, long at) { *value = at; return 0; }",
    "cuModuleLoadData": "(long *module) { *module = 1; return 0; }",
    "cuModuleGetFunction": "(long *function) { static long last; *function = ++last; return 0; }",
    "cuLaunchKernelEx": "(void *a, void *b, void *c) { if (seen) seen(a, b, c); return 0; }",
}
_TYPES = {int: ctypes.c_int64, float: ctypes.c_float}


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_long),
    )


def install(folder):
    """Build and load the driver. CPU tensors then count as being on GPU 0."""
    sources = (
        Path(nvidia.__file__).read_text() + Path(nvidia.__file__).with_suffix(".c").read_text()
    )
    names = re.findall(r"\bcu[A-Z]\w+", sources)
    names += [f"{name}_v2" for name in names]  # cuda.h renames some.
    bodies = dict.fromkeys(names, "() { return 0; }") | _FUNCTIONS
    code = "void (*seen)(void *, void *, void *);" + "".join(
        f"int {n}{b}" for n, b in bodies.items()
    )
    path = f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
    subprocess.run(command, input=code, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library = ctypes.CDLL(path)
    driver = nvidia.CudaDriver()
    driver.get_current_target = lambda: GPUS["sm_90"]
    # Like torch's own, these are C functions.
    driver.get_current_device = launcher._current_device = int
    driver.get_current_stream = launcher._current_stream = STREAM.__add__
    triton.runtime.driver.set_active(driver)
    launcher._check_device = lambda device: None
    return library


def _flat(value):
    nested = isinstance(value, tuple)
    return [leaf for item in value for leaf in _flat(item)] if nested else [value]


@contextmanager
def watching(library, numbers=True):
    """What the block's launches meant to send, and what the driver received."""
    seen = SimpleNamespace(sent=[], received=[], functions=[], devices=[1])
    call, types = launcher.Launch.__call__, []

    def send(self, *inputs):
        if seen.devices[-1] != 0:
            return call(self, *inputs)
        # The public path narrows some numbers and drops others, so only pointers compare there.
        values = [ctypes.c_float(v).value if type(v) is float else v for v in _flat(self.numbers)]
        pointers, values = [t.data_ptr() for t in inputs if t is not None], values * numbers
        types[:] = map(type, pointers + [0] * len(self.outputs) + values)
        outputs = call(self, *inputs)
        pointers += [t.data_ptr() for t in outputs]
        threads = 32 * self.options["num_warps"]
        seen.sent.append(((self.programs, 1, 1), threads, STREAM, pointers + values))
        return outputs

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
    def receive(config, function, parameters):
        values = [_TYPES[kind].from_address(parameters[i]).value for i, kind in enumerate(types)]
        seen.received.append((tuple(config[0].grid), config[0].block[0], config[0].stream, values))
        seen.functions.append(function)

    @contextmanager
    def on_device(index):
        seen.devices.append(index)
        yield
        seen.devices.pop()

    hook = ctypes.c_void_p.in_dll(library, "seen")
    hook.value = ctypes.cast(receive, ctypes.c_void_p).value
    with (
        mock.patch.object(launcher.Launch, "__call__", send),
        mock.patch.object(launcher, "_current_device", lambda: seen.devices[-1]),
        mock.patch.object(torch.cuda, "device", on_device),
    ):
        yield seen
    hook.value = None


def _rotate(tokens=16, offset=0):
    x, table = torch.empty(tokens * 64 + offset)[offset:], torch.empty(tokens, 1, 32)
    mindspeed_rope.rotary_mul(x.view(tokens, 2, 32), table, table)


def _region():
    call = MODELS["Qwen3, packed"]._replace(shapes=[(1, 3 * 128), (128,), (128,)])
    call.passes(*call.inputs(9))


def _forget():
    plans.forget()
    launcher._load.cache_clear()


def _trace():
    """The Python functions and the torch operations of a repeated launch."""
    _forget()
    _rotate()
    (bound,), python, operations = plans.bound_calls.values(), [], []
    inputs = [torch.empty(1024) if i in (0, 3, 4) else None for i in range(10)]
    sys.setprofile(lambda frame, event, _: event == "call" and python.append(frame.f_code.co_name))
    bound.launch(*inputs)
    sys.setprofile(None)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.append(str(function))
            return function(*args, **kwargs)

    with Watch():
        bound.launch(*inputs)
    return {"python": python, "torch": operations}


def _lacking(original, name):
    kept = {key: getattr(original, key) for key in ("run", "function", "packed_metadata")}
    if name == "launch":
        kept["run"] = copy.copy(original.run)
        del kept["run"].launch
    elif name == "run's arguments":
        kept["run"] = lambda *args: original.run(*args)
        kept["run"].launch = original.run.launch
    return SimpleNamespace(original=original, **{k: v for k, v in kept.items() if k != name})


def _without(library, private_name):
    """Hide the name from the launcher alone, since Triton's public path needs it too."""
    owner, _, name = private_name.rpartition(".")
    build = launcher.build
    with ExitStack() as stack:
        if owner == "triton":
            visible = SimpleNamespace(**{k: v for k, v in vars(triton).items() if k != name})
            stack.enter_context(mock.patch.object(launcher, "triton", visible))
        elif owner != "torch":
            stack.enter_context(
                mock.patch.object(launcher, "build", lambda *args: _lacking(build(*args), name))
            )
        _forget()
        if owner == "torch":
            return _without_torchs(library, name)
        with watching(library, numbers=False) as seen:
            _rotate()
            # The public path of 3.6 loses a 1 in a nested tuple, and such a call is declined.
            if not triton.__version__.startswith("3.6."):
                _region()
    return seen.sent, seen.received


def _without_torchs(library, name):
    """The launcher looks these up when it is imported."""
    stream = SimpleNamespace(cuda_stream=STREAM)
    with (
        mock.patch.dict(
            vars(torch._C), _cuda_getDevice=int, _cuda_getCurrentRawStream=STREAM.__add__
        ),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, current_stream=lambda i: stream),
    ):
        delattr(torch._C, name)
        fresh = importlib.util.module_from_spec(launcher.__spec__)
        launcher.__spec__.loader.exec_module(fresh)
        with (
            watching(library) as seen,
            mock.patch.object(launcher, "_current_device", fresh._current_device),
            mock.patch.object(launcher, "_current_stream", fresh._current_stream),
        ):
            seen.devices.append(0)
            _rotate()
    return seen.sent, seen.received


def _failure(error):
    """What a call says when the compiler raises this, on the private and the public path."""
    _forget()
    with (
        mock.patch.object(triton, "compile", side_effect=error),
        mock.patch.object(triton.JITFunction, "run", side_effect=error),
    ):
        try:
            _rotate()
        except mindspeed_rope.ParametersInvalid as refusal:
            return str(refusal)
    return ""


def report(library):
    with watching(library) as seen:
        for tokens, offset in ((16, 0), (16, 0), (217, 0), (1, 0), (16, 1)):
            _rotate(tokens, offset)
        _region()
    return {
        **vars(seen),
        **_trace(),
        "without": {name: _without(library, name) for name in PRIVATE_NAMES},
        "failures": [_failure(error) for error in (triton.TritonError("bad"), OSError("no disk"))],
    }


if __name__ == "__main__":
    with mindspeed_rope.configure(backend="triton"):
        print(json.dumps(report(install(sys.argv[1]))))
