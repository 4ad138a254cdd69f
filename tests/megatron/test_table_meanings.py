"""Tables whose meaning their length does not tell."""

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from tests import reference
from tests.megatron.megatron_calls import DEVICE, KERNELS, RELEASE, YARN, since
from tests.reference import assert_rounded
from tests.targets import counting

CU = [0, 12, 32, 40]
SECTIONS = [3, 3, 2]


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def mrope_config(**fields):
    return samples.config(apply_rope_fusion=True, mrope_section=SECTIONS, **fields)


def test_each_packed_mrope_token_reads_its_own_angles(rope, as_rank):
    angles, config, cu = randn(40, 1, 1, 16), mrope_config(), torch.tensor(CU, device=DEVICE)
    bound = {"max_seqlen": 40} if RELEASE >= 20 else {}  # As packing for CUDA graphs sets it.
    for rank, cp_size in ((0, 1), (0, 2), (1, 2)):
        as_rank(rank, cp_size)
        own, x = angles[reference.packed_rows(CU, True, cp_size, rank)], randn(40 // cp_size, 4, 16)
        for table in (angles, own):
            with counting() as calls:
                y = rope.apply_rotary_pos_emb(x, table, config, cu, **bound)
            assert calls == {KERNELS: 1}
            assert_rounded(y, reference.rotate_by(x, own[:, 0]))


@pytest.mark.parametrize(
    ("kind", "packed"),
    [("mrope", True), ("mrope", False), pytest.param("yarn", True, marks=since(15))],
)
def test_a_model_rotates_a_ranks_tokens_as_it_does_them_all(as_rank, kind, packed):
    mindspeed_rope.patch_all(**YARN if kind == "yarn" else {})
    cu, keys = torch.tensor(CU if packed else [0, 40], device=DEVICE), []
    tokens, positions = torch.randint(256, (1, 40)).to(DEVICE), torch.randint(50, (3, 1, 40))
    model = samples.gpt(mrope_config(num_layers=1), DEVICE, position_embedding_type=kind)
    attention = model.decoder.layers[0].self_attention
    attention.core_attention.forward = lambda q, k, *_, **__: keys.append(k) or q.flatten(-2)
    own = reference.packed_rows(cu.tolist(), True, 2, 1)
    for rows in (slice(None), own):
        packing = PackedSeqParams("thd", cu, cu, max_seqlen_q=40, max_seqlen_kv=40)
        model(
            tokens[:, rows],
            positions.to(DEVICE),
            None,
            packed_seq_params=packing if packed else None,
        )
        as_rank(1, 2)
        model.rotary_pos_emb.cp_group = group = parallel_state.get_context_parallel_group()
        for name in {"pg_collection", "model_comm_pgs"} & vars(attention).keys():
            getattr(attention, name).cp = group
    torch.testing.assert_close(keys[1], keys[0][own])


@pytest.mark.parametrize("mla", [False, pytest.param(True, marks=since(13))])
def test_sections_do_not_make_a_table_per_token(rope, mla):
    cu, keys = torch.tensor([0, 12, 40], device=DEVICE), []
    tokens = torch.randint(256, (1, 40)).to(DEVICE)
    for sections in (None, SECTIONS):
        config = samples.config(mla=mla, num_layers=1, mrope_section=sections)
        mindspeed_rope.patch_all(use_fused_rotary_pos_emb=bool(sections))
        model = samples.gpt(config, DEVICE)
        core = model.decoder.layers[0].self_attention.core_attention
        core.forward = lambda q, k, v, *_, **__: keys.append(k) or v.flatten(-2)
        packing = PackedSeqParams("thd", cu, cu, max_seqlen_q=48, max_seqlen_kv=48)
        model(tokens, None, None, packed_seq_params=packing)
    torch.testing.assert_close(*keys)


@pytest.mark.skipif(RELEASE >= 14, reason="later releases keep the table whole")
def test_packed_mla_under_context_parallelism_is_refused(rope):
    model = samples.gpt(samples.config(mla=True, num_layers=1, apply_rope_fusion=True), DEVICE)
    model.config.context_parallel_size, cu = 2, torch.tensor(CU, device=DEVICE)
    packing = PackedSeqParams("thd", cu, cu, max_seqlen_q=20, max_seqlen_kv=20)
    with pytest.raises(ParametersInvalid, match=r"needs megatron-core 0\.14"):
        model(torch.randint(256, (1, 20)).to(DEVICE), None, None, packed_seq_params=packing)


def test_a_longer_table_gives_its_first_rows(rope):
    for tokens in (1, 8):
        x, freqs = randn(tokens, 2, 4, 16), randn(16, 1, 1, 16)
        y = rope.apply_rotary_pos_emb(x, freqs, samples.config(apply_rope_fusion=True))
        assert_rounded(y, reference.rotate_by(x, freqs[:tokens]))


@pytest.mark.parametrize(
    ("dealt", "order", "axes"),
    [
        (False, "half", "0001112200011122"),
        (True, "half", "0120120101201201"),
        # Megatron cuts the runs after it has doubled the angles in place.
        (False, "interleaved", "0001112200011122"),
        (True, "interleaved", "0011220011220011"),
    ],
)
def test_raw_mrope_angles(rope, as_rank, dealt, order, axes):
    """`axes` names, for each channel, whether it turns with time, height or width."""
    config = mrope_config(rotary_interleaved=order == "interleaved")
    config.mrope_interleaved = dealt
    pairs = [channel // 2 if order == "interleaved" else channel % 8 for channel in range(16)]
    as_rank(1, 2)
    for tokens, batch, cu in ((5, 2, None), (3, 1, None), (40, 1, torch.tensor(CU, device=DEVICE))):
        raw = randn(3, batch, tokens, 8)
        columns = [raw[int(axis), :, :, pair].T for axis, pair in zip(axes, pairs, strict=True)]
        x, angles = randn(tokens, batch, 4, 24), torch.stack(columns, -1).unsqueeze(2)
        if cu is not None:
            x, angles = x[:20, 0], angles[reference.packed_rows(CU, True, 2, 1), 0]
        y = rope.apply_rotary_pos_emb(x, raw, config, cu)
        assert_rounded(y, reference.rotate_by(x, angles, order))
