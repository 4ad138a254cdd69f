"""Make this process an Ascend host with an Atlas A2, for good. Use it in a child process.

`ascend/torch_npu` stands in for the package, after the source of torch_npu 2.15 and its
ProcessGroupHCCL. The device's memory is the CPU's, so there is no telling the two apart: every
tensor answers as an NPU's does, except that `device.type` is "cpu". They share one random
generator, so a job draws the weights that it would draw on a CPU.
"""

import importlib
import sys
from pathlib import Path

SITE = Path(__file__).with_name("ascend")


def install():
    """Load torch_npu, as `import torch` does there. Call it before Megatron is imported."""
    assert "megatron.core" not in sys.modules, "Megatron probes the device as it is imported"
    sys.path.insert(0, str(SITE))
    return importlib.import_module("torch_npu")
