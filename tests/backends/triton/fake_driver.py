"""Take Triton's real launch path to a CUDA driver that only records what it is given.

This proves that arguments reach the machine code in the right order and types, which neither the
interpreter nor a compilation shows. It replaces libcuda for good, so it needs its own process:
`python -m tests.backends.triton.fake_driver FOLDER`.
"""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import triton
from mindspeed_rope.backends.call import Rotation
from triton.backends.nvidia import driver as nvidia

import mindspeed_rope
from mindspeed_rope.backends.triton import launcher
from mindspeed_rope.ops import regions

from .ahead_of_time import GPUS

_FUNCTIONS = {
    "cuCtxGetCurrent": "(long *context) { *context = 1; return 0; }",
    "cuDeviceGetAttribute": "(int *value) { *value = 49152; return 0; }",
    "cuFuncGetAttribute": "(int *value) { *value = 1024; return 0; }",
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
    """Build and load the driver. CPU tensors then count as being on GPU -1."""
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
    driver.get_current_device = torch.cuda.current_device = lambda: -1
    driver.get_current_stream = lambda device: 78 + device
    triton.runtime.driver.set_active(driver)
    launcher._device_problem = lambda device: None
    return library


def _flat(value):
    return [leaf for item in value for leaf in _flat(item)] if type(value) is tuple else [value]


def check(library):
    sent, received, devices, launch = [], [], [0], launcher.Launch.__call__

    def send(self, *tensors):
        pointers = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        if devices[-1] == -1:
            sent.append(
                (self.grid, 32 * self.options["num_warps"], 77, pointers + _flat(self.numbers))
            )
        launch(self, *tensors)

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
    def receive(config, function, parameters):
        values = [
            _TYPES[type(v)].from_address(parameters[i]).value for i, v in enumerate(sent[-1][3])
        ]
        received.append((tuple(config[0].grid), config[0].block[0], config[0].stream, values))
        functions.append(function)

    @contextmanager
    def on_device(index):
        devices.append(index)
        yield
        devices.pop()

    functions = []
    ctypes.c_void_p.in_dll(library, "seen").value = ctypes.cast(receive, ctypes.c_void_p).value
    rotation = Rotation(cos_scale=1.25, sin_scale=-1.25)
    with (
        mindspeed_rope.configure(backend="triton"),
        mock.patch.object(launcher.Launch, "__call__", send),
        mock.patch.multiple(torch.cuda, current_device=lambda: devices[-1], device=on_device),
    ):
        for tokens, offset in ((16, 0), (16, 0), (217, 0), (1, 0), (16, 1)):
            x, table = torch.empty(tokens * 64 + offset)[offset:], torch.empty(tokens, 1, 32)
            mindspeed_rope.rotary_mul(x.view(tokens, 2, 32), table, table)
        kv, shared, angles = torch.empty(9, 1, 2, 64), *torch.empty(2, 9, 1, 1, 32)
        regions.mla_key_value(kv, shared, 32, (angles,), rotation, torch.arange(9))
    assert len(sent) == 6 and received == sent, (received, sent)
    assert functions == [1, 1, 1, 1, 2, 3], "only alignment and options load another kernel"
    assert devices == [0], "the caller's current device is restored"


if __name__ == "__main__":
    check(install(sys.argv[1]))
