"""`qk_norm_rope`, and `rotary_mul` with each form of table, against their models' code."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.rope.standalone import qk_norm_rope, rotary_mul
from . import gpu_peers
from .case import OURS, Case, Contender, Function, Plan, Run, compiled, contenders
from .standalone import rotate_halves, rotate_pairs

_EPS = 1e-6


class Heads(NamedTuple):
    name: str
    batch: int
    tokens: int
    queries: int
    keys: int
    size: int
    interleaved: bool = False
    """As in diffusion models, whose tables are fp32."""
    across: bool = False

    def __str__(self) -> str:
        heads = f"({self.queries}+{self.keys})" if self.keys else self.queries
        return f"{self.name} {self.batch}x{self.tokens}x{heads}x{self.size}"


_MODELS = (
    Heads("Qwen3-1.7B", 1, 4096, 16, 8, 128),
    Heads("Flux", 1, 4608, 24, 24, 128, interleaved=True),
    Heads("Wan-1.3B", 1, 7800, 12, 12, 128, interleaved=True, across=True),
    Heads("OLMo 2 7B", 1, 2048, 32, 32, 128, across=True),
)
_TABLE_FORMS = {
    "narrow": Heads("Phi-2", 1, 4096, 32, 0, 80),
    "per pair": Heads("GPT-OSS", 1, 2048, 64, 0, 64),
    "complex": Heads("Qwen-Image", 1, 4096, 24, 0, 128),
    "position ids": Heads("Llama", 2, 1024, 32, 0, 128),
}


def cases(plan: Plan) -> Iterator[Case]:
    models = list(_MODELS)
    for across in (False, True) * (1 + 2 * plan.full):
        interleaved = plan.rng.choice((False, True))
        name = "drawn, interleaved" if interleaved else "drawn"
        models.append(_draw(plan.rng)._replace(name=name, interleaved=interleaved, across=across))
    for heads in models:
        for backward in (False, True):
            group = f"qk_norm_rope{' across heads' * heads.across}, {_passes(backward)}"
            build = functools.partial(_norm_and_rotate, heads, plan.device, backward)
            yield Case(group, str(heads), build, headline=backward and heads == _MODELS[0])

    for form, model in _TABLE_FORMS.items():
        drawn = _draw(plan.rng)._replace(keys=0)
        runs = [(model, True), (drawn, False), *[(model, False), (drawn, True)] * plan.full]
        for heads, backward in runs:
            build = functools.partial(_table_form, form, heads, plan.device, backward)
            yield Case(f"table forms, {_passes(backward)}", f"{form}: {heads}", build)


def _passes(backward: bool) -> str:
    return "with backward" if backward else "forward"


def _draw(rng: random.Random) -> Heads:
    keys, size = rng.randint(4, 12), rng.choice((64, 80, 96, 128))
    tokens = rng.randint(1500, 4000)
    return Heads("drawn", rng.randint(1, 2), tokens, keys * rng.randint(1, 4), keys, size)


def _randn(heads: Heads, count: int, device: torch.device) -> Tensor:
    shape = heads.batch, heads.tokens, count, heads.size
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _norm_and_rotate(heads: Heads, device: torch.device, backward: bool) -> dict[str, Run]:
    q, k = (_randn(heads, count, device) for count in (heads.queries, heads.keys))
    widths = (heads.size * (x.shape[2] if heads.across else 1) for x in (q, k))
    weights = [q.new_empty(width).normal_(1, 0.1) for width in widths]
    angles = torch.rand(1, heads.tokens, 1, heads.size // 2, device=device) * 100
    angles = angles.repeat_interleave(2, -1) if heads.interleaved else angles.repeat(1, 1, 1, 2)
    dtype = torch.float32 if heads.interleaved else q.dtype
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    mode, rotate = ("interleave", rotate_pairs) if heads.interleaved else ("half", rotate_halves)

    def ours(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> Any:
        return qk_norm_rope(
            q, k, cos, sin, q_weight, k_weight, _EPS, mode, across_heads=heads.across
        )

    def normalize(x: Tensor, weight: Tensor) -> Tensor:
        rows = x.flatten(2) if heads.across else x
        return F.rms_norm(rows, weight.shape, weight, _EPS).view(x.shape)

    def eager(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> Any:
        return rotate(normalize(q, q_weight), cos, sin), rotate(normalize(k, k_weight), cos, sin)

    functions: dict[str, Function | Contender] = {OURS: ours, "eager": eager}
    functions["compiled"] = compiled(eager)
    if q.is_cuda and not heads.interleaved:
        functions["Liger"] = Contender(lambda: gpu_peers.liger_qk_norm_rope(cos, sin, _EPS))
    return contenders(functions, [q, k, *weights], backward=backward, reread=q.nbytes + k.nbytes)


def _table_form(form: str, heads: Heads, device: torch.device, backward: bool) -> dict[str, Run]:
    x = _randn(heads, heads.queries, device)
    width = heads.size * 2 // 5 // 8 * 8 if form == "narrow" else heads.size
    angles = torch.rand(heads.tokens, 1, width // 2, device=device) * 100
    if form in ("narrow", "position ids"):
        angles = angles.repeat(1, 1, 2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    turns = torch.polar(torch.ones_like(angles), angles)
    ids = torch.randint(heads.tokens, (heads.batch, heads.tokens, 1), device=device)
    cos_rows, sin_rows = cos.squeeze(1), sin.squeeze(1)

    def narrow(x: Tensor) -> Tensor:
        return torch.cat((rotate_halves(x[..., :width], cos, sin), x[..., width:]), -1)

    def per_pair(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    def complex_product(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    forms: dict[str, tuple[Function, Function]] = {
        "narrow": (lambda x: rotary_mul(x, cos, sin), narrow),
        "per pair": (lambda x: rotary_mul(x, cos, sin, per_pair=True), per_pair),
        "complex": (lambda x: rotary_mul(x, turns, rotary_mode="interleave"), complex_product),
        "position ids": (
            lambda x: rotary_mul(x, cos_rows, sin_rows, position_ids=ids),
            lambda x: rotate_halves(x, cos_rows[ids], sin_rows[ids]),
        ),
    }
    ours, eager = forms[form]
    functions = {OURS: ours, "eager": eager, "compiled": compiled(eager)}
    return contenders(functions, [x], backward=backward)
