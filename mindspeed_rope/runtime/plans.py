"""Choose a back end for each spec, and bind its plan to a call's sizes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import ParametersInvalid
from . import backends, torch_private
from .operation import Call, Declined, Launch, Layout, Operation, as_launch
from .options import named

logger = logging.getLogger("mindspeed_rope")

MAX_BOUND_CALLS = 512

_plans: dict[tuple[Operation, str, Hashable], Callable[[Any], Launch] | str] = {}
"""By operation, back end and spec: the plan, or the reason why there is none."""


class BoundCall(NamedTuple):
    """All that a call needs but its tensors' addresses."""

    operation: Operation
    options: Any
    setting: str
    """The back end that was asked for, which the backward pass asks for too."""
    backend: str
    """The one that serves, or "" if there is nothing to compute."""
    launch: Launch
    check: Callable[[Sequence[Any]], None] | None
    spans: tuple[tuple[int, int, int], ...]
    """For each input that has elements: its index, its item size and the bytes that it spans."""
    spec: Hashable


bound_calls: dict[tuple[Any, ...], BoundCall] = {}
"""The latest calls, by their options and their tensors' exact layouts."""


def describe(operation: Operation, options: Any, tensors: Sequence[Tensor | None]) -> Any:
    """The checked call."""
    # Not through the cache, which a compiler would warn about and cannot put symbols in.
    return operation.describe(named.__wrapped__(operation.options, options), _layouts(tensors))


def _layouts(tensors: Sequence[Any], of: Callable[[Tensor], Layout] = Layout.of) -> list[Any]:
    return [None if tensor is None else of(tensor) for tensor in tensors]


def bind(
    key: tuple[Any, ...],
    operation: Operation,
    options: Any,
    setting: str,
    tensors: Sequence[Tensor | None],
) -> BoundCall:
    """Check a call, choose its back end, and remember the result under `key`."""
    options, layouts = named(operation.options, options), _layouts(tensors)
    call = operation.describe(options, layouts)
    backend, launch = _choose(operation, call, setting)
    spans = tuple(
        (index, layout.dtype.itemsize, span * layout.dtype.itemsize)
        for index, layout in enumerate(layouts)
        if layout and layout.device.type != "meta" and (span := layout.span)
    )
    if len(bound_calls) >= MAX_BOUND_CALLS:
        bound_calls.clear()  # Unlike dropping the oldest, this needs no lock.
    bound = BoundCall(operation, options, setting, backend, launch, call.check, spans, call.spec)
    bound_calls[key] = bound
    return bound


def _choose(operation: Operation, call: Call, setting: str) -> tuple[str, Launch]:
    reasons = []
    names = backends.candidates(setting, operation.family, call.device.type)
    for name in () if call.empty else names:
        if name == "torch":
            break
        launch = attempt(operation, name, call)
        if not isinstance(launch, str):
            return name, launch
        reasons.append(f"{name}: {launch}")
    if reasons and not operation.optional:
        if "torch" not in names:
            raise ParametersInvalid(f"backend={setting!r} cannot serve this call ({reasons[0]})")
        warn_once(f"using the torch back end on {call.device.type} ({'; '.join(reasons)})")
    return "" if call.empty else "torch", as_launch(operation.reference, call)


def has_kernel(operation: Operation, options: Any, tensors: Sequence[Tensor | None]) -> bool:
    """Whether `auto` would find a kernel for tensors like these, which may be fake."""
    call = operation.describe(named(operation.options, options), _layouts(tensors, _example))
    names = backends.candidates("auto", operation.family, call.device.type)
    return any(not isinstance(attempt(operation, name, call), str) for name in names[:-1])


def _example(tensor: Tensor) -> Layout:
    shape, strides = (
        tuple(map(torch_private.size_hint, s)) for s in (tensor.shape, tensor.stride())
    )
    return Layout(shape, strides, tensor.dtype, tensor.device)


def attempt(operation: Operation, backend: str, call: Call) -> Launch | str:
    """One kernel back end's launch for a call, or its reason to decline."""
    key = operation, backend, call.spec
    try:
        if (plan := _plans.get(key)) is None:
            plan = _plans[key] = _plan(operation, backend, call.spec)
        return plan if isinstance(plan, str) else plan(call)
    except Declined as reason:
        return str(reason)
    except Exception as error:  # A compiler fails in any way, and the next back end may not.
        return give_up(operation, backend, call.spec, error)


def _plan(operation: Operation, backend: str, spec: Hashable) -> Callable[[Any], Launch] | str:
    module = backends.load(backend, operation.family)
    if isinstance(module, str):
        return module
    make_plan = getattr(module, f"plan_{operation.name}", None)
    try:
        return make_plan(spec) if make_plan else "it does not have this operation"
    except Declined as reason:
        return str(reason)


def give_up(operation: Operation, backend: str, spec: Hashable, error: Exception) -> str:
    """Note that a kernel could not be built, so that it is not tried again. Returns the reason."""
    reason = f"its kernel could not be built: {type(error).__name__}: {error}"
    _plans[operation, backend, spec] = reason
    bound_calls.clear()
    logger.debug("mindspeed_rope: %s: %s", backend, reason, exc_info=error)
    return reason


def forget() -> None:
    """Drop every plan, as is needed after the back ends or their order have changed."""
    _plans.clear()
    bound_calls.clear()


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("mindspeed_rope: %s", message)
