"""The machine code of model-sized calls, built for GPUs that need not be here."""

import re

import pytest
import torch
from mindspeed_rope.backends.call import Rotation
from mindspeed_rope.ops.rotation import rotate

import mindspeed_rope
from mindspeed_rope.ops import regions

from .ahead_of_time import GPUS, access_bytes, recording, resources

MLA = Rotation(mla_order=True)


def heads(count, size, dtype=torch.bfloat16):
    return torch.empty(64, 2, count, size, dtype=dtype, requires_grad=True)


def table(width, dtype=torch.float32, learned=False):
    return torch.zeros(64, 1, 1, width, dtype=dtype, requires_grad=learned)


def eager(dtype):
    with mindspeed_rope.configure(rounding="eager"):
        return rotate(heads(32, 128, dtype), (table(128),), Rotation())


CALLS = {
    "half": lambda: rotate(heads(48, 128)[:, :, 8:40], (table(128),), Rotation()),
    "interleaved fp16": lambda: rotate(heads(12, 96, torch.half), (table(96),), Rotation(True)),
    "partial fp32": lambda: rotate(heads(32, 128, torch.float32), (table(32),), Rotation()),
    "packed": lambda: rotate(heads(8, 64), (table(64),), Rotation(), torch.arange(64)),
    "mla query": lambda: regions.mla_query(heads(128, 192), (table(64),), MLA),
    "mla key and value": lambda: regions.mla_key_value(
        heads(128, 256), heads(1, 64), 128, (table(64),), MLA
    )[0],
    "qkv": lambda: regions.split_qkv(heads(8, 6 * 128), 128, (table(128),), Rotation())[0],
    "learned tables": lambda: mindspeed_rope.rotary_mul(
        heads(24, 128), table(128, learned=True), table(128, learned=True)
    ),
    "eager": lambda: eager(torch.bfloat16),
}


def forward_and_backward(call):
    with recording() as launches:
        y = call()
        y.backward(torch.empty_like(y))
    assert len(launches) >= 2
    return launches


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", CALLS)
def test_accesses_are_16_bytes_wide_and_nothing_spills(name, gpu):
    for launch in forward_and_backward(CALLS[name]):
        code = launch.compile(gpu)
        assert resources(code)["local"] == 0
        if "ptx" in code.asm:
            loads = access_bytes(code, "ld")
            if name == "packed":  # Each token's row is one int64.
                loads = [width for width in loads if width != 8]
            assert set(loads) == set(access_bytes(code, "st")) == {16}
        else:
            stores = re.findall(r"(?:global|buffer)_store_(\w+)", code.asm["amdgcn"])
            assert set(stores) == {"dwordx4"} and "_load_dwordx4" in code.asm["amdgcn"]


@pytest.mark.parametrize("gpu", GPUS)
def test_the_general_paths_compile(gpu):
    """Strided and misaligned channels, an odd number of pairs, float64 angles, the rare order."""
    x = torch.empty(5, 3, 2, 19, dtype=torch.bfloat16)[..., 1::2]
    with recording() as launches:
        rotate(x, (torch.empty(5, 3, 2, 6, dtype=torch.float64),), Rotation(True, True, True))
    assert set(launches[0].compile(gpu).asm) & {"cubin", "hsaco"}


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_eager_rounding_has_no_fused_multiply_add(dtype, gpu):
    for launch in forward_and_backward(lambda: eager(dtype)):
        # ptxas may contract a multiplication and an addition that name no rounding mode.
        found = set(
            re.findall(r"\b(?:fma|mul|add|sub)\.\S*f(?:16|32)\S*", launch.compile(gpu).asm["ptx"])
        )
        # The sum of two rounded products may be taken in bf16, which sm_80 spells a·1 + b.
        assert found - {"add.rn.f32", "add.rn.bf16", "fma.rn.bf16"} == {"mul.rn.f32"}


def test_each_element_is_loaded_once_and_each_table_entry_once_for_eight_heads():
    code = forward_and_backward(CALLS["half"])[0].compile("sm_90")
    stored = sum(access_bytes(code, "st"))
    assert sum(access_bytes(code, "ld")) == stored + stored // 8 * 2  # fp32 angles, bf16 heads


@pytest.mark.parametrize("layout", ["SBN", "BSN", "BNS"])
def test_a_new_sequence_length_needs_no_new_code(layout):
    with recording() as launches:
        for length in (1, 2, 15, 16, 17, 217, 4096):
            x = torch.empty(*({"S": length, "B": 2, "N": 3}[axis] for axis in layout), 72)
            angles = torch.empty(*(length if axis == "S" else 1 for axis in layout), 72)
            rotate(x, (angles,), Rotation(cos_scale=length, sin_scale=length))
    assert len({launch.variant() for launch in launches}) == 1 < len(launches)


def test_a_new_sequence_length_needs_no_new_code_for_the_regions():
    with recording() as launches:
        for length in (2, 3, 7, 17, 49, 4096):
            tables, x = (torch.empty(length, 1, 1, 64),), torch.empty(length, 1, 2, 384)
            regions.split_qkv(x, 64, tables, Rotation())
            regions.mla_key_value(x, x[:, :, :1, :64], 128, tables, Rotation(mla_order=True))
    assert len({launch.variant() for launch in launches}) == 2 < len(launches)


@pytest.mark.parametrize("shape", [(1, 600000, 1, 16), (70000, 1, 1, 16)], ids=str)
def test_long_axes_use_only_the_grid_axis_that_has_room(shape):
    with recording() as launches:
        rotate(torch.empty(shape), (torch.empty(*shape[:2], 1, 16),), Rotation())
    launch = launches[0].launch
    assert launch.grid[1:] == (1, 1)
    assert launch.grid[0] * launch.constants[0].tokens >= max(shape)
