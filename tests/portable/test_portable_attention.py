"""Packed input and MLA widths in Megatron's local attention, against torch's own attention."""

import contextlib
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mindspeed_rope import ParametersInvalid, portable
from mindspeed_rope.portable.context_parallel import tokens_of_rank

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="builds CPU tensors")


@pytest.fixture
def attention(monkeypatch):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.utils import GlobalMemoryBuffer

    monkeypatch.setattr(parallel_state, "_GLOBAL_MEMORY_BUFFER", GlobalMemoryBuffer())
    no_dropout = SimpleNamespace(fork=contextlib.nullcontext)
    monkeypatch.setattr(tensor_parallel, "get_cuda_rng_tracker", lambda: no_dropout)
    groups = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))

    def build(mask="causal", **options):
        config = TransformerConfig(
            num_layers=1, hidden_size=16, num_attention_heads=4, num_query_groups=2, **options
        )
        kind = AttnMaskType[mask]
        return DotProductAttention(
            config, 1, kind, "self", 0.0, k_channels=8, v_channels=6, pg_collection=groups
        )

    portable.enable()
    yield build
    portable.disable()


def packed(offsets, padded=None):
    from megatron.core.packed_seq_params import PackedSeqParams

    real, padded = torch.tensor(offsets), padded and torch.tensor(padded)
    return PackedSeqParams("thd", real, real, padded, padded)


def inputs():
    return [torch.randn(12, *shape, requires_grad=True) for shape in ((4, 8), (2, 8), (2, 6))]


def reference(q, k, v, visible):
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    out = scaled_dot_product_attention(*heads_first, attn_mask=visible, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("window", [None, (2, 0)])
@pytest.mark.parametrize("offsets", [[0, 12], [0, 1, 1, 7, 12], [0, 5, 9]])
def test_packed_documents_do_not_see_each_other(attention, offsets, window):
    qkv = inputs()
    blocks = [torch.ones(b - a, b - a) for a, b in pairwise([*offsets, 12])]
    visible = torch.block_diag(*blocks).tril().triu(-window[0] if window else -12).bool()
    expected = reference(*qkv, visible)

    got = attention(window_size=window)(*qkv, None, packed_seq_params=packed(offsets))

    grad = torch.randn_like(expected)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, qkv, grad) for y in (got, expected)))


def test_padding_is_not_attended_to(attention):
    qkv = inputs()
    visible = torch.block_diag(torch.ones(4, 4), torch.ones(8, 8)).bool()
    visible[:, [3, 9, 10, 11]] = False

    got = attention("padding")(*qkv, None, packed_seq_params=packed([0, 3, 8], [0, 4, 12]))
    torch.testing.assert_close(got, reference(*qkv, visible))


def test_values_may_be_narrower_than_keys(attention):
    qkv = inputs()
    got = attention()(*(x[:, None] for x in qkv), None)
    torch.testing.assert_close(got[:, 0], reference(*qkv, torch.ones(12, 12).tril().bool()))


@pytest.mark.parametrize("offsets", [[1, 12], [0, 13], [0, 8, 4, 12]])
def test_malformed_offsets_are_named(attention, offsets):
    with pytest.raises(ParametersInvalid, match="cu_seqlens must rise"):
        attention()(*inputs(), None, packed_seq_params=packed(offsets))


def test_ranks_take_a_chunk_from_either_end_of_each_sequence():
    assert tokens_of_rank([4, 0, 8], 2, 0).tolist() == [0, 3, 4, 5, 10, 11]
    assert tokens_of_rank([4, 0, 8], 2, 1).tolist() == [1, 2, 6, 7, 8, 9]
    with pytest.raises(ParametersInvalid, match=r"multiple of 4, got \[6\]"):
        tokens_of_rank([6], 2, 0)
