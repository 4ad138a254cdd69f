"""The torch.compile back end against plain torch.compile: each pattern alone, and in a block."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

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


def _adalayernorm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


_ROPES: dict[str, Rope] = {
    "half": _half,
    "interleaved": _interleaved,
    "complex": _complex,
    "strided_writes": _strided_writes,
}


def cases(plan: Plan) -> Iterator[Case]:
    """Inductor takes seconds to compile a case, so the sample has few blocks, for inference."""
    dtypes = (torch.bfloat16, torch.float32) if plan.full else (torch.bfloat16,)
    scale = 1 if plan.device.type == "cpu" else 4
    for pattern, dtype in itertools.product((*_ROPES, "adalayernorm"), dtypes):
        head_size = plan.rng.choice((64, 128))
        region = (1, 64 * scale * plan.rng.randint(16, 48), plan.rng.randint(12, 24), head_size)
        block = (1, 64 * scale * plan.rng.randint(4, 8), 768 * scale // head_size, head_size)
        passes = (False, True) if plan.full else (True,)
        for backward in passes:
            build = _norm_alone if pattern == "adalayernorm" else partial(_rope_alone, pattern)
            group = "compiled AdaLayerNorm" if pattern == "adalayernorm" else "compiled RoPE"
            name = _name(pattern, region, dtype, backward)
            yield Case(group, name, partial(build, region, dtype, plan.device, backward))
        if plan.full or pattern in ("half", "adalayernorm"):
            for backward in passes if plan.full else (False,):
                name = _name(f"block with {pattern}", block, dtype, backward)
                make = partial(_block, pattern, block, dtype, plan.device, backward)
                yield Case("compiled blocks", name, make)


def _name(what: str, shape: tuple[int, ...], dtype: torch.dtype, backward: bool) -> str:
    passes = "forward+backward" if backward else "forward"
    return f"{what} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')} {passes}"


def _tables(pattern: str, shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, ...]:
    angles = torch.rand(1, shape[1], 1, shape[3] // 2, device=like.device) * 6
    if pattern == "complex":
        return (torch.polar(torch.ones_like(angles), angles),)
    if pattern == "half":
        angles = angles.repeat(1, 1, 1, 2)
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    angles = angles.repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def _both(
    function: Callable[..., object], inputs: list[Tensor], backward: bool, copy: bool = True
) -> dict[str, Run]:
    # Every pattern is on, to show what it would do on a device where it is off by default.
    options = {f"mindspeed_rope.{pattern.name}": True for pattern in PATTERNS}
    ours = compiled(function, backend=backend, options=options)
    functions = {OURS: ours, "torch.compile": compiled(function)}
    return contenders(functions, inputs, backward=backward, copy=copy)


def _rope_alone(
    pattern: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backward: bool
) -> dict[str, Run]:
    inputs = [torch.randn(shape, dtype=dtype, device=device) for _ in "qk"]
    rope, tables = _ROPES[pattern], _tables(pattern, shape, inputs[0])
    return _both(lambda q, k: (rope(q, *tables), rope(k, *tables)), inputs, backward)


def _norm_alone(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backward: bool
) -> dict[str, Run]:
    x = torch.randn(shape, dtype=dtype, device=device).flatten(2)
    return _both(_adalayernorm, [x, *(torch.randn_like(x[:, 0]) for _ in "ab")], backward)


def _block(
    pattern: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backward: bool
) -> dict[str, Run]:
    """A transformer block whose only pattern is this one, with the neighbours that Inductor
    could fuse it with: a norm of each head before RoPE, and residual sums before the norms."""
    x = torch.randn(shape, dtype=dtype, device=device).flatten(2)
    hidden = x.shape[-1]
    sizes = [(hidden, hidden)] * 4 + [(4 * hidden, hidden), (hidden, 4 * hidden)]
    weights = [x.new_empty(size).normal_(std=size[1] ** -0.5) for size in sizes]
    scale, shift, gate = (torch.randn_like(x[:, 0]) / 4 for _ in range(3))
    tables, head_gain = _tables(pattern, shape, x), x.new_ones(shape[-1])

    def norm(x: Tensor) -> Tensor:
        if pattern == "adalayernorm":
            return _adalayernorm(x, scale, shift)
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

    return _both(block, [x], backward, copy=False)
