"""Whether calling a module is exactly a LayerNorm or an RMSNorm, judged by what its code does."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...runtime import torch_private

# A forward that uses no other name can depend on no other state than the probe gives it.
_NAMES = {"torch", "nn", "functional", "F", "super", "forward", "layer_norm", "rms_norm"}
_NAMES |= {"normalized_shape", "weight", "bias", "eps", "float", "to", "type_as", "dtype"}

# For `eps=None`, torch's RMSNorm takes the input dtype's epsilon in old releases, and fp32's since.
_EPS_IS_WIDE = bool(
    torch.rms_norm(torch.tensor([0.01], dtype=torch.bfloat16, device="cpu"), (1,)) > 0.5
)


class KnownNorm(NamedTuple):
    kind: str
    eps: float
    weight: Tensor | None
    bias: Tensor | None


def known_norm(
    module: Any, dtype: torch.dtype = torch.float32, but_forward_hooks: bool = False
) -> KnownNorm | None:
    """The norm that `module(x)` is for x of `dtype`, or None if the call may do anything else.

    Known are torch's LayerNorm and RMSNorm, and subclasses that only widen to fp32 and back, when
    no hook would run. Hooks and parameters change, so ask at every call. With `but_forward_hooks`,
    the module's own forward hooks and pre-hooks are the caller's business.
    """
    plain = torch_private.calls_forward_only(module, but_forward_hooks)
    if not plain or not (kind := _kind(type(module))):
        return None
    # `Module.__getattr__` takes a microsecond a name.
    stored: Any = () if torch.compiler.is_compiling() else vars(module).get("_parameters", ())
    weight = stored["weight"] if "weight" in stored else module.weight  # noqa: SIM401
    eps = module.eps
    if kind == "layer":
        bias = stored["bias"] if "bias" in stored else module.bias  # noqa: SIM401
        return KnownNorm(kind, eps, weight, bias)
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype, torch.float32) if _EPS_IS_WIDE else dtype).eps
    return KnownNorm(kind, eps, weight, None)


@torch_private.constant_when_compiled
def _kind(cls: Any) -> str:
    functional = nn.functional
    if issubclass(cls, nn.LayerNorm):
        return _prove("layer", cls, cls.forward, nn.LayerNorm.forward, functional.layer_norm)
    if issubclass(cls, nn.RMSNorm):
        return _prove("rms", cls, cls.forward, nn.RMSNorm.forward, functional.rms_norm)
    return ""


@functools.lru_cache(maxsize=256)
def _prove(kind: str, cls: type, *functions: object) -> str:
    """`kind` if the class's forward is that norm, else "". A patch of `functions` asks again."""
    owners = [base for base in cls.__mro__ if base is not nn.Module and "forward" in vars(base)]
    for forward in (vars(owner)["forward"] for owner in owners):
        if not inspect.isfunction(forward) or not _NAMES.issuperset(forward.__code__.co_names):
            return ""
        if set(forward.__code__.co_freevars) - {"__class__"}:
            return ""
    x, shape, eps = _Symbol(), _Symbol(), _Symbol()
    for weight, bias in ((_Symbol(), _Symbol()), (_Symbol(), None), (None, None)):
        fields = {"normalized_shape": shape, "weight": weight, "eps": eps}
        fields |= {"bias": bias} if kind == "layer" else {}
        probe: Any = object.__new__(owners[0])
        vars(probe).update(fields)
        try:
            name, arguments = probe.forward(x).call
        except Exception:  # It did something that a symbol does not allow.
            return ""
        expected = {"input": x, **fields}
        if name != f"{kind}_norm" or any(arguments.get(k) is not v for k, v in expected.items()):
            return ""
    return kind


class _Symbol:
    """Stands in for a value. It can only be cast, or be passed to a function of torch."""

    __hash__ = object.__hash__

    def __init__(self, call: tuple[str, dict[str, Any]] | None = None) -> None:
        self.call = call

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs or {})
        return cls((function.__name__, bound.arguments))

    def float(self) -> _Symbol:
        return self

    @property
    def dtype(self) -> _Symbol:
        return self

    def to(self, dtype: _Symbol) -> _Symbol:
        if self.call is None or dtype is not self.call[1]["input"]:
            raise TypeError("only the result may be cast, and only to the input's dtype")
        return self

    type_as = to

    def __bool__(self, *_: object) -> bool:
        raise TypeError("a branch on a value")

    __eq__ = __bool__
