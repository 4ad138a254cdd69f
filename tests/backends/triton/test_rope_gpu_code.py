"""The machine code of model-sized calls, built for GPUs that need not be here."""

import re
from unittest import mock

import pytest
import torch

import mindspeed_rope
from mindspeed_rope.ops import rope
from mindspeed_rope.ops.rope import HeadNorm, Norm, Packed, Rotation
from mindspeed_rope.runtime import plans

from .ahead_of_time import GPUS, access_bytes, recording, resources
from .model_calls import MODELS

QUICK = {"Llama", "Qwen3"}
ON_EVERY_GPU = {"Llama", "partial fp32", "Qwen3, packed", "Qwen3-Next", "Wan", "DeepSeek-V3"}


def compiled(gpu, function, *args):
    """The code of each launch that the function makes, as bound for that GPU."""
    plans.bound_calls.clear()
    rocm = "7.0" if gpu == "gfx942" else None
    with recording() as launches, mock.patch.object(torch.version, "hip", rocm):
        function(*args)
    plans.bound_calls.clear()
    return [launch.compile(gpu) for launch in launches]


def passes(name, gpu="sm_90"):
    return compiled(gpu, MODELS[name].passes, *MODELS[name].inputs(4))


def wide_accesses(code, operation):
    """The bytes of a thread's 16-byte global "ld" or "st", and the widths of its other ones."""
    widths = access_bytes(code, operation)
    if operation == "ld":
        ahead = re.findall(r"cp\.async\.c\w\.shared\.global .*\], (\w+)", code.asm["ptx"])
        widths += [int(size, 0) for size in ahead]
    return 16 * widths.count(16), [width for width in widths if width != 16]


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        pytest.param(name, gpu, marks=() if name in QUICK and gpu == "sm_90" else pytest.mark.slow)
        for name in MODELS
        for gpu in (GPUS if name in ON_EVERY_GPU else ["sm_90"])
    ],
)
def test_heads_move_in_16_byte_accesses_with_no_spills_or_atomics(name, gpu):
    forward, backward, *sums = codes = passes(name, gpu)
    parameters = sum(len(shape) == 1 for shape in MODELS[name].shapes)
    assert len(sums) == bool(parameters)
    for code in codes:
        assert resources(code)["local"] == 0
        assert code.metadata.shared <= (64 if gpu == "gfx942" else 99) << 10
        assert not re.search(r"\b(atom|red)\.|_atomic_", code.asm.get("ptx") or code.asm["amdgcn"])
    if gpu == "gfx942":
        stores = re.findall(r"(?:global|buffer)_store_(\w+)", forward.asm["amdgcn"])
        assert set(stores) == {"dwordx4"} and "_load_dwordx4" in forward.asm["amdgcn"]
        return
    # Narrower are only positions, table rows that a whole program shares, and finished sums.
    positions = {8} if name == "position ids" else {4} if "packed" in name else set()
    assert set(wide_accesses(forward, "ld")[1]) == positions
    assert not wide_accesses(forward, "st")[1]
    shared_rows = {4} if name in ("Wan", "DeepSeek-V3") else set()
    narrow_loads = wide_accesses(backward, "ld")[1]
    assert set(narrow_loads) <= positions | shared_rows and len(narrow_loads) <= 18
    assert len(wide_accesses(backward, "st")[1]) <= 4 * parameters + ("Deep" in name)


@pytest.mark.parametrize("name", ["Llama", "Qwen3"])
def test_a_forward_pass_has_no_float64_and_no_exchange_through_shared_memory(name):
    forward = passes(name)[0]
    assert forward.metadata.shared == 0
    assert ".f64" not in forward.asm["ptx"] and "sin.approx" in forward.asm["ptx"]


def test_each_element_is_loaded_once_and_each_angle_once_for_four_heads():
    forward = passes("Llama")[0]
    stored = sum(access_bytes(forward, "st"))
    assert sum(access_bytes(forward, "ld")) == stored + stored // 4 * 2  # fp32 angles, bf16 heads


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_table_gradients_take_16_byte_accesses_and_do_not_spill(gpu):
    x, table = torch.empty(4, 1, 24, 128, dtype=torch.bfloat16), torch.empty(4, 1, 1, 128)
    codes = compiled(gpu, mindspeed_rope.rotary_mul_backward, x, x, table, table)
    (code,) = (code for code in codes if code.name == "sum_table_grads")
    assert resources(code)["local"] == 0
    if "ptx" in code.asm:
        assert {*access_bytes(code, "ld"), *access_bytes(code, "st")} == {16}


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_the_general_paths_compile(gpu):
    """Strided and misaligned channels, an odd number of pairs, float64 angles, the rare order,
    context parallelism, and LayerNorm across heads beside an L2 norm."""
    x = torch.empty(4, 3, 2, 19, dtype=torch.bfloat16, requires_grad=True)[..., 1::2]
    angles, packed = torch.empty(8, 1, 1, 6).double(), Packed(torch.tensor([0, 8]), 2, 1, None)
    norms = HeadNorm(Norm("layer", across_heads=True), *torch.empty(2, 18)), HeadNorm(Norm("rms"))

    def call():
        outputs = rope.rotate_qk(x, x, (angles,), Rotation(True, True, True), packed, *norms, -2)
        torch.autograd.grad(outputs, x, outputs)

    assert [bool({"cubin", "hsaco"} & set(code.asm)) for code in compiled(gpu, call)] == [True] * 3


@pytest.mark.parametrize("gpu", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_eager_rounding_has_no_fused_multiply_add(dtype, gpu):
    call = MODELS["Llama"]._replace(dtype=dtype)
    with mindspeed_rope.configure(rounding="eager"):
        forward, backward = compiled(gpu, call.passes, *call.inputs(4))
    for code in (forward, backward):
        # ptxas may contract a multiplication and an addition that name no rounding mode.
        found = set(re.findall(r"\b(?:fma|mul|add|sub)\.\S*f(?:16|32)\S*", code.asm["ptx"]))
        # The sum of two rounded products may be taken in bf16, which sm_80 spells a·1 + b.
        assert found - {"add.rn.f32", "add.rn.bf16", "fma.rn.bf16"} == {"mul.rn.f32"}


@pytest.mark.parametrize("layout", ["SBN", "BSN", "BNS"])
@pytest.mark.parametrize("size", [72, 20])
def test_a_new_sequence_length_or_scale_needs_no_new_code(layout, size):
    with recording() as launches:
        for length in (1, 2, 15, 16, 17, 217, 4096):
            x = torch.empty(*({"S": length, "B": 2, "N": 3}[axis] for axis in layout), size)
            angles = torch.empty(*(length if axis == "S" else 1 for axis in layout), size)
            rope.rotate(x, (angles,), Rotation(cos_scale=length, sin_scale=length))
    assert len({launch.variant() for launch in launches}) == 1 < len(launches)


@pytest.mark.parametrize("name", MODELS)
def test_a_new_token_count_needs_no_new_code_in_either_direction(name):
    variants = set()
    for tokens in (1, 2, 17, 48):
        with recording() as launches:
            MODELS[name].passes(*MODELS[name].inputs(tokens))
        variants.add(tuple(launch.variant() for launch in launches))
    assert len(variants) == 1


def test_a_new_sequence_count_or_rank_needs_no_new_code():
    x, angles = torch.empty(64, 2, 32), torch.empty(256, 1, 32)
    with recording() as launches:
        for rank, length in enumerate((256, 128, 16, 8)):
            rope.rotate(x, (angles,), Rotation(), Packed(torch.arange(0, 257, length), 4, rank))
    assert len({launch.variant() for launch in launches}) == 1 < len(launches)
