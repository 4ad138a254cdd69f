"""Cases for Megatron's `apply_rotary_pos_emb`."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import samples
from . import gpu_peers, stock
from .case import OURS, Case, Contender, Plan, Run, RunWithin, compiled, contenders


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
    host: bool = False
    """x is so small that the wall clock shows the host's time alone, and it needs a gradient."""

    def __str__(self) -> str:
        notes = [self.name, "x".join(map(str, self.size)), str(self.dtype).removeprefix("torch.")]
        mebibytes = torch.Size(self.size).numel() * self.dtype.itemsize / 2**20
        return f"{' '.join(notes)}, {mebibytes:.3g} MiB"


_HOST_TIME = "dispatcher, host time"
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
_GPU_SIZED = (
    Shape("query", (4096, 1, 32, 128)),
    Shape("query", (8192, 1, 64, 128)),
    Shape("key, sliced", (8192, 1, 8, 128), within=640),
    Shape("one key, sliced", (8192, 1, 1, 128), within=640),
    Shape("heads of 96", (4096, 2, 32, 96)),
    Shape("64 rotated", (8192, 1, 16, 256), width=64),
    Shape("64 interleaved", (8192, 1, 32, 128), width=64, order="interleaved"),
    Shape("8 sequences", (16384, 1, 32, 128), sequences=8),
    Shape("64 sequences", (8192, 1, 4, 128), sequences=64),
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
        _HOST_TIME: [
            Shape("forward, with autograd", (16, 1, 8, 128), backward=False, host=True),
            Shape("the same, packed", (16, 1, 8, 128), sequences=4, backward=False, host=True),
        ],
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
    if plan.device.type != "cpu":
        groups["dispatcher, long sequences"] = list(_GPU_SIZED)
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
            build = functools.partial(_build, shape, plan)
            headline = shape.host or shape in _GPU_SIZED[:3]
            yield Case(group, str(shape), build, samples.process_groups, headline, shape.host)


def _build(shape: Shape, plan: Plan) -> dict[str, Run]:
    tokens, batch, heads, head = shape.size
    whole = torch.randn(tokens, batch, heads, shape.within + head, device=plan.device)
    x, interleaved = whole.to(shape.dtype)[..., shape.within :], shape.order == "interleaved"
    freqs = stock.angles(tokens, shape.width or head, plan.device, interleaved)
    if shape.table == "per sample":
        freqs = freqs * (1 + torch.arange(batch, device=plan.device)[:, None, None])
    options: dict[str, Any] = {"mla": shape.order == "mla", "interleaved": interleaved}
    options |= {"mscale": shape.mscale, "inverse": shape.inverse}

    def calling(fused: bool, offsets: list[int] | None) -> Any:
        table = freqs
        packed: dict[str, Any] = {}
        if offsets:
            cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=plan.device)
            table = freqs[: stock.longest(offsets)]
            packed = {"cu_seqlens": cu_seqlens, "max_seqlen": len(table)}
        return functools.partial(stock.dispatcher, table, fused=fused, **options, **packed)

    offsets = None
    if shape.sequences:
        x, offsets = x.squeeze(1), stock.draw_offsets(tokens, shape.sequences, plan.rng)
    fused, unfused = calling(True, offsets), calling(False, offsets)
    patched = stock.patched(rounding=shape.rounding)
    entries = {OURS: Contender(fused, patched), stock.STOCK: Contender(unfused)}
    if shape.table == "learned":
        return contenders(entries, [x, freqs], backward=True)
    if shape.rounding == "once":  # The others have other bits, so they are no peers of "eager".
        if stock.has_te(plan.device) and shape.table == "shared":
            entries[stock.WITH_TE] = Contender(fused)
        if shape.host:
            x.requires_grad_()
            return {name: _forward_only(entry, x) for name, entry in entries.items()}
        entries["compiled"] = Contender(lambda: compiled(unfused()))
        if shape.mscale == 1 and not (shape.inverse or offsets or shape.order == "mla"):
            entries |= gpu_peers.rotations(x, freqs, interleaved)
    runs = contenders(entries, [x], backward=shape.backward)
    if offsets:
        single = {OURS: Contender(calling(True, [0, tokens]), patched)}
        run = contenders(single, [x], backward=shape.backward, copy=False)[OURS]
        # Other positions give other values, so there is nothing to compare.
        runs["ours, one sequence"] = RunWithin(lambda: run() and None, patched)
    return runs


def _forward_only(entry: Contender, x: torch.Tensor) -> Run:
    make = functools.cache(entry.make)
    return RunWithin(lambda: make()(x), entry.setting)
