"""The machine code of the norm family's Triton kernels, compiled without a GPU."""

import functools
import re

import pytest
import torch

from tests.backends.triton.ahead_of_time import access_bytes, recording, resources
from tests.ops.norm.norm_reference import fused, inputs, passes

WAN = {"affine": "", "other": torch.float32}
MODELS = {
    "Flux": (3072, {"affine": ""}),
    "CogVideoX-2B": (1920, {}),
    "Wan-14B": (5120, WAN),
    "Wan-5B": (3072, {**WAN, "layouts": ("BSH", "BSH")}),
    "Flux residual and norm": (3072, {"affine": "", "layouts": ("BH", "BH", "BH")}),
    "Wan-14B residual and norm": (5120, {"other": torch.float32, "layouts": (None, None, "B1H")}),
    "gated and modulated": (5120, {**WAN, "layouts": ("BH", "BH", "BH")}),
    "Wan-14B sum and norm": (5120, {**WAN, "layouts": ("B1H", "B1H", None)}),
    "Wan-5B residual and norm": (3072, {**WAN, "layouts": ("BSH", "BSH", "BSH")}),
    "Wan-14B residual": (5120, {**WAN, "layouts": (None, None, "B1H"), "kind": "none"}),
    "Lumina RMSNorm": (2304, {"affine": "w", "layouts": ("BH", None), "kind": "rms"}),
}


def _launches(shape, kind="layer", **options):
    tensors = inputs(shape, torch.bfloat16, **options)
    if tensors[4] is not None:  # As in a model, scale and shift are slices of one projection.
        tensors[3:5] = torch.cat(tensors[3:5], -1).chunk(2, -1)
    with recording() as launches:
        passes(functools.partial(fused, kind=kind), tensors, tensors[0])
    return launches


@pytest.mark.parametrize(
    ("model", "gpu"),
    [
        ("Flux residual and norm", "sm_90"),
        *(
            pytest.param(model, gpu, marks=pytest.mark.slow)
            for model in MODELS
            for gpu in ("sm_80", "sm_90")
            if (model, gpu) != ("Flux residual and norm", "sm_90")
        ),
    ],
)
def test_rows_move_in_16_byte_accesses_with_no_spills_or_atomics(model, gpu):
    hidden, options = MODELS[model]
    launches = _launches((2, 40, hidden), **options)
    forward, backward, *sums = (launch.compile(gpu) for launch in launches)
    # The backward kernel fetches its rows ahead, through shared memory.
    ahead = re.findall(r"cp\.async\.c\w\.shared\.global .*\], (\w+)", backward.asm["ptx"])
    assert {int(size, 0) for size in ahead} == {16}
    for code in (forward, backward):
        assert {*access_bytes(code, "ld"), *access_bytes(code, "st")} == {16}
    for code in (forward, backward, *sums):
        assert resources(code)["local"] == 0
        assert code.metadata.shared <= 64 << 10
        assert not re.search(r"\b(atom|red)\.", code.asm["ptx"])


@pytest.mark.parametrize("layouts", [("BH", "BH"), ("BH", "BH", "BH")])
def test_the_number_of_tokens_and_samples_compiles_nothing_new(layouts):
    shapes = (1, 16, 256), (2, 17, 256), (3, 100, 256)
    variants = [[launch.variant() for launch in _launches(s, layouts=layouts)] for s in shapes]
    assert variants[0] == variants[1] == variants[2]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_a_ragged_transposed_input_compiles(gpu):
    tensors = inputs((2, 5, 50), torch.float16, layouts=("BSH", "BH", "BH"), other=torch.float32)
    tensors[0] = tensors[0].mT.contiguous().mT
    with recording() as launches:
        passes(fused, tensors, tensors[0])
    assert [resources(launch.compile(gpu))["local"] for launch in launches] == [0, 0, 0]
