"""Trace a replacement, and copy it into Dynamo's graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from ..ops.norm.operations import NORM
from ..ops.rope.operations import ROPE
from ..runtime import plans
from ..runtime.operation import Operation
from ..runtime.options import named
from . import nodes
from .nodes import source, value

if TYPE_CHECKING:
    from .site import Site

OPERATIONS: dict[Any, Operation] = {
    getattr(torch.ops.mindspeed_rope, operation.name).default: operation
    for operation in (ROPE, NORM)
}


class Replacement:
    """The graph of `function(*inputs)`, which gives a tuple. An input may be None."""

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Node | None], trains: bool
    ) -> None:
        self.inputs, self.trains = [node for node in inputs if node is not None], trains

        def with_gaps(*tensors: Tensor) -> Sequence[Tensor]:
            given = iter(tensors)
            return function(*(node and next(given) for node in inputs))

        with torch.set_grad_enabled(trains):
            fakes = [value(n).detach().requires_grad_(value(n).requires_grad) for n in self.inputs]
            self.graph: Graph = make_fx(with_gaps, pre_dispatch=True)(*fakes).graph
        self.graph.eliminate_dead_code()

    @property
    def results(self) -> list[Tensor]:
        return [node.meta["val"] for node in source(self.graph.output_node())]

    def has_kernels(self) -> bool:
        for node in self.graph.nodes:
            if operation := OPERATIONS.get(node.target):
                tensors, options = arguments(operation, node)
                if not plans.has_kernel(operation, options, [t and t.meta["val"] for t in tensors]):
                    return False
        return True

    def insert(self, site: Site) -> list[Node]:
        """Copy the graph in before the site's anchor, and return the nodes of its results."""
        graph, context = site.anchor.graph, site.context
        copies = dict(zip(self.graph.find_nodes(op="placeholder"), self.inputs, strict=True))
        keys: dict[Node, Hashable] = {
            node: (site.identity(given), value(given).dtype) for node, given in copies.items()
        }
        learned = {node for node, given in copies.items() if value(given).requires_grad}
        for node in self.graph.nodes:
            if node.op != "call_function":
                continue
            if not learned.isdisjoint(node.all_input_nodes) and torch.is_tensor(node.meta["val"]):
                learned.add(node)
            key: Any = None
            operation = OPERATIONS.get(node.target)
            if not operation and all(used in keys for used in node.all_input_nodes):
                spelling = repr(map_arg((node.args, node.kwargs), node.all_input_nodes.index))
                key = keys[node] = node.target, spelling, *map(keys.get, node.all_input_nodes)
            known = context.prepared.get(key)
            if known and site.is_recent(known) and known < site.anchor:
                copies[node] = known
                continue
            with graph.inserting_before(site.anchor):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = nodes.provenance(site.anchor) | {"example_value": node.meta["val"]}
            context.inserted.add(copy)
            if key:
                context.prepared[key] = copy
            if operation and operation.saves and self.trains:
                tensors, options = arguments(operation, node)
                saved = operation.saves(options, tuple(t in learned for t in tensors))
                context.saved += [(copy, index) for index in saved if tensors[index]]
        return [copies[node] for node in source(self.graph.output_node())]


def arguments(operation: Operation, node: Node) -> tuple[Sequence[Any], Any]:
    """The tensors and the options in a call of an operation's operator."""
    count = len(operation.inputs)
    return node.args[:count], named(operation.options, node.args[count + 1 :])
