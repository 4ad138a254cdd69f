"""Compile the launches that a block of code makes, for GPUs that this machine need not have.

with recording() as launches:
    rotary_mul(x, cos, sin)  # CPU tensors; nothing runs, so the results are uninitialised
code = launches[0].compile("sm_90")
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import mindspeed_rope
from mindspeed_rope.backends.triton import launcher

GPUS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Recorded(NamedTuple):
    launch: launcher.Launch
    inputs: tuple
    outputs: tuple

    def variant(self):
        """Launches with equal variants share their machine code."""
        return self.launch.variant(self.inputs, self.outputs)

    def compile(self, gpu):
        with mock.patch.object(launcher.INTERPRETED, "value", False):
            return launcher.build(self.variant(), GPUS[gpu])


@contextmanager
def recording():
    """A list that collects the block's Triton launches, none of which runs."""
    launches = []
    with (
        mock.patch.object(launcher.INTERPRETED, "value", True),
        mock.patch.object(launcher.Launch, "run_public", lambda *a: launches.append(Recorded(*a))),
        mindspeed_rope.configure(backend="triton"),
    ):
        yield launches


def access_bytes(code, operation):
    """The width of each global "ld" or "st" in the PTX."""
    found = re.findall(rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[a-z]+(\d+)\s", code.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def resources(code):
    """What a thread takes: "registers", and "local" bytes, which is where spills go."""
    if "amdgcn" in code.asm:
        text, names = code.asm["amdgcn"], (r"\.vgpr_count:", r"\.private_segment_fixed_size:")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(code.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            text, names = subprocess.check_output(command, text=True), ("REG:", "STACK:")
    registers, local = (int(re.search(rf"{name}\s*(\d+)", text)[1]) for name in names)
    return {"registers": registers, "local": local}
