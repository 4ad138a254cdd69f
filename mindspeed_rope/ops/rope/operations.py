"""RoPE's three operations: the forward pass, the backward pass and the tables' gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import plans
from ...runtime.execution import plain_formula, register, run
from ...runtime.operation import Operation, Tensors
from . import composition, reference
from .describe import describe, describe_table_grads
from .spec import (
    BACKWARD_INPUTS,
    COS,
    GRAD,
    INPUTS,
    POSITIONS,
    Q_WEIGHT,
    SIN,
    Call,
    Options,
    Positions,
    Region,
    TableGradOptions,
)

NO_PARAMETERS = (None,) * 4


def with_token_tables(call: Call, tensors: Sequence[Any], eager: bool) -> tuple[Options, list[Any]]:
    """The same call on plain cos and sin, which torch takes: with its bits, and with autograd."""
    rotation = call.options.rotation._replace(eager=eager)
    steps = reference.Steps(call._replace(options=call.options._replace(rotation=rotation)))
    plain = rotation._replace(per_pair=False, cos_scale=1.0, sin_scale=1.0)
    options = call.options._replace(rotation=plain, positions=Positions())
    tables = steps.tables(tensors) if call.tables else (None, None)
    return options, [*tensors[:COS], *tables, None, *tensors[POSITIONS + 1 :]]


class _LoneRotations(reference.Steps):
    """Torch's own norms and sums, with a kernel for each rotation."""

    def __init__(self, call: Call, backend: str) -> None:
        super().__init__(call)
        self.backend = backend

    def rotate(self, x: Tensor, tables: reference.Tables, start: int) -> Tensor:
        region = Region("mla_query", head_axis=-2) if start else Region()
        options = Options(self.rotation, region=region)
        return run(ROPE, options, self.backend, (x, None, None, *tables, None, *NO_PARAMETERS))[0]


def _eager(options: Any, backend: str, *tensors: Any) -> Tensors:
    """The bits of unfused code. No kernel sums in torch's order, so torch keeps every sum."""
    call = plans.describe(ROPE, options, tensors)
    options, inputs = with_token_tables(call, tensors, eager=True)
    if any(piece.norm or piece.shared for piece in call.spec.pieces):
        steps = _LoneRotations(plans.describe(ROPE, options, inputs), backend)
        return composition.compose(steps, *inputs)
    return run(ROPE, options, backend, inputs)


def _saves(options: Options, needs: tuple[bool, ...]) -> tuple[int, ...]:
    """The heads are kept only if a norm or a learned table needs them."""
    normalized = options.q_norm.kind != "none" or options.k_norm.kind != "none"
    if normalized or needs[COS] or needs[SIN]:
        return tuple(range(len(INPUTS)))
    return COS, SIN, POSITIONS


def _backward(
    options: Options, backend: str, saved: Sequence[Any], needs: Sequence[bool], grads: Tensors
) -> list[Tensor | None]:
    found: list[Tensor | None] = [None] * len(INPUTS)
    tensors = (*saved, *grads, None, None, None)[: len(BACKWARD_INPUTS)]
    if True in needs[:COS] or True in needs[Q_WEIGHT:]:
        results = list(run(ROPE_BACKWARD, options, backend, tensors))
        for index in range(len(INPUTS) - 1, POSITIONS, -1):
            if saved[index] is not None:
                found[index] = results.pop()
        found[: len(results)] = results
    if needs[COS] or needs[SIN]:
        learned = [index for index in (COS, SIN) if needs[index]]
        lone = len(grads) == 1 and options.region.kind == "heads" and options.q_norm.kind == "none"
        if lone and is_plain(options, saved):
            sums = table_grads(options, backend, tensors, needs[COS], needs[SIN])
        else:
            sums = _differentiate_reference(ROPE, options, saved, learned, grads)
        for index, total in zip(learned, sums, strict=True):
            found[index] = total
    return found


def is_plain(options: Any, tensors: Sequence[Any]) -> bool:
    """Whether the tables are cos and sin, with an entry a channel, to be used as they stand."""
    rotation = options[0]
    unscaled = rotation.cos_scale == rotation.sin_scale == 1.0
    return (
        unscaled
        and not rotation.per_pair
        and tensors[SIN] is not None
        and tensors[POSITIONS] is None
    )


def table_grads(
    options: Options, backend: str, tensors: Sequence[Any], cos: bool, sin: bool
) -> Tensors:
    """The wanted ones of dcos and dsin, for a lone rotation by plain tables."""
    # Only torch's own sums add up in torch's order.
    backend = "torch" if options.rotation.eager else backend
    return run(TABLE_GRADS, (options, cos, sin), backend, tensors)


def _table_grads_backward(
    options: TableGradOptions, _: str, saved: Sequence[Any], needs: Sequence[bool], grads: Tensors
) -> list[Tensor | None]:
    """The sums depend on x and on its gradient, and not on the tables."""
    wanted = [index for index in (0, GRAD) if needs[index]]
    sums = _differentiate_reference(TABLE_GRADS, options, saved, wanted, grads) if wanted else ()
    found = dict(zip(wanted, sums, strict=True))
    return [found.get(index) for index in range(len(BACKWARD_INPUTS))]


def _differentiate_reference(
    operation: Operation, options: Any, saved: Sequence[Any], wanted: Sequence[int], grads: Tensors
) -> Tensors:
    create_graph, inputs = torch.is_grad_enabled(), list(saved)
    with torch.enable_grad():
        for index in wanted:  # An alias, so that a tensor which is passed twice counts once each.
            inputs[index] = inputs[index].view_as(inputs[index])
        outputs = plain_formula(operation, options, inputs)
    reached = [index for index, y in enumerate(outputs) if y.requires_grad]
    return torch.autograd.grad(
        [outputs[i] for i in reached],
        [inputs[i] for i in wanted],
        [grads[i] for i in reached],
        create_graph=create_graph,
    )


ROPE = register(
    Operation(
        "rope",
        "rope",
        INPUTS,
        Options,
        describe,
        composition.reference,
        backward=_backward,
        saves=_saves,
        eager=_eager,
    )
)
ROPE_BACKWARD = register(
    Operation("rope_backward", "rope", BACKWARD_INPUTS, Options, describe, composition.reference)
)
TABLE_GRADS = register(
    Operation(
        "table_grads",
        "rope",
        BACKWARD_INPUTS,
        TableGradOptions,
        describe_table_grads,
        reference.table_grads,
        backward=_table_grads_backward,
        saves=lambda *_: (0, COS, SIN, GRAD),
        optional=True,
    )
)
