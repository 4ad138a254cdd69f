"""The torch.compile back end against plain torch.compile: each pattern alone, and in a block."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compile import backend
from ..compile.patterns import PATTERNS
from .case import OURS, Case, Plan, Run, compiled, contenders

Rope = Callable[..., Tensor]


def _half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in Llama: heads come before tokens, and the tables have x's dtype."""
    x, cos, sin = (t.transpose(1, 2) for t in (x, cos, sin))
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat((-second, first), -1) * sin).transpose(1, 2)


def _interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in Flux."""
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack((-odd, even), -1).flatten(3).float() * sin).to(x.dtype)


def _complex(x: Tensor, turns: Tensor) -> Tensor:
    """As in Qwen-Image."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def _strided_writes(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in Wan."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, y = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    y[..., 0::2] = even * cos - odd * sin
    y[..., 1::2] = even * sin + odd * cos
    return y


def _pairs_to_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in DeepSeek-V3."""
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], *(t.chunk(2, -1)[0] for t in (cos, sin))
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


def _added_to_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in LTX-2."""
    halves, cos, sin = x.unflatten(-1, (2, -1)).float(), *(t[..., None, ::2] for t in (cos, sin))
    y = halves * cos
    y[..., :1, :].addcmul_(-sin, halves[..., 1:, :])
    y[..., 1:, :].addcmul_(sin, halves[..., :1, :])
    return y.flatten(-2).to(x.dtype)


def _matrix(x: Tensor, matrices: Tensor) -> Tensor:
    """As in Flux's reference code."""
    pairs = x.float().unflatten(-1, (-1, 1, 2))
    y = matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]
    return y.reshape(x.shape).type_as(x)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As in Qwen3."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _qk_norm(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Tensor:
    return _half(_rms_norm(x, weight), cos, sin)


def _qk_norm_across_heads(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Tensor:
    """As in Wan."""
    normed = F.rms_norm(x.flatten(2), weight.shape, weight, 1e-6)
    return _strided_writes(normed.view(x.shape), cos, sin)


def _adalayernorm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def _adarmsnorm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def _gated_residual(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    return x + gate[:, None] * branch


def _residual_norm(x: Tensor, branch: Tensor, gate: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    x = _gated_residual(x, branch, gate)
    return x, _adalayernorm(x, *others)


# A name's first word is its pattern.
_ROPES: dict[str, Rope] = {
    "half": _half,
    "interleaved": _interleaved,
    "interleaved to halves": _pairs_to_halves,
    "complex": _complex,
    "strided_writes": _strided_writes,
    "strided_writes by addcmul_": _added_to_halves,
    "matrix": _matrix,
    "qk_norm": _qk_norm,
    "qk_norm across heads": _qk_norm_across_heads,
}
# With how many inputs each takes that are [B,S,H], and how many that are [B,H].
_NORMS: dict[str, tuple[Callable[..., Any], int, int]] = {
    "adalayernorm": (_adalayernorm, 1, 2),
    "adarmsnorm": (_adarmsnorm, 1, 2),
    "gated_residual": (_gated_residual, 2, 1),
    "residual_norm": (_residual_norm, 2, 3),
}
_BLOCKS = (
    "half",
    "interleaved",
    "complex",
    "strided_writes",
    "matrix",
    "adalayernorm",
    "adarmsnorm",
)
_FULL_ONLY = (
    "interleaved to halves",
    "strided_writes by addcmul_",
    "matrix",
    "qk_norm across heads",
    "gated_residual",
)


def cases(plan: Plan) -> Iterator[Case]:
    """Inductor takes seconds to compile a case, so the sample has few blocks, for inference."""
    scale = 1 if plan.device.type == "cpu" else 4
    for what, dtype in itertools.product((*_ROPES, *_NORMS), (torch.bfloat16, torch.float32)):
        sampled = what not in _FULL_ONLY if dtype == torch.bfloat16 else what == "complex"
        if not (plan.full or sampled):
            continue
        head_size = plan.rng.choice((64, 128))
        region = (1, 64 * scale * plan.rng.randint(16, 48), plan.rng.randint(12, 24), head_size)
        block = (1, 64 * scale * plan.rng.randint(4, 8), 768 * scale // head_size, head_size)
        passes = (False, True) if plan.full else (True,)
        for backward in passes:
            build = partial(_norm_alone if what in _NORMS else _rope_alone, what)
            group = "compiled norms" if what in _NORMS else "compiled RoPE"
            name = _name(what, region, dtype, backward)
            yield Case(group, name, partial(build, region, dtype, plan.device, backward))
        if what in (_BLOCKS if plan.full else ("half", "adalayernorm")):
            shapes = [block, (1, 32, *block[2:])] if plan.full else [block]
            for shape, backward in itertools.product(shapes, passes if plan.full else (False,)):
                name = _name(f"block with {what}", shape, dtype, backward)
                make = partial(_block, what, shape, dtype, plan.device, backward)
                yield Case("compiled blocks", name, make)


def _name(what: str, shape: tuple[int, ...], dtype: torch.dtype, backward: bool) -> str:
    passes = "forward+backward" if backward else "forward"
    return f"{what} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')} {passes}"


def _tables(what: str, shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, ...]:
    """All that a rotation takes besides x."""
    angles = torch.rand(1, shape[1], 1, shape[3] // 2, device=like.device) * 6
    cos, sin = angles.cos(), angles.sin()
    if what == "complex":
        return (torch.complex(cos, sin),)
    if what == "matrix":
        return (torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2)),)
    if what in ("half", "interleaved to halves", "qk_norm"):
        tables = [table.repeat(1, 1, 1, 2).to(like.dtype) for table in (cos, sin)]
    else:
        tables = [table.repeat_interleave(2, -1) for table in (cos, sin)]
    if what.startswith("qk_norm"):
        tables.append(like.new_empty(shape[3] * (1 if what == "qk_norm" else shape[2])).uniform_())
    return tuple(tables)


def _both(
    function: Callable[..., object], inputs: list[Tensor], backward: bool, alone: str | None = None
) -> dict[str, Run]:
    """The defaults, but a pattern that stands `alone` is on even where the device has it off."""
    off = [p.name for p in PATTERNS if inputs[0].device.type not in p.devices]
    options = {f"mindspeed_rope.{name}": True for name in off if name in (alone or "").split()}
    ours = compiled(function, backend=backend, options=options)
    functions = {OURS: ours, "torch.compile": compiled(function)}
    return contenders(functions, inputs, backward=backward, copy=bool(alone))


def _rope_alone(
    what: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backward: bool
) -> dict[str, Run]:
    inputs = [torch.randn(shape, dtype=dtype, device=device) for _ in "qk"]
    rope, tables = _ROPES[what], _tables(what, shape, inputs[0])
    return _both(lambda q, k: (rope(q, *tables), rope(k, *tables)), inputs, backward, what)


def _norm_alone(
    what: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backward: bool
) -> dict[str, Run]:
    function, large, small = _NORMS[what]
    inputs = [torch.randn(shape, dtype=dtype, device=device).flatten(2) for _ in range(large)]
    inputs += [torch.randn_like(inputs[0][:, 0]) for _ in range(small)]
    return _both(function, inputs, backward, what)


def _block(
    pattern: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backward: bool
) -> dict[str, Run]:
    """A transformer block with this pattern, and with the neighbours that either compiler
    could fuse it with: a norm of each head before RoPE, and residual sums before the norms."""
    x = torch.randn(shape, dtype=dtype, device=device).flatten(2)
    hidden = x.shape[-1]
    sizes = [(hidden, hidden)] * 4 + [(4 * hidden, hidden), (hidden, 4 * hidden)]
    weights = [x.new_empty(size).normal_(std=size[1] ** -0.5) for size in sizes]
    scale, shift, gate = (torch.randn_like(x[:, 0]) / 4 for _ in range(3))
    tables, head_gain = _tables(pattern, shape, x), x.new_ones(shape[-1])

    def norm(x: Tensor) -> Tensor:
        if pattern in _NORMS:
            return _NORMS[pattern][0](x, scale, shift)
        return F.rms_norm(x, (hidden,), scale[0] + 1, 1e-6)

    def block(x: Tensor) -> Tensor:
        normed = norm(x)
        q, k, v = (F.linear(normed, weight).view(shape) for weight in weights[:3])
        q, k = (F.rms_norm(t, shape[-1:], head_gain, 1e-6) for t in (q, k))
        if pattern in _ROPES:
            q, k = (_ROPES[pattern](t, *tables) for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v)
        x = x + gate * F.linear(mixed.transpose(1, 2).flatten(2), weights[3])
        return x + gate * F.linear(F.silu(F.linear(norm(x), weights[4])), weights[5])

    return _both(block, [x], backward)
