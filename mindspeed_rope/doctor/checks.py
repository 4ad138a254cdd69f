"""The checks that `doctor` runs on this device. Each gives a `Check`, and never raises."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import samples
from ..megatron import patch_all, releases, unpatch_all
from ..ops.norm import scale_shift_norm
from ..ops.rope import HeadNorm, Norm, Packed, Rotation, mla_key_value, rotate, split_qkv
from ..ops.rope.operations import ROPE
from ..ops.rope.spec import Options
from ..ops.rope.standalone import rotary_mul
from ..runtime import plans
from ..runtime.execution import call_counts
from ..runtime.settings import configure

_DTYPES = (torch.float32, torch.bfloat16)
_ROTATIONS = {
    "half": Rotation(),
    "interleaved": Rotation(interleaved=True),
    "MLA order, YaRN, packed": Rotation(mla_order=True, cos_scale=1.3, sin_scale=1.3),
}
_HALF = (("half", Rotation()), torch.float16)
_STEPS = 3


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


def obstacle(
    backend: str, device: torch.device, rotation: Rotation = _ROTATIONS["half"]
) -> str | None:
    """Why a back end cannot serve an everyday call on the device."""
    x, cos, sin = (torch.zeros(8, 1, heads, 128, device=device) for heads in (2, 1, 1))
    call = plans.describe(ROPE, Options(rotation), (x, None, None, cos, sin, *[None] * 5))
    found = backend != "torch" and plans.attempt(ROPE, backend, call)
    return found if isinstance(found, str) else None


def kernels(backend: str, device: torch.device) -> Iterator[Check]:
    """Outputs and gradients of one back end against float64 on the CPU."""
    for (order, rotation), dtype in [*itertools.product(_ROTATIONS.items(), _DTYPES), _HALF]:
        rows = torch.arange(217) % 100 if rotation.mla_order else None
        inputs = [torch.randn(217, 2, 3, 192).to(dtype), torch.randn(217, 1, 1, 64) * 100]

        def run(x: Tensor, angles: Tensor, rows: Any = rows, rotation: Any = rotation) -> Tensor:
            return rotate(
                x, (angles.detach(),), rotation, None if rows is None else rows.to(x.device)
            )

        yield _guarded(f"{backend}: {order}, {dtype}", _compare, run, inputs, backend, device)

    inputs = [torch.randn(217, 2, 3, 64), *torch.randn(2, 217, 1, 1, 64)]
    name = f"{backend}: gradients of cos and sin"
    yield _guarded(name, _compare, rotary_mul, inputs, backend, device)

    def scaled(x: Tensor, angles: Tensor) -> Tensor:
        return rotate(x, (angles.detach(),), Rotation(cos_scale=2.5, sin_scale=2.5))

    # Ascend documents its tables as lying in [-1, 1], but YaRN's do not.
    inputs = [torch.randn(217, 2, 3, 128).bfloat16(), torch.randn(217, 1, 1, 128) * 100]
    yield _guarded(f"{backend}: a table scaled to 2.5", _compare, scaled, inputs, backend, device)

    def split(mixed: Tensor, angles: Tensor) -> Tensor:
        return torch.cat(split_qkv(mixed, 64, (angles.detach(),), Rotation()), 2)

    inputs = [torch.randn(217, 2, 3, 256).bfloat16(), torch.randn(217, 1, 1, 64)]
    yield _guarded(f"{backend}: QKV region", _compare, split, inputs, backend, device)
    if backend != "torch" and obstacle(backend, device, Rotation(eager=True)) is None:
        yield _guarded(f"{backend}: eager rounding", _same_bits, split, inputs, backend, device)
    yield from _layer_kernels(backend, device)


def _layer_kernels(backend: str, device: torch.device) -> Iterator[Check]:
    """What layer fusion launches, on three packed sequences."""

    def packed(like: Tensor) -> Packed:
        return Packed(torch.tensor([0, 100, 117, 217], dtype=torch.int32, device=like.device))

    angles = torch.randn(100, 1, 1, 64) * 100

    def split(norm: Norm, gated: bool, mixed: Tensor, angles: Tensor, *weights: Tensor) -> Tensor:
        q_norm, k_norm = (HeadNorm(norm, *weights[i::2]) for i in (0, 1))
        tables, rows = (angles.detach(),), packed(mixed)
        return torch.cat(split_qkv(mixed, 64, tables, Rotation(), rows, q_norm, k_norm, gated), 2)

    for label, norm, gated, parameters in (
        ("RMSNorm", Norm("rms", 1e-6), False, 2),
        ("LayerNorm and a gate", Norm("layer", 1e-5, zero_centered=True), True, 4),
    ):
        weights = torch.randn(parameters, 64).bfloat16()
        inputs = [torch.randn(217, 1, 3, 384).bfloat16(), angles, *weights]
        name, run = f"{backend}: packed QKV with {label}", functools.partial(split, norm, gated)
        yield _guarded(name, _compare, run, inputs, backend, device)

    def assemble(q: Tensor, kv: Tensor, shared: Tensor, angles: Tensor) -> Tensor:
        tables, rotation = (angles.detach(),), Rotation(mla_order=True)
        return torch.cat(mla_key_value(kv, shared, 128, tables, rotation, packed(q), q), -1)

    inputs = [torch.randn(217, *shape).bfloat16() for shape in ((3, 192), (3, 256), (1, 64))]
    name = f"{backend}: packed MLA assembly"
    yield _guarded(name, _compare, assemble, [*inputs, angles], backend, device)


def layer_norm(device: torch.device) -> Check:
    inputs = [torch.randn(2, rows, 320).bfloat16() for rows in (37, 1, 1)]

    def run(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return scale_shift_norm(x, None, None, scale, shift, 1e-6)

    return _guarded("AdaLayerNorm", _compare, run, inputs, "auto", device)


def _passes(
    run: Callable[..., Tensor], inputs: list[Tensor], place: Any, **settings: str
) -> list[Tensor]:
    """The output and each gradient, from the same incoming gradient every time."""
    moved = [tensor.to(place).detach().requires_grad_() for tensor in inputs]
    with configure(**settings):
        y = run(*moved)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(inputs[0].dtype)
    grads = torch.autograd.grad(y, moved, grad.to(place), allow_unused=True)
    return [found.detach().cpu().double() for found in (y, *grads) if found is not None]


def _compare(
    run: Callable[..., Tensor], inputs: list[Tensor], backend: str, device: torch.device
) -> tuple[bool, str]:
    found = _passes(run, inputs, device, backend=backend, rounding="once")
    expected = _passes(run, inputs, torch.float64, backend="torch", rounding="once")
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)]
    error = torch.stack(errors).max().item()
    # Vendor operators round their tables and products too.
    limit = 3 * torch.finfo(inputs[0].dtype).eps + 1e-6
    return error <= limit, f"relative error {error:.1e}, limit {limit:.1e}"


def _same_bits(
    run: Callable[..., Tensor], inputs: list[Tensor], backend: str, device: torch.device
) -> tuple[bool, str]:
    both = (_passes(run, inputs, device, backend=b, rounding="eager") for b in (backend, "torch"))
    differing = sum(int((a != b).sum()) for a, b in zip(*both, strict=True))
    return not differing, f"{differing} values differ from unfused torch"


def models(device: torch.device) -> Iterator[Check]:
    """A few training steps, patched against stock. Needs `samples.model_support`."""
    fused = {"use_fused_rotary_pos_emb": True}
    yield _guarded("GPT", _train, device, {"num_query_groups": 2}, fused)
    norms = {"num_query_groups": 2, "qk_layernorm": True, "normalization": "RMSNorm"}
    yield _guarded("GPT with QK norms", _train, device, norms, fused)
    # On CUDA, the default would run Megatron's own kernels.
    ours = fused | {"backend": "triton"} if device.type == "cuda" else fused
    yield _guarded("GPT with MLA", _train, device, {"mla": True}, ours)
    if releases.has_mla_hooks(1):
        hooks = {"use_fused_mla_rope": True}
        yield _guarded("GPT with --use-fused-mla-rope", _train, device, {"mla": True}, hooks)


def _train(device: torch.device, fields: Any, keywords: Any) -> tuple[bool, str]:
    def losses() -> list[float]:
        # Large weights make attention sharp, so that the loss depends on the positions.
        model = samples.gpt(samples.config(init_method_std=0.2, **fields), device)
        return samples.train(model, samples.batch(32, 2, device), _STEPS)

    unpatch_all()
    stock, before = losses(), Counter(call_counts())
    patch_all(**keywords)
    try:
        ours, calls = losses(), dict(Counter(call_counts()) - before)
    finally:
        unpatch_all()
    gap = (torch.tensor(ours) - torch.tensor(stock)).abs().max().item()
    detail = f"loss {ours[0]:.4f} to {ours[-1]:.4f}, within {gap:.1e} of stock; calls {calls}"
    return gap <= 1e-4 and bool(calls), detail


def _guarded(name: str, check: Callable[..., tuple[bool, str]], *args: Any) -> Check:
    try:
        return Check(name, *check(*args))
    except Exception as error:  # One broken check must not hide the others.
        return Check(name, False, f"{type(error).__name__}: {error}")
