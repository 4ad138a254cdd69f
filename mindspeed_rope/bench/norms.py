"""The norm family at the sizes of diffusion transformers, against their models' code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.norm import gated_residual, gated_residual_norm, layernorm_scale_shift
from .case import OURS, Case, Plan, Run, compiled, contenders
from .standalone import draw


class Model(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]
    """Batch and tokens, and the hidden size as heads and head size."""
    affine: bool = False
    """The norm has parameters."""
    widened: bool = False
    """The modulation and the arithmetic are fp32."""
    per_token: bool = False
    """The modulation is [B,S,H]."""
    dtype: torch.dtype = torch.bfloat16


class Region(NamedTuple):
    name: str
    norm: type[torch.nn.LayerNorm | torch.nn.RMSNorm] | None
    gated: bool = False


REGIONS = (
    Region("AdaLayerNorm", torch.nn.LayerNorm),
    Region("RMSNorm with modulation", torch.nn.RMSNorm),
    Region("gated_residual", None, gated=True),
    Region("gated_residual_norm", torch.nn.LayerNorm, gated=True),
)
_FLUX = Model("Flux", (1, 4608, 24, 128))  # 1024x1024, and 512 tokens of text
_WAN = Model("Wan-1.3B", (1, 7800, 12, 128), widened=True)  # 17 frames of 480x832
_COG = Model("CogVideoX-5B", (1, 4050, 48, 64), affine=True)  # 9 frames of 480x720
_TINY = Model("tiny", (1, 16, 4, 64), affine=True)
_EPS = 1e-6


def cases(plan: Plan) -> Iterator[Case]:
    for suffix, model in _models(plan):
        size, dtype = "x".join(map(str, model.shape)), str(model.dtype).removeprefix("torch.")
        for region in REGIONS if plan.full or model not in (_COG, _TINY) else REGIONS[:1]:
            for backward in (False, True) if plan.full or model.name != "fresh" else (True,):
                group = f"{region.name}{suffix}, {'with backward' if backward else 'forward'}"
                build = functools.partial(_build, region, model, plan.device, backward)
                headline = backward and model is _FLUX
                yield Case(group, f"{model.name} {size} {dtype}", build, headline=headline)


def _models(plan: Plan) -> Iterator[tuple[str, Model]]:
    """Models, each after the words that set its group apart."""
    for model in (_FLUX, _WAN, _COG):
        yield "", model
    yield " (small)", _TINY
    for _ in range(3 if plan.full else 1):
        shape, switches = draw(plan.rng)
        yield " (fresh)", Model("fresh", shape, affine=switches[1], widened=switches[2])
    if not plan.full:
        return
    yield "", _WAN._replace(shape=(1, 32760, 12, 128))  # 81 frames
    yield "", _COG._replace(shape=(1, 17550, 48, 64))  # 49 frames
    yield "", _FLUX._replace(dtype=torch.float16)
    yield "", _FLUX._replace(dtype=torch.float32)
    yield "", Model("Wan-14B", (1, 7800, 40, 128), widened=True)  # 17 frames of 480x832
    yield "", Model("Wan-5B", (1, 4400, 24, 128), widened=True, per_token=True)  # 17 of 704x1280
    yield " (small)", Model("Flux text", (1, 512, 24, 128))
    yield " (small)", Model("DiT-XL", (2, 256, 16, 72))


def _build(region: Region, model: Model, device: torch.device, backward: bool) -> dict[str, Run]:
    batch, tokens, heads, head_size = model.shape
    hidden = heads * head_size
    wide = torch.float32 if model.widened else model.dtype
    rows = batch, tokens if model.per_token else 1, hidden

    def small(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, dtype=wide, device=device) / 4

    inputs = {"x": torch.randn(batch, tokens, hidden, dtype=model.dtype, device=device)}
    if region.gated:
        inputs |= {"branch": torch.randn_like(inputs["x"]), "gate": small(rows)}
    if region.norm:
        inputs |= {"scale": small(rows), "shift": small(rows)}
    count, is_layer = len(inputs), region.norm is torch.nn.LayerNorm
    parameters = ("weight", "bias")[: 1 + is_layer] if region.norm and model.affine else ()
    inputs |= {name: small((hidden,)) + (name == "weight") for name in parameters}
    norm: Any = region.norm and region.norm(hidden, _EPS, elementwise_affine=False)

    def ours(*tensors: Any) -> Any:
        if not region.gated:
            return layernorm_scale_shift(norm, *tensors)
        return gated_residual_norm(norm, *tensors) if region.norm else gated_residual(*tensors)

    def eager(x: Tensor, *others: Tensor) -> Any:
        results = []
        if region.gated:
            branch, gate = others[:2]
            x = (x.float() + branch * gate).type_as(x) if model.widened else x + gate * branch
            results.append(x)
        if region.norm:
            scale, shift = others[-2:]
            y = norm(x.float() if model.widened else x) * (1 + scale) + shift
            results.append(y.type_as(x) if model.widened else y)
        return results

    def with_parameters(function: Callable[..., Any], *tensors: Tensor) -> Any:
        """The runner owns the tensors that take gradients, and they are not `Parameter`s."""
        for index, name in enumerate(parameters, count):
            norm._parameters[name] = tensors[index]
        return function(*tensors[:count])

    functions: dict[str, Any] = {OURS: ours, "eager": eager, "compiled": compiled(eager)}
    functions = {name: functools.partial(with_parameters, f) for name, f in functions.items()}
    # A backward pass reads the norm's input again, and the branch for the gate's gradient.
    reread = inputs["x"].nbytes * (bool(region.norm) + region.gated)
    runs = contenders(functions, list(inputs.values()), backward=backward, reread=reread)
    # The gradients of weight and bias are timed but not compared: on CPU, eager torch's sums of
    # them in bfloat16 are 5% off at these lengths.
    compared = region.gated + bool(region.norm) + count
    return {name: functools.partial(_first, compared, run) for name, run in runs.items()}


def _first(count: int, run: Run) -> Any:
    return run()[:count]
