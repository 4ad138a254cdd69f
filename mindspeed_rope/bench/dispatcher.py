"""Cases for Megatron's `apply_rotary_pos_emb`."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import gpu_peers, stock
from .case import OURS, Case, Plan, Run, compiled, contenders


@dataclass(frozen=True)
class Shape:
    name: str
    size: tuple[int, int, int, int]
    """Tokens, batch, heads and head size."""
    width: int | None = None
    order: str = "half"
    mscale: float = 1.0
    within: int = 0
    """x is the last channels of a tensor with this many more."""
    table: str = "shared"
    inverse: bool = False
    dtype: torch.dtype = torch.bfloat16
    rounding: str = "once"
    sequences: int = 0
    """If not 0, x is this many packed sequences."""
    backward: bool = True

    def __str__(self) -> str:
        notes = [self.name, "x".join(map(str, self.size)), str(self.dtype).removeprefix("torch.")]
        mebibytes = torch.Size(self.size).numel() * self.dtype.itemsize / 2**20
        return f"{' '.join(notes)}, {mebibytes:.3g} MiB"


_LLAMA = Shape("Llama query", (2048, 1, 32, 128))
_MODELS = (
    Shape("Llama key, sliced", (2048, 1, 8, 128), within=640),
    Shape("partial rotary", (1024, 2, 16, 128), width=32),
    Shape("interleaved, partial", (1024, 1, 32, 128), width=64, order="interleaved"),
    _LLAMA,
    Shape("YaRN", (2048, 1, 64, 64), mscale=1.35),
    Shape("wide partial heads", (2048, 2, 16, 192), width=64),
    Shape("DeepSeek MLA, sliced", (2048, 1, 128, 64), order="mla", mscale=1.37, within=128),
    Shape("Llama 70B query", (4096, 1, 64, 128)),
)
_VARIANTS = (
    replace(_LLAMA, dtype=torch.float16),
    replace(_LLAMA, dtype=torch.float32),
    replace(_LLAMA, name="inverse", inverse=True),
    Shape("per-sample angles", (1024, 2, 32, 128), table="per sample"),
    replace(_LLAMA, name="learned angles", table="learned"),
    replace(_LLAMA, name="forward only", backward=False),
)


def _fresh(rng: random.Random) -> Shape:
    heads, head = rng.randint(8, 128), rng.choice((64, 80, 96, 128, 160, 192))
    batch, order = rng.choice((1, 2, 3)), rng.choice(("half", "half", "interleaved", "mla"))
    width, within = rng.choice((head, head, head // 2)), rng.choice((0, 128))
    tokens = int(2 ** rng.uniform(22, 26)) // (2 * batch * heads * head) + 1
    name = f"drawn: {order} over {width}{', sliced' * bool(within)}"
    return Shape(name, (tokens, batch, heads, head), width, order, within=within)


def cases(plan: Plan) -> Iterator[Case]:
    groups = {
        "dispatcher, model-sized": [
            *_MODELS,
            *(_fresh(plan.rng) for _ in range(2 + 6 * plan.full)),
        ],
        "dispatcher, decoding": [
            Shape("forward", (1, batch, 32, 128), backward=False) for batch in (1, 16)
        ],
        "dispatcher, packed": [
            Shape("2400 sequences", (tokens, 1, 8, 128), sequences=2400)
            for tokens in (16384, 65536)[: 1 + plan.full]
        ],
    }
    if plan.full:
        groups["dispatcher, other options"] = list(_VARIANTS)
        groups["dispatcher, eager rounding"] = [
            replace(shape, rounding="eager")
            for shape in (_MODELS[0], _MODELS[6], _LLAMA, *_VARIANTS[:2])
        ]
        groups["dispatcher, by length"] = [
            Shape("key", (tokens, 1, 8, 128)) for tokens in (1, 32, 512, 8192, 32768, 131072)
        ]
    for group, shapes in groups.items():
        for shape in shapes:
            around = functools.partial(stock.patched, rounding=shape.rounding)
            yield Case(group, str(shape), functools.partial(_build, shape, plan), around)


def _build(shape: Shape, plan: Plan) -> dict[str, Run]:
    tokens, batch, heads, head = shape.size
    whole = torch.randn(tokens, batch, heads, shape.within + head, device=plan.device)
    x, interleaved = whole.to(shape.dtype)[..., shape.within :], shape.order == "interleaved"
    freqs = stock.angles(tokens, shape.width or head, plan.device, interleaved)
    if shape.table == "per sample":
        freqs = freqs * (1 + torch.arange(batch, device=plan.device)[:, None, None])
    options: dict[str, Any] = {"mla": shape.order == "mla", "interleaved": interleaved}
    options |= {"mscale": shape.mscale, "inverse": shape.inverse}
    bind: Any = functools.partial(stock.dispatcher, **options)

    if shape.table == "learned":
        ours, theirs = (lambda x, f, on=on: bind(f, fused=on)(x) for on in (True, False))
        return contenders({OURS: ours, "stock": theirs}, [x, freqs], backward=True)
    if shape.sequences:
        ends = sorted(plan.rng.sample(range(1, tokens), shape.sequences - 1))
        offsets = [0, *ends, tokens]
        longest = max(b - a for a, b in itertools.pairwise(offsets))
        x, whole_table, freqs = x.squeeze(1), freqs, freqs[:longest]
        one, many = (
            torch.tensor(o, dtype=torch.int32).to(x.device) for o in ([0, tokens], offsets)
        )
        single = bind(whole_table, fused=True, cu_seqlens=one, max_seqlen=tokens)
        bind = functools.partial(bind, cu_seqlens=many, max_seqlen=longest)

    functions = {OURS: bind(freqs, fused=True), "stock": bind(freqs, fused=False)}
    if shape.rounding == "once":  # Compiled code has other bits, so it is no peer of "eager".
        functions["compiled"] = compiled(functions["stock"])
        plain = shape.mscale == 1 and not (shape.inverse or shape.sequences or shape.order == "mla")
        functions |= gpu_peers.peers(x, freqs, interleaved) if plain else {}
    runs = contenders(functions, [x], backward=shape.backward)
    if shape.sequences:
        run = contenders({OURS: single}, [x], backward=shape.backward, copy=False)[OURS]
        runs["ours, one sequence"] = lambda: run() and None  # Other positions: other values.
    return runs
