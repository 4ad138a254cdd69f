"""Prove that a module is an RMSNorm or a LayerNorm, and run it in a kernel."""

from __future__ import annotations

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops.norm import scale_shift_norm
from ..ops.norm.spec import MAX_HIDDEN
from ..ops.rope.spec import Norm
from ..runtime.torch_private import calls_forward_only
from . import instance
from .instance import is_large
from .pending import Normalized, Residual, force
from .probing import (
    DTYPES,
    PLAIN,
    Order,
    Prover,
    Sample,
    agree,
    axis_order,
    inverse,
    isolated,
    output_order,
    spread,
)
from .purity import LAYOUT_NAMES, Purity
from .source import Unfusable

_ROOTS = frozenset(("layer_norm", "pow", "rms_norm", "rsqrt", "sqrt"))
_NAMES = LAYOUT_NAMES | _ROOTS | {"bias", "functional", "mean", "nn", "square", "var", "weight"}
_NAMES |= {"npu_rms_norm", "torch_npu"}  # diffusers' RMSNorm.


class NormPlan(NamedTuple):
    norm: Norm
    across_heads: Norm
    """The same norm, for rows that a view has cut into heads."""
    dtype: torch.dtype
    """Of the result."""
    order: Order | None
    keeps_order: bool
    """The result's axes lie in memory as the input's do."""


class ProvenNorm(Prover):
    """Stands in for norms like `module`. Raises `Unfusable` unless that is a norm."""

    family = "norm"

    def __init__(self, module: Any) -> None:
        super().__init__(type(module).__name__)
        self.cls, self.forward = type(module), type(module).forward
        self.purity = Purity(self.forward, _NAMES, module)
        if not self.purity.used & _ROOTS:
            raise Unfusable("it takes no square root")
        self.has_weight, self.has_bias = (name in self.purity.used for name in ("weight", "bias"))
        parameters = self._parameters(module)
        shapes = [getattr(parameter, "shape", None) for parameter in parameters]
        if any(shape is not None and len(shape) != 1 for shape in shapes):
            raise Unfusable("its parameters do not have one entry for each channel")
        # Under ZeRO-3 and FSDP, a weight may be empty until the module runs.
        declared = getattr(module, "normalized_shape", None) or shapes[0] or 0
        width = (declared if isinstance(declared, int) else declared[-1]) or 32
        samples = [None if shape is None else Sample.on_cpu(width) for shape in shapes]
        proof = isolated(lambda: self.prove((Sample.on_cpu(2, 4, width), *samples), module))
        if isinstance(proof, Unfusable):
            raise proof
        self.kind = proof.norm.kind
        self.is_native = bool(self.purity.used & {"layer_norm", "rms_norm"})

    def _parameters(self, module: Any) -> tuple[Any, Any]:
        weight = _attribute(module, "weight") if self.has_weight else None
        return weight, _attribute(module, "bias") if self.has_bias else None

    def find(self, module: Any, x: Any, widened: bool = False) -> tuple[NormPlan, Any, Any] | None:
        """The plan, weight and bias for `module(x)`, or for `module(x.float())` if `widened`."""
        if type(x) is not Tensor or is_compiling() or not self.purity.holds():
            return None
        device, (weight, bias) = x.device, self._parameters(module)
        dtype = torch.float32 if widened and x.dtype in DTYPES else x.dtype
        signature: list[Any] = [(Tensor, x.shape, x.stride(), dtype, device)]
        for p in weight, bias:
            if p is None:
                signature.append(None)
            elif type(p) in PLAIN and p.device == device and p.is_contiguous():
                signature.append((Tensor, p.shape, None, p.dtype, device))
            else:
                return None
        signature += map(module.__dict__.get, self.purity.settings)
        plan = self.plan(tuple(signature), x, module)
        return plan and (plan, weight, bias)

    def prove(self, samples: tuple[Any, ...], subject: Any) -> NormPlan:
        given = [sample for sample in samples[:3] if sample]
        if any(sample.dtype not in DTYPES for sample in given):
            raise Unfusable("it is not in fp32, bf16 or fp16")
        if not 1 < samples[0].shape[-1] <= MAX_HIDDEN:
            raise Unfusable(f"its rows do not have 2 to {MAX_HIDDEN} channels")
        if any(sample.shape != samples[0].shape[-1:] for sample in given[1:]):
            raise Unfusable("its parameters do not have one entry for each channel")

        settings = [getattr(subject, name) for name in self.purity.settings]
        epsilons = [value for value in settings if isinstance(value, float) and value >= 0]
        epsilons = epsilons or [torch.finfo(torch.float32).eps]  # torch.nn.RMSNorm's default.
        norms = [Norm(*n) for n in itertools.product(("rms", "layer"), epsilons, (False, True))]
        generator, stand_in = torch.Generator().manual_seed(0), copy.copy(subject)
        for exact in True, False:
            x, weight, bias = (sample and sample.draw(generator, exact) for sample in samples[:3])
            vars(stand_in).update(weight=weight, bias=bias)
            # Small values show up an epsilon that depends on the dtype.
            before = (spread(x) if exact else x.div_(32)).clone()
            y = self.forward(stand_in, x)
            if not isinstance(y, Tensor) or y.shape != x.shape or not torch.equal(x, before):
                raise Unfusable("it does not return a new tensor of its input's shape")
            norms = [n for n in norms if agree(y, _expected(n, x, weight, bias), exact)]
        if not norms or y.dtype not in DTYPES:
            raise Unfusable("on a probe it is neither an RMSNorm nor a LayerNorm")
        if len({norm.eps for norm in norms}) > 1:
            raise Unfusable("a probe cannot tell which of its settings is the epsilon")
        keeps_order = axis_order(y.shape, y.stride()) == samples[0].order
        return NormPlan(
            norms[0], norms[0]._replace(across_heads=True), y.dtype, output_order(y), keeps_order
        )

    def alone(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """The `forward` of a patched RMSNorm."""
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        has_kernel = self.is_native and not getattr(x, "is_cpu", True)  # torch's own.
        if has_kernel or not (found := self.find(module, x)):
            return self.forward(module, *args, **kwargs)
        (norm, _, dtype, order, _), weight, bias = found
        x = widened_to(x if order is None else x.permute(order), dtype)
        if norm.zero_centered and weight is not None:
            rows = x if x.ndim == 3 else x.reshape(1, x.shape[:-1].numel(), x.shape[-1])
            y = scale_shift_norm(rows, None, None, weight, bias, norm.eps, norm.kind)
            y = y if rows is x else y.view(x.shape)
        else:
            y = scale_shift_norm(x, weight, bias, None, None, norm.eps, norm.kind)
        y = y if y.dtype is dtype else y.to(dtype)
        return y if order is None else y.permute(inverse(order))

    def defer(self, module: Any, source: Any, widened: bool = False) -> Any:
        """`module(source)`, pending unless somebody has hooked or replaced the module."""
        x = source.x if type(source) is Residual else source
        # On a CPU, torch's RMSNorm is several operators too.
        has_kernel = self.is_native and not (self.kind == "rms" and getattr(x, "is_cpu", False))
        worthwhile = not has_kernel or is_large(x)
        if worthwhile and self.can_bypass(module) and (found := self.find(module, x, widened)):
            plan, weight, bias = found
            return Normalized(module, source, widened, x, (plan.norm, weight, bias), plan)
        x = source if type(source) is Tensor else force(source)
        return module(x.float() if widened else x)

    def can_bypass(self, module: Any) -> bool:
        same = type(module) is self.cls and self.cls.forward is self.forward
        return same and calls_forward_only(module, False, True) and instance.has_own_forward(module)


def _attribute(module: Any, name: str) -> Any:
    """`Module.__getattr__` is slow, and a parameter is mostly where it was registered."""
    found = None if name in module.__dict__ else module._parameters.get(name)
    return getattr(module, name, None) if found is None else found


def widened_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Kernels round to their input's dtype, which must not be coarser than the model's result."""
    return x if x.dtype is dtype else x.float()


def _expected(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x.cpu().double()
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    if weight is not None:
        x = x * (weight.cpu().double() + norm.zero_centered)
    return x if bias is None else x + bias.cpu().double()
