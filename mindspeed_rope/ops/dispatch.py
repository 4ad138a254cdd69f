"""Choose the back end for a call, and count the calls."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..errors import ParametersInvalid

logger = logging.getLogger("mindspeed_rope")

_counts: defaultdict[str, int] = defaultdict(int)
_PLAIN = (Tensor, torch.nn.Parameter)


def call_counts() -> dict[str, int]:
    """Kernel calls in this process, forward and backward, by back-end name."""
    return dict(_counts)


def choose(call: Any, backend: str, question: str = "decline") -> ModuleType:
    """The module that will serve `call`, which is counted as served.

    `question` names the back ends' function that gives a reason to decline such a call.
    """
    device = "cpu" if call.x.is_cpu else call.x.device.type
    reasons: list[str] = []
    for name in backends.order(device) if backend == "auto" else (backend,):
        module = backends.load(name)
        if isinstance(module, str):
            reason = module
        elif (ask := getattr(module, question, None)) is None:
            reason = "it does not have this operation"
        elif (reason := ask(call)) is None:
            if reasons and name == "torch":
                _log_once(f"using the torch back end on {device} ({'; '.join(reasons)})")
            _counts[name] += 1
            return module
        reasons.append(f"{name}: {reason}")
    raise ParametersInvalid(f"backend={backend!r} cannot serve this call ({reasons[0]})")


@functools.lru_cache(maxsize=256)
def _log_once(message: str) -> None:
    logger.warning("mindspeed_rope: %s", message)


def traced(*tensors: Tensor) -> bool:
    """Whether a call must go through a registered operator rather than straight to a kernel.

    Tracers, dispatch modes, transforms and subclasses cannot see a kernel that works through
    pointers, and a lazily negated or zero tensor has other memory or none.
    Everyone else skips the operator, which costs several microseconds a call.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    if torch._C._are_functorch_transforms_active():
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_neg() or tensor._is_zerotensor():
            return True
    return torch._C._is_tracing()


def differentiated(*tensors: Tensor) -> bool:
    """Whether autograd must see a call. In forward mode it then raises, and drops no tangent."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return torch.autograd.forward_ad._current_level >= 0
