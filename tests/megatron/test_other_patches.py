"""Beside another package's patches, whose meaning we do not know."""

import functools
import sys
import types
import warnings

import pytest
import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import attention

import mindspeed_rope
from mindspeed_rope import samples
from mindspeed_rope.megatron import dispatcher, manager, releases
from tests import reference
from tests.megatron.megatron_calls import DEVICE, KERNELS
from tests.reference import assert_rounded
from tests.targets import counting

BSHD, THD = "_apply_rotary_pos_emb_bshd", "_apply_rotary_pos_emb_thd"
X, FREQS = torch.randn(8, 1, 2, 16, device=DEVICE), torch.randn(8, 1, 1, 16, device=DEVICE)
CU = torch.tensor([0, 3, 8], device=DEVICE)
either_order = pytest.mark.parametrize(
    "ours_first",
    [pytest.param(True, id="before", marks=pytest.mark.slow), pytest.param(False, id="after")],
)


@pytest.fixture
def replace():
    """Replace functions of `rope_utils`, which are restored after our patches are."""
    stock = dict(vars(rope_utils))
    yield lambda name, wrap: setattr(rope_utils, name, wrap(getattr(rope_utils, name)))
    mindspeed_rope.unpatch_all()
    vars(rope_utils).update(stock)


@pytest.fixture
def said():
    """Our warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if "mindspeed_rope" in str(w.message)]


def doubling(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def call(fusion, packed):
    config = samples.config(apply_rope_fusion=fusion)
    if packed:
        return rope_utils.apply_rotary_pos_emb(X[:, 0], FREQS[:5], config, CU)
    return rope_utils.apply_rotary_pos_emb(X, FREQS, config)


@either_order
@pytest.mark.parametrize(
    ("name", "packed"),
    [("apply_rotary_pos_emb", False), (BSHD, False), (BSHD, True), (THD, True)],
)
def test_a_wrapper_keeps_its_meaning_and_ends_fused(replace, said, ours_first, name, packed):
    expected = 2 * call(False, packed)
    if ours_first:
        mindspeed_rope.patch_all()
    replace(name, doubling)
    mindspeed_rope.patch_all()
    with counting() as calls:
        torch.testing.assert_close(call(True, packed), expected)
    assert calls.keys() == {KERNELS} and not said()
    assert dispatcher.is_ours(attention.apply_rotary_pos_emb)
    assert dispatcher.is_ours(rope_utils.apply_rotary_pos_emb) == (name != "apply_rotary_pos_emb")

    mindspeed_rope.unpatch_all()
    assert torch.equal(call(False, packed), expected)


@either_order
@pytest.mark.parametrize(
    ("name", "packed"),
    [
        *((BSHD, False), (THD, True), ("_rotate_half", False), ("_rotate_half", True)),
        *(("fused_apply_rotary_pos_emb", False), ("fused_apply_rotary_pos_emb_thd", True)),
    ],
)
def test_code_of_anothers_own_runs_and_is_named_once(replace, said, ours_first, name, packed):
    def theirs(t, *args, **kwargs):
        return 3 * t

    if ours_first:
        mindspeed_rope.patch_all()
    replace(name, lambda _: theirs)
    expected = 3 * (X[:, 0] if packed else X) if name.startswith("fused") else call(False, packed)
    mindspeed_rope.patch_all()
    with counting() as calls:
        for _ in range(2):
            assert torch.equal(call(True, packed), expected)
    (warning,) = said()
    assert calls == {} and f"{name} by {__name__}.theirs" in warning
    if name == BSHD:
        states = {line.target: line.state for line in manager().report()}
        assert states[f"{releases.ROPE_UTILS}:{BSHD}"] == "replaced"


def test_a_replacement_that_transformer_engine_would_skip_is_skipped(replace):
    engine = {"__name__": releases.FUSED_HOMES[0]}
    exec("def fused_apply_rotary_pos_emb(): pass", engine)
    replace("fused_apply_rotary_pos_emb", lambda _: engine["fused_apply_rotary_pos_emb"])
    replace(BSHD, doubling)
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
    assert rope_utils.fused_apply_rotary_pos_emb is engine["fused_apply_rotary_pos_emb"]
    assert_rounded(call(True, False), reference.rotate_by(X, FREQS))
    assert_rounded(call(False, False), 2 * reference.rotate_by(X, FREQS))


def test_fusion_resumes_when_a_replacement_is_taken_back(rope, said):
    with pytest.MonkeyPatch.context() as swap:
        swap.setattr(rope, BSHD, lambda t, *_, **__: t)
        assert call(True, False) is X
    with counting() as calls:
        assert_rounded(call(True, False), reference.rotate_by(X, FREQS))
    assert calls == {KERNELS: 1}


@either_order
def test_a_copy_of_the_dispatcher_finds_fused_functions(monkeypatch, ours_first):
    copy = types.ModuleType("copy_of_rope_utils")
    monkeypatch.setitem(sys.modules, copy.__name__, copy)
    if ours_first:
        mindspeed_rope.patch_all()
    names = f"{BSHD}, fused_apply_rotary_pos_emb, fused_apply_rotary_pos_emb_thd"
    exec(f"from {releases.ROPE_UTILS} import {names}", vars(copy))
    mindspeed_rope.patch_all()
    y = copy.fused_apply_rotary_pos_emb(X[:5], FREQS, interleaved=True)
    assert_rounded(y, reference.rotate_by(X[:5], FREQS[:5], "interleaved"))
    y = copy.fused_apply_rotary_pos_emb_thd(X[:, 0], CU, FREQS)
    assert_rounded(y, reference.rotate_by(X[:, 0], FREQS[[0, 1, 2, 0, 1, 2, 3, 4], 0]))


@pytest.mark.parametrize(
    ("fusion", "positions", "own_code", "warns"),
    [
        (True, "rope", True, True),
        (True, "rope", False, False),
        pytest.param(False, "rope", True, False, marks=pytest.mark.slow),
        pytest.param(True, "learned_absolute", True, False, marks=pytest.mark.slow),
    ],
)
def test_a_model_whose_calls_never_reach_us_is_named_once(
    rope, said, fusion, positions, own_code, warns
):
    config = samples.config(apply_rope_fusion=fusion, num_layers=1)
    with pytest.MonkeyPatch.context() as swap:
        if own_code:
            swap.setattr(attention, "apply_rotary_pos_emb", lambda t, *_, **__: t)
        for _ in range(2):
            model = samples.gpt(config, DEVICE, position_embedding_type=positions)
            model(**samples.batch(4, 1, DEVICE))
    assert ["SelfAttention made no fused call" in text for text in said()] == [True] * warns
