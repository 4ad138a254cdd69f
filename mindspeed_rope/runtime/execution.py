"""Run an operation: straight to its kernel, under autograd, or through its registered operator."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from ..errors import ParametersInvalid
from . import plans, settings, torch_private
from .operation import BuildFailed, Operation, Tensors
from .options import flatten, named, parameters
from .plans import BoundCall, bound_calls
from .settings import in_force
from .torch_private import dispatch_modes, dual_level, graph_task, jit_tracing, transforms_active

_PLAIN = (Tensor, torch.nn.Parameter)
_PLAIN_SET = frozenset(_PLAIN)
_counts: defaultdict[str, int] = defaultdict(int)
_library = torch.library.Library("mindspeed_rope", "FRAGMENT")


def call_counts() -> dict[str, int]:
    """Kernel calls in this process, forward and backward, by back-end name."""
    return {backend: count for backend, count in list(_counts.items()) if backend}


def run(
    operation: Operation,
    options: Any,
    backend: str | None,
    tensors: Sequence[Any],
    in_operator: bool = False,
) -> Tensors:
    """The operation's outputs, with autograd. A `backend` of None means the current settings.

    This is the host path of every call, so it is one function that calls little but C.
    """
    compiling = is_compiling()
    if backend is None:
        backend, rounding = (
            in_force.settings if compiling or graph_task() == -1 else settings.current()
        )
        if rounding == "eager" and operation.eager is not None:
            _check_types(operation, tensors)
            if is_dynamo_compiling():
                return _call_operator(f"{operation.name}_eager", options, backend, tensors)
            return operation.eager(options, backend, *tensors)
    if not in_operator:
        if compiling or dispatch_modes() or jit_tracing():
            return _run_visibly(operation, options, backend, tensors)
        if transforms_active() or (dual_level() >= 0 and _has_tangent(tensors)):
            return _run_reference(operation, options, backend, tensors)

    parts, needs_grad = [operation, options, backend], False
    for tensor in tensors:
        if tensor is None:
            parts.append(None)
        elif (type(tensor) in _PLAIN or in_operator) and not tensor.is_neg():
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
            needs_grad = needs_grad or tensor.requires_grad
        else:
            return _run_visibly(operation, options, backend, tensors)
    key = tuple(parts)
    bound = bound_calls.get(key) or plans.bind(key, operation, options, backend, tensors)

    # Kernels work through addresses, so each input must really have the memory that it claims.
    for index, item_size, span in bound.spans:
        tensor = tensors[index]
        try:
            size = tensor.untyped_storage().nbytes()
            if tensor.data_ptr() and size >= tensor.storage_offset() * item_size + span:
                continue
        except RuntimeError:  # It wraps another tensor, as a batched gradient does.
            return _run_reference(operation, options, backend, tensors)
        return run(
            operation, options, backend, _with_memory(operation, tensors, index), in_operator
        )

    if bound.check is not None:
        bound.check(tensors)
    try:
        if in_operator or not (needs_grad and torch.is_grad_enabled()):
            outputs = bound.launch(*tensors)
        elif operation.backward is None:
            return _differentiate_reference(operation, options, tensors)
        else:
            outputs = _apply(bound, *tensors)
    except BuildFailed as error:
        plans.give_up(operation, bound.backend, bound.spec, error)
        return run(operation, options, backend, tensors, in_operator)
    _counts[bound.backend] += 1
    return outputs


class FusedOperation(torch.autograd.Function):
    """The autograd node of every operation."""

    @staticmethod
    def forward(ctx: Any, bound: BoundCall, *tensors: Tensor | None) -> Tensors:
        saved: list[Tensor | None] = [None] * len(tensors)
        for index in _saved_inputs(bound.operation, bound.options, ctx.needs_input_grad):
            if (tensor := tensors[index]) is not None:
                # A cached table may date from a run under inference_mode, and cannot be saved.
                saved[index] = tensor.clone() if tensor.is_inference() else tensor
        ctx.save_for_backward(*saved)
        ctx.bound = bound
        return bound.launch(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        bound, needs = ctx.bound, ctx.needs_input_grad[1:]
        found = bound.operation.backward(
            bound.options, bound.setting, ctx.saved_tensors, needs, grads
        )
        return None, *found


_apply = torch_private.direct_apply(FusedOperation)


@functools.lru_cache(maxsize=1024)
def _saved_inputs(operation: Operation, options: Any, needs: tuple[bool, ...]) -> tuple[int, ...]:
    assert operation.saves is not None
    return operation.saves(options, needs[1:])


def _check_types(operation: Operation, tensors: Sequence[Any]) -> None:
    for name, value in zip(operation.inputs, tensors, strict=True):
        if value is not None and not isinstance(value, Tensor):
            raise ParametersInvalid(f"{name} is a {type(value).__name__}; it must be a tensor")


def _has_tangent(tensors: Sequence[Any]) -> bool:
    return any(
        isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def _with_memory(operation: Operation, tensors: Sequence[Any], index: int) -> list[Any]:
    """The inputs, with real zeros for one of autograd's lazy ones. Raises for freed memory."""
    tensor = tensors[index]
    size = tensor.untyped_storage().nbytes()
    if tensor.data_ptr() or not size:
        raise RuntimeError(
            f"{operation.inputs[index]} has shape {list(tensor.shape)}, but its storage holds "
            f"{size} bytes; its memory was freed or offloaded"
        )
    return [*tensors[:index], tensor.clone(), *tensors[index + 1 :]]


def _run_visibly(
    operation: Operation, options: Any, backend: str, tensors: Sequence[Any]
) -> Tensors:
    """Call the registered operator, which tracers, dispatch modes and subclasses can see."""
    _check_types(operation, tensors)
    for tensor in tensors:
        subclass = tensor is not None and type(tensor) not in _PLAIN
        if subclass and torch_private.has_own_dispatch(tensor):
            return _run_reference(operation, options, backend, tensors)
    return _call_operator(operation.name, options, backend, tensors)


def _call_operator(name: str, options: Any, backend: str, tensors: Sequence[Any]) -> Tensors:
    operator = getattr(torch.ops.mindspeed_rope, name).default
    return tuple(operator(*tensors, backend, *flatten(options)))


def _run_reference(
    operation: Operation, options: Any, backend: str, tensors: Sequence[Any]
) -> Tensors:
    """For tensors and transforms that know torch's own operators only."""
    _check_types(operation, tensors)
    if backend not in ("auto", "torch"):
        raise ParametersInvalid(
            f"backend={backend!r} cannot serve this call (only torch takes a DTensor, a batched "
            "gradient, a forward-mode tangent or a torch.func transform)"
        )
    return _differentiate_reference(operation, options, tensors)


def _differentiate_reference(operation: Operation, options: Any, tensors: Sequence[Any]) -> Tensors:
    if not is_compiling():
        _counts["torch"] += 1
    return plain_formula(operation, options, tensors)


def plain_formula(operation: Operation, options: Any, tensors: Sequence[Any]) -> Tensors:
    """The operation's reference, which autograd and tracers see as torch's own operators."""
    if is_dynamo_compiling():
        return _call_operator(f"{operation.name}_reference", options, "torch", tensors)
    return operation.reference(plans.describe(operation, options, tensors), *tensors)


def register(operation: Operation) -> Operation:
    """Define `mindspeed_rope::<name>(inputs..., backend, options...) -> Tensor[]`."""
    count = len(operation.inputs)
    arguments = [f"Tensor? {name}" for name in operation.inputs]
    arguments += ["str backend", *parameters(operation.options)]

    def define(name: str, key: str, function: Callable[..., Sequence[Tensor]]) -> None:
        schema = f"{name}({', '.join(arguments)}) -> Tensor[]"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, function, key)

    def kernel(*args: Any) -> Tensors:
        if torch.is_grad_enabled():  # A compiled graph has it off, and so skips the context's cost.
            with torch.no_grad():
                return kernel(*args)
        return run(operation, args[count + 1 :], args[count], args[:count], in_operator=True)

    def fake(*args: Any) -> list[Tensor]:
        call = plans.describe(operation, args[count + 1 :], args[:count])
        like = next(tensor for tensor in args[:count] if tensor is not None)
        return [like.new_empty(shape, dtype=dtype) for shape, dtype in call.outputs]

    def with_autograd(*args: Any) -> Sequence[Tensor]:
        tensors, backend, options = args[:count], args[count], args[count + 1 :]
        present = [tensor for tensor in tensors if tensor is not None]
        plain = _PLAIN_SET.issuperset(map(type, present)) and not any(map(Tensor.is_neg, present))
        if plain and not (dispatch_modes() or jit_tracing() or is_compiling()):
            # As in a compiled graph. This spares a second trip through torch's dispatcher.
            return run(operation, options, backend, tensors)
        differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in present)
        if torch_private.below_autograd is None or (differentiated and not operation.backward):
            return plain_formula(operation, options, tensors)

        def launch(*inputs: Tensor | None) -> Tensors:
            with torch_private.below_autograd():
                return _call_operator(operation.name, options, backend, inputs)

        if not differentiated:
            return launch(*tensors)
        options_by_name = named(operation.options, options)
        bound = BoundCall(operation, options_by_name, backend, "", launch, None, (), None)
        return FusedOperation.apply(bound, *tensors)

    def reference(*args: Any) -> Tensors:
        call = plans.describe(operation, args[count + 1 :], args[:count])
        return operation.reference(call, *args[:count])

    def eager(*args: Any) -> Tensors:
        assert operation.eager is not None
        return operation.eager(args[count + 1 :], args[count], *args[:count])

    define(operation.name, "CompositeExplicitAutograd", kernel)
    _library.impl(operation.name, with_autograd, "Autograd")
    torch.library.register_fake(f"mindspeed_rope::{operation.name}", fake, lib=_library)
    # Dynamo cannot trace `describe`. It records these, which the next stage takes apart.
    define(f"{operation.name}_reference", "CompositeImplicitAutograd", reference)
    if operation.eager is not None:
        define(f"{operation.name}_eager", "CompositeImplicitAutograd", eager)
    return operation
