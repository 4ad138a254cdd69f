"""Give a query's rotation and its key's one launch, which halves the cost of calling them."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ..ops.rope.operations import ROPE
from ..ops.rope.spec import COS, Q_WEIGHT, SIN
from ..runtime.options import flatten
from . import nodes, views
from .context import Context
from .nodes import known_same, value
from .splice import OPERATIONS, arguments


def pair_rotations(context: Context) -> None:
    """Only in inference: joined, a key that gets no gradient would give its weights zeros."""
    training = {operator for operator, _ in context.saved}
    query = None
    for node in sorted(n for n in context.inserted if OPERATIONS.get(n.target) is ROPE):
        if node in training:
            query = None
        elif query and _fit_together(query, node) and _move_inputs_up(node, query, context):
            _join(query, node)
            query = None
        else:
            query = node


def _fit_together(query: Node, key: Node) -> bool:
    """Whether two calls differ in nothing but their inputs, weights and numbers of heads."""
    (ours, options), (theirs, key_options) = arguments(ROPE, query), arguments(ROPE, key)
    q, k, tables = value(ours[0]), value(theirs[0]), ours[COS : SIN + 1]
    if (options, tables, q.dtype, q.dim()) != (
        key_options,
        theirs[COS : SIN + 1],
        k.dtype,
        k.dim(),
    ):
        return False
    differing = [a for a in range(-q.dim(), 0) if not known_same(q.shape[a], k.shape[a])]
    if len(differing) != 1:
        return not differing
    (axis,) = differing
    fixed = isinstance(q.shape[axis], int) and isinstance(k.shape[axis], int)
    shared = all(known_same(value(table).shape[axis], 1) for table in tables)
    return fixed and shared and -q.dim() < axis < -1 and options.region.head_axis in (0, axis)


def _move_inputs_up(key: Node, query: Node, context: Context) -> bool:
    """Put the views and casts that `key` reads before `query`, unless it needs anything more."""
    annotated = key.meta.get("custom") != query.meta.get("custom")
    if annotated or any(query < node < key for node in context.effects):
        return False
    later, pending = set(), key.all_input_nodes
    while pending:
        if (node := pending.pop()) >= query and node not in later:
            prepares = node in context.inserted and node.target not in OPERATIONS
            if not (prepares or views.is_view(node) or nodes.is_cast(node)):
                return False
            later.add(node)
            pending += node.all_input_nodes
    for node in sorted(later):
        query.prepend(node)
    return True


def _join(query: Node, key: Node) -> None:
    (ours, options), (theirs, _) = arguments(ROPE, query), arguments(ROPE, key)
    weights = slice(Q_WEIGHT, Q_WEIGHT + 2)
    tensors: Any = ours[0], theirs[0], *ours[2:Q_WEIGHT], *ours[weights], *theirs[weights]
    backend = query.args[len(tensors)]
    query.args = *tensors, backend, *flatten(options._replace(k_norm=options.q_norm))
    query.meta["example_value"] = [*value(query), *value(key)]
    for user in list(key.users):
        user.args = query, 1
    key.graph.erase_node(key)
