"""Which table row each packed token reads."""

import sys

import numpy as np
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import rope_utils

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from tests import reference
from tests.megatron.megatron_calls import DEVICE, RELEASE, YARN, apply, since

pytestmark = pytest.mark.usefixtures("rope")
both_ways = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


def rows_read(tokens, rows, cu, fused, **options):
    """Rotate (1, 0) by 0.01 a row, and read the row back from the angle."""
    x = torch.tensor([1.0, 0], device=DEVICE).repeat(tokens, 1, 1)
    freqs = (torch.arange(rows, device=DEVICE) * 0.01).view(-1, 1, 1, 1).repeat(1, 1, 1, 2)
    y = apply(x, freqs, fused, cu=cu, **options)
    return (torch.atan2(y[:, 0, 1], y[:, 0, 0]) * 100).round().long().tolist()


@both_ways
def test_a_per_token_table_is_not_restarted(fused):
    expected = list(range(8)) if RELEASE >= 15 else [0, 1, 2, 0, 1, 2, 3, 4]
    assert rows_read(8, 8, [0, 3, 8], fused) == expected


@since(20)
@both_ways
@pytest.mark.parametrize("number", [int, np.int64, torch.tensor])
def test_max_seqlen_decides_what_is_per_token(fused, number):
    for rows, bound in ((8, 8), (5, 5), (5, 8)):
        found = rows_read(8, rows, [0, 3, 8], fused, max_seqlen=number(bound))
        assert found == [0, 1, 2, 0, 1, 2, 3, 4]
    assert rows_read(8, 9, [0, 3, 8], fused, max_seqlen=number(5)) == list(range(8))


@since(20)
@both_ways
def test_padding_reads_rows_of_the_table(fused):
    assert rows_read(8, 4, [0, 3, 6], fused) == [0, 1, 2, 0, 1, 2, 3, 3]
    assert rows_read(8, 3, [0, 4, 8], fused, max_seqlen=3) == [0, 1, 2, 2, 0, 1, 2, 2]
    assert rows_read(4, 4, [0, 1, 4], fused, max_seqlen=100) == [0, 0, 1, 2]


@both_ways
@pytest.mark.parametrize(
    ("rank", "per_token", "restarted"),
    [(0, [0, 3, 4, 7], [0, 3, 0, 3]), (1, [1, 2, 5, 6], [1, 2, 1, 2])],
)
def test_context_parallel_rows(as_rank, fused, rank, per_token, restarted):
    as_rank(rank, 2)
    assert rows_read(4, 8, [0, 4, 8], fused) == (per_token if RELEASE >= 15 else restarted)
    assert rows_read(4, 4, [0, 4, 8], fused) == restarted


@since(20)
@pytest.mark.parametrize("cp_size", [1, 2])
def test_a_table_shorter_than_the_batch_is_shared_however_long(as_rank, cp_size):
    as_rank(0, cp_size)
    cu = [0, 4, 8, 12]
    expected = reference.packed_rows(cu, False, cp_size, 0)
    assert rows_read(12 // cp_size, 8, cu, True, max_seqlen=4) == expected


@since(20)
def test_a_per_token_table_may_leave_out_the_padding():
    assert rows_read(8, 6, [0, 3, 6], True, max_seqlen=3) == [0, 1, 2, 3, 4, 5, 5, 5]


@since(20)
def test_a_max_seqlen_on_the_device_is_not_read():
    class OnDevice(torch.Tensor):
        is_cpu = False
        __int__ = __bool__ = __index__ = item = tolist = None
        __torch_function__ = torch._C._disabled_torch_function_impl

    for rows, bound in ((5, 5), (8, 5), (8, 8), (9, 5), (9, 9)):
        expected = rows_read(8, rows, [0, 3, 8], False, max_seqlen=bound)
        unread = torch.tensor(bound, device=DEVICE).as_subclass(OnDevice)
        assert rows_read(8, rows, [0, 3, 8], True, max_seqlen=unread) == expected


@pytest.mark.parametrize("keywords", [{}, YARN], ids=["plain", "yarn"])
def test_a_repeated_call_is_short_and_packed_input_adds_no_torch_operation(keywords):
    """Python calls and torch operations are what a call's host time consists of."""
    mindspeed_rope.patch_all(**keywords)
    config = samples.config(apply_rope_fusion=True)
    x, freqs = torch.randn(8, 1, 4, 16, requires_grad=True), torch.randn(8, 1, 1, 16)
    dispatcher, operations = rope_utils.apply_rotary_pos_emb, []
    group = {"cp_group": parallel_state.get_context_parallel_group()} if RELEASE >= 13 else {}
    for t, cu in ((x, None), (x[:, 0], torch.tensor([0, 3, 8], dtype=torch.int32))):
        calls = []
        dispatcher(t, freqs, config=config, cu_seqlens=cu, **group)
        sys.setprofile(lambda frame, event, _, calls=calls: event == "call" and calls.append(frame))
        dispatcher(t, freqs, config=config, cu_seqlens=cu, **group)
        sys.setprofile(None)
        ours = [
            frame.f_code.co_name
            for frame in calls
            if "megatron.core" not in frame.f_globals["__name__"]
        ]
        assert len(ours) <= 12, ours
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dispatcher(t, freqs, config=config, cu_seqlens=cu, **group)
        operations.append([event.name for event in profile.events()])
    assert operations[0] == operations[1] and len(operations[0]) <= 3


@pytest.mark.parametrize(
    ("cu", "rows", "message"),
    [
        (torch.tensor([0, 5, 3, 8]), 8, "never decrease"),
        (torch.tensor([2, 8]), 8, "start at 0"),
        (torch.tensor([0, -3, 8]), 8, "never decrease"),
        (torch.tensor([0, 3, 800]), 8, "end at or before 8"),
        (torch.tensor([0, 2, 8]), 5, "freqs has 5 rows.*needs 6"),
        (torch.tensor([0, 2, 8]), 0, "freqs has 0 rows"),
        (torch.tensor([0.0, 8]), 8, "cu_seqlens has dtype torch.float32"),
        (torch.tensor([[0, 8]]), 8, r"cu_seqlens has shape \[1, 2\]"),
        (torch.tensor([0]), 8, r"cu_seqlens has shape \[1\]"),
        (torch.tensor([0, 8], device="meta"), 8, "cu_seqlens is on device meta"),
        ((0, 8), 8, "cu_seqlens is a tuple"),
    ],
)
def test_malformed_offsets_are_named(cu, rows, message):
    with pytest.raises(ParametersInvalid, match=message):
        rows_read(8, rows, cu, True)


def test_lengths_must_split_evenly_over_ranks(as_rank):
    as_rank(0, 2)
    with pytest.raises(ParametersInvalid, match="multiples of 4"):
        rows_read(4, 8, torch.tensor([0, 2, 8]), True)


def test_packed_input_needs_its_own_shapes():
    x, freqs = torch.ones(8, 1, 2, 4, device=DEVICE), torch.ones(8, 2, 1, 4, device=DEVICE)
    with pytest.raises(ParametersInvalid, match=r"t has shape .* \[tokens, heads, head size\]"):
        apply(x, freqs[:, :1], True, cu=[0, 8])
    with pytest.raises(ParametersInvalid, match=r"freqs has shape .* \[rows, 1, 1, width\]"):
        apply(x[:, 0], freqs, True, cu=[0, 8])
