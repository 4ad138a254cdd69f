"""Run probes on small random tensors, once for each kind of call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import backends, plans
from .purity import SMALL
from .source import Unfusable

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = (Tensor, torch.nn.Parameter)
_MAX_LAYOUTS = 512
_MAX_KEPT = 256
"""An axis as long as some tensor's rows keeps its size in a probe, up to this size."""

Order = tuple[int, ...]


class Sample(NamedTuple):
    """A tensor of a probe."""

    shape: tuple[int, ...]
    order: Order
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def on_cpu(cls, *shape: int, dtype: torch.dtype = torch.float32) -> Sample:
        return cls(shape, tuple(range(len(shape))), dtype, torch.device("cpu"))

    def draw(self, generator: torch.Generator, exact: bool) -> Tensor:
        """Random values: in fp32 if `exact`, and otherwise in the call's own dtype."""
        wide = torch.complex64 if self.dtype.is_complex else torch.float32
        values = torch.randn([self.shape[a] for a in self.order], generator=generator, dtype=wide)
        return values.to(self.device, wide if exact else self.dtype).permute(inverse(self.order))


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """The axes from the slowest to the fastest. Those with one entry keep their places."""
    moving = iter(sorted((a for a, n in enumerate(shape) if n > 1), key=lambda a: -strides[a]))
    return tuple(next(moving) if n > 1 else axis for axis, n in enumerate(shape))


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def output_order(output: Tensor) -> Order | None:
    """The order that a fused output must have, since model code may `view` it. None is plain."""
    order = axis_order(output.shape, output.stride())
    if order[-1] != output.dim() - 1:
        raise Unfusable("its output's channels are not adjacent")
    return None if output.is_contiguous() else order


def spread(x: Tensor) -> Tensor:
    """Rows from 1e-4 to 1e3 in size, which show up an epsilon or a limit."""
    rows = torch.arange(x[..., 0].numel(), device=x.device).view(*x.shape[:-1], 1)
    return x.mul_(10.0 ** (torch.remainder(rows * 3 + 1, 8) - 4))


def agree(found: Tensor, expected: Tensor, exact: bool) -> bool:
    """Whether each row is right to within fp32's rounding if `exact`, and otherwise bf16's."""
    error = (found.cpu().double() - expected).abs().amax(-1)
    return bool((error <= (1e-5 if exact else 0.05) * expected.abs().amax(-1)).all())


def isolated(probe: Callable[[], Any], device: str = "cpu", autocast: Any = None) -> Any:
    """The probe's result, or its `Unfusable`.

    It runs on a new thread, which has none of the caller's dispatch modes, transforms or
    saved-tensor hooks. Gradient checkpointing would otherwise count the probe's tensors.
    """
    results = []

    def run() -> None:
        try:
            with torch.no_grad(), torch.autocast(device, autocast, autocast is not None):
                results.append(probe())
        except Unfusable as reason:
            results.append(Unfusable(str(reason)))
        except Exception as error:  # The model's code fails in any way on what it does not take.
            results.append(Unfusable(f"it fails on a probe ({type(error).__name__}: {error})"))

    thread = threading.Thread(target=run, name="mindspeed_rope probe")
    thread.start()
    thread.join()
    return results[0]


def has_kernels(device: str, family: str) -> bool:
    names = backends.candidates("auto", family, device)
    return any(n != "torch" and not isinstance(backends.load(n, family), str) for n in names)


class Prover:
    """Plans by a call's exact layouts. Calls that differ only in their large sizes share a proof.

    A signature is a tuple of arguments. A tensor is (Tensor, shape, strides, dtype, device) there,
    a sequence is a tuple, and anything else is itself.
    """

    family: str

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_accepted, self.refusal = False, ""
        self.listeners: list[Callable[[], None]] = []
        """Called when one of those two may have changed."""
        self._plans: dict[Any, Any] = {}
        self._proofs: dict[Any, Any] = {}

    def plan(self, signature: tuple[Any, ...], like: Tensor, subject: Any) -> Any:
        """How to run such a call on `like`'s device, or None if the model's own code must."""
        device = "cpu" if like.is_cpu else like.device.type
        if device not in backends.ORDER:  # Such as meta.
            return None
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        try:
            return self._plans[signature, autocast]
        except KeyError:
            pass
        shapes = [tensor[1] for tensor in _tensors(signature)]
        kept = {shape[-1] for shape in shapes if shape and shape[-1] <= _MAX_KEPT}
        large = sorted({n for shape in shapes for n in shape[:-1] if n > SMALL} - kept)
        free = (n for n in range(SMALL + 1, 99) if n not in kept)
        samples = _shrunk(signature, dict(zip(large, free, strict=False)))
        if (proof := self._proofs.get((samples, autocast))) is None:
            if not has_kernels(device, self.family):
                proof = Unfusable(f"there is no kernel for {device}")
            else:
                proof = isolated(lambda: self.prove(samples, subject), device, autocast)
            self._proofs[samples, autocast] = proof
            self._record(proof)
        if len(self._plans) >= _MAX_LAYOUTS:
            self._plans.clear()
        plan = None if isinstance(proof, Unfusable) else self.bind(proof, signature, shapes)
        self._plans[signature, autocast] = plan
        return plan

    def _record(self, proof: Any) -> None:
        if isinstance(proof, Unfusable):
            self.refusal = f"a call of {self.name} is not fused: {proof}"
            plans.warn_once(self.refusal)
        else:
            self.has_accepted = True
        for listener in self.listeners if self.refusal else ():
            listener()

    def prove(self, samples: tuple[Any, ...], subject: Any) -> Any:
        """What `subject` computes, given the signature with a `Sample` for each tensor."""
        raise NotImplementedError

    def bind(self, proof: Any, signature: Any, shapes: Sequence[Sequence[int]]) -> Any:
        """The plan for tensors of these shapes."""
        return proof


def is_tensor(item: Any) -> bool:
    """Whether an item of a signature stands for one tensor."""
    return type(item) is tuple and item[:1] == (Tensor,)


def _tensors(item: Any) -> Iterator[tuple[Any, ...]]:
    if is_tensor(item):
        yield item
    elif type(item) is tuple:
        for part in item:
            yield from _tensors(part)


def _shrunk(item: Any, sizes: dict[int, int]) -> Any:
    if type(item) is not tuple:
        return item
    if not is_tensor(item):
        return tuple(_shrunk(part, sizes) for part in item)
    _, shape, strides, dtype, device = item
    order = axis_order(shape, strides) if strides else tuple(range(len(shape)))
    return Sample((*(sizes.get(n, n) for n in shape[:-1]), *shape[-1:]), order, dtype, device)
