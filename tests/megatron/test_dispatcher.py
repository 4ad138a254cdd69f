"""The patched functions against the installed release's unfused code and against float64."""

import pytest
import torch

import mindspeed_rope
from mindspeed_rope import ParametersInvalid, samples
from tests import reference
from tests.megatron.megatron_calls import DEVICE, KERNELS, RELEASE, apply, passes, since
from tests.reference import DTYPES, ORDERS, assert_rounded, assert_same_bits
from tests.targets import counting

pytestmark = pytest.mark.usefixtures("rope")

WIDTH = 24
CU = [0, 8, 20, 24]
# x's shape, the table's leading shape, the offsets, and the context-parallel size
ROUTES = {
    "sbhd": ((6, 2, 3), (6, 1), None, 1),
    "per-sample": ((6, 2, 3), (6, 2), None, 1),
    "thd": ((24, 3), (12, 1), CU, 1),
    "thd-per-token": ((24, 3), (24, 1), CU, 1),
    "thd-cp": ((12, 3), (12, 1), CU, 2),
    "thd-per-token-cp": ((12, 3), (24, 1), CU, 2),
}
both_ways = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def route_inputs(route, as_rank, dtype, head):
    shape, table, cu, cp_size = ROUTES[route]
    as_rank(cp_size - 1, cp_size)
    x, grad = (randn(*shape, head).to(dtype) for _ in range(2))
    return x, randn(*table, 1, WIDTH) * 10, grad, cu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", ORDERS)
def test_the_option_grid(order, dtype, as_rank):
    grid = [
        (route, head, mscale, inverse)
        for route in ROUTES
        for head in (WIDTH, 32)
        for mscale in (1.0, 1.3)
        for inverse in (False, True)[: 1 + (RELEASE >= 20)]
    ]
    for route, head, mscale, inverse in grid:
        x, freqs, grad, cu = route_inputs(route, as_rank, dtype, head)
        options = {"order": order, "cu": cu, "mscale": mscale, "inverse": inverse}
        with counting() as calls:
            ours = passes(x, freqs, grad, True, **options)
            stock = passes(x, freqs, grad, False, **options)
            exact = passes(x.double(), freqs.double(), grad, False, **options)
        assert calls == {KERNELS: 2}
        for found, unfused, want in zip(ours, stock, exact, strict=True):
            assert_rounded(found, want)
            errors = torch.stack([(t - want).abs().max() for t in (found, unfused)])
            assert dtype == torch.float32 or errors[0] <= errors[1]

        read = freqs
        if cu:
            per_token, cp_size = len(freqs) == cu[-1] and RELEASE >= 15, ROUTES[route][3]
            read = freqs[reference.packed_rows(cu, per_token, cp_size, cp_size - 1), 0]
        assert_rounded(ours[0], reference.rotate_by(x, read, order, mscale, inverse))


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_to_learned_angles(route, as_rank):
    x, freqs, grad, cu = route_inputs(route, as_rank, torch.float32, 32)
    freqs.requires_grad_()
    with counting() as calls:
        ours = passes(x, freqs, grad, True, "mla", cu, mscale=1.3)
    assert calls == {KERNELS: 3}
    exact = passes(x.double(), freqs.double(), grad, False, "mla", cu, mscale=1.3)
    for found, want in zip(ours, exact, strict=True):
        assert_rounded(found, want, terms=16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", ["half", "interleaved", "mla", "mla-restored"])
def test_eager_rounding_has_stocks_bits(order, dtype, as_rank):
    mindspeed_rope.configure(rounding="eager")
    for route in ROUTES:
        for head in (WIDTH, 32):
            x, freqs, grad, cu = route_inputs(route, as_rank, dtype, head)
            options = {"order": order, "cu": cu, "mscale": 1.3, "inverse": RELEASE >= 20}
            with counting() as calls:
                ours = passes(x, freqs, grad, True, **options)
            assert calls == {KERNELS: 2}
            for found, stock in zip(ours, passes(x, freqs, grad, False, **options), strict=True):
                assert_same_bits(found, stock)


def test_the_two_roundings_at_model_size_with_learned_angles():
    x, grad = (randn(4096, 1, 8, 128).bfloat16() for _ in range(2))
    freqs = randn(4096, 1, 1, 128) * 100
    assert_rounded(apply(x, freqs, True), reference.rotate_by(x, freqs))
    mindspeed_rope.configure(rounding="eager")
    freqs.requires_grad_()
    for found, stock in zip(*(passes(x, freqs, grad, on) for on in (True, False)), strict=True):
        assert_same_bits(found, stock)


def test_float64_falls_back_to_torch():
    x, freqs = randn(4, 1, 2, WIDTH).double(), randn(4, 1, 1, WIDTH).double()
    with counting() as calls:
        assert_rounded(apply(x, freqs, True), reference.rotate_by(x, freqs))
    assert calls == {"torch": 1}


def test_stock_bits_without_fusion_and_after_unpatching(rope):
    x, freqs, grad = randn(6, 2, 3, 32).bfloat16(), randn(6, 1, 1, WIDTH), randn(6, 2, 3, 32)
    stock = rope.apply_rotary_pos_emb.__wrapped__
    with counting() as calls:
        patched = passes(x, freqs, grad, False, mscale=1.3)
        mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
        mindspeed_rope.unpatch_all()
        assert rope.apply_rotary_pos_emb is stock
        for a, b in zip(patched, passes(x, freqs, grad, False, mscale=1.3), strict=True):
            assert_same_bits(a, b)
    assert calls == {}


def test_the_keyword_fuses_any_config_and_direct_calls(rope):
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
    x, freqs = randn(6, 2, 3, 32), randn(6, 1, 1, WIDTH)
    with counting() as calls:
        assert_rounded(apply(x, freqs, False), reference.rotate_by(x, freqs))
        expected = reference.rotate_by(x, freqs, "mla", 1.3)
        assert_rounded(rope._apply_rotary_pos_emb_bshd(x, freqs, False, True, 1.3), expected)
        y = rope._apply_rotary_pos_emb_bshd(x, freqs, multi_latent_attention=True, mscale=1.3)
        assert_rounded(y, expected)
        y = rope._apply_rotary_pos_emb_bshd(x[:, :, 0], freqs)
        assert_rounded(y, reference.rotate_by(x, freqs)[:, :, 0])
    assert calls == {KERNELS: 4}


@both_ways
@pytest.mark.parametrize("cu", [None, [0, 1]], ids=["sbhd", "thd"])
@pytest.mark.parametrize(
    ("order", "inverse", "expected"),
    [
        ("half", False, [-3, -4, 1, 2]),
        ("interleaved", False, [-2, 1, -4, 3]),
        ("mla", False, [-2, -4, 1, 3]),
        ("mla-restored", False, [-2, 1, -4, 3]),
        ("half", True, [3, 4, -1, -2]),
    ],
)
def test_no_flag_is_dropped_on_any_route(fused, cu, order, inverse, expected):
    x = torch.arange(1.0, 5, device=DEVICE).view((1, 1, 4) if cu else (1, 1, 1, 4))
    freqs = torch.full((1, 1, 1, 4), torch.pi / 2, device=DEVICE)
    y = apply(x, freqs, fused, order, cu, inverse=inverse)
    assert y.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_patching_twice_scales_once():
    mindspeed_rope.patch_all()
    x, freqs = torch.tensor([[[[1.0, 0]]]]).to(DEVICE), torch.full((1, 1, 1, 2), 0.5).to(DEVICE)
    y = apply(x, freqs, True, mscale=1.25)
    assert y.flatten().tolist() == pytest.approx([1.09698, 0.59928], abs=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_cos_and_sin_are_not_taken_for_angles(rope, interleaved):
    x = torch.arange(1.0, 5, device=DEVICE).view(1, 1, 1, 4)
    ones = torch.ones(1, 2, device=DEVICE)
    assert torch.equal(rope.apply_rotary_pos_emb_with_cos_sin(x, ones, ones * 0, interleaved), x)

    x, half = randn(5, 2, 3, 32), randn(9, WIDTH // 2)
    angles = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 2)
    expected = reference.rotate_by(x, angles[:5, None, None], ["half", "interleaved"][interleaved])
    y = rope.apply_rotary_pos_emb_with_cos_sin(x, half.cos(), half.sin(), interleaved)
    assert_rounded(y, expected)
    with pytest.raises(ParametersInvalid, match=r"cos has shape \[4, 12\]"):
        rope.apply_rotary_pos_emb_with_cos_sin(x, half[:4], half[:4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, f: (x, f[:7]), r"freqs has shape \[7, 1, 1, 64\].*axis 0 must be 8"),
        (lambda x, f: (x, f.repeat(1, 1, 1, 2)), "freqs has width 128"),
        (lambda x, f: (x, f[..., :33]), "freqs has width 33"),
        (lambda x, f: (x, f[None, None]), "1 to 4 axes"),
        (lambda x, f: (x, (f, f)), "freqs is a tuple"),
        (lambda x, f: (x, f.to("meta")), "freqs is on device meta"),
        (lambda x, f: (x.long(), f), "t has dtype torch.int64"),
    ],
)
def test_bad_input_is_named_before_any_kernel_runs(change, message):
    with counting() as calls, pytest.raises(ParametersInvalid, match=message):
        apply(*change(randn(8, 1, 4, 64), randn(8, 1, 1, 64)), True)
    assert calls == {}


def test_angles_cached_during_inference_can_train():
    with torch.inference_mode():
        freqs = randn(4, 1, 1, WIDTH)
    x, grad = randn(4, 1, 2, WIDTH), randn(4, 1, 2, WIDTH)
    for found, stock in zip(*(passes(x, freqs, grad, on) for on in (True, False)), strict=True):
        torch.testing.assert_close(found, stock)


def test_angles_changed_behind_torchs_back_are_seen():
    x, freqs = randn(4, 1, 2, WIDTH), randn(4, 1, 1, WIDTH)
    apply(x, freqs, True)
    freqs.data.add_(1)
    assert_rounded(apply(x, freqs, True), reference.rotate_by(x, freqs))


def test_autocast_keeps_the_inputs_dtype():
    x, freqs = randn(4, 1, 2, WIDTH), randn(4, 1, 1, WIDTH)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = apply(x, freqs, True)
    assert y.dtype == torch.float32
    assert_rounded(y, reference.rotate_by(x, freqs))


@since(21)
@pytest.mark.parametrize("route", ["sbhd", "thd", "direct"])
def test_torch_compile_takes_the_whole_call(rope, route):
    mindspeed_rope.patch_all(use_fused_rotary_pos_emb=True)
    config = samples.config()

    def run(x, freqs, cu):
        if route == "direct":
            return rope._apply_rotary_pos_emb_bshd(x, freqs, mscale=1.3)
        return rope.apply_rotary_pos_emb(x, freqs, config, cu, mscale=1.3)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (16, 17, 33):
        x, cu = randn(tokens, 2, 3, 32), None
        if route == "thd":
            x, cu = x[:, 0], torch.tensor([0, 5, tokens], device=DEVICE)
        inputs, grad = (x.requires_grad_(), randn(tokens, 1, 1, WIDTH), cu), torch.randn_like(x)
        with counting() as calls:
            outputs = compiled(*inputs), run(*inputs)
            grads = [torch.autograd.grad(y, x, grad) for y in outputs]
        assert calls == {KERNELS: 4}
        torch.testing.assert_close((outputs[0], grads[0]), (outputs[1], grads[1]))
