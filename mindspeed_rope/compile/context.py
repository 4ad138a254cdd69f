"""What the sites of one graph share: the switches, and what is known of effects and aliases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from torch.fx import Graph, Node

from . import nodes, views
from .nodes import name, source, value

# Inductor calls a library for these, so their operands and results pass through memory anyway.
_LIBRARY_CALLS = {
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
}


class Context:
    def __init__(
        self, graph: Graph, switches: Mapping[str, bool], devices: Mapping[str, Sequence[str]]
    ) -> None:
        self.switches, self.devices = switches, devices
        self.counts: Counter[str] = Counter()
        self.effects = {node for node in graph.nodes if not nodes.is_pure(node)}
        self.inserted: set[Node] = set()
        self.replaced: set[Node] = set()
        """Some of these stay in the graph, since other nodes read their shapes or dtypes."""
        self.prepared: dict[Hashable, Node] = {}
        """Inserted nodes by what they compute, so that sites prepare a table once."""
        self.saved: list[tuple[Node, int]] = []
        """Each of our operators, with the index of each argument that its backward pass reads."""

    def copy_overwritten_inputs(self) -> None:
        """Let our operators save a copy of any input that is written to later.

        The code that they replace may have saved a cast of it, or nothing, and so allowed the
        write. Inductor drops a copy that it does not need.
        """
        for operator, index in self.saved:
            writes = [t for node in self.effects if node > operator for t in nodes.written(node)]
            given = operator.args[index]
            assert isinstance(given, Node)
            if writes and not nodes.storages(_aliases(given)).isdisjoint(nodes.storages(writes)):
                with operator.graph.inserting_before(operator):
                    copy = operator.graph.call_method("clone", (given,))
                copy.meta = given.meta | {"example_value": value(given).clone()}
                copy.meta |= nodes.provenance(operator)
                operator.update_arg(index, copy)

    def fusible_producer(self, node: Node) -> Node | None:
        """The operation that computes this tensor, if Inductor generates code for it."""
        while node not in self.inserted and _is_alias(node):
            node = source(node)
        return None if self._is_opaque(node) else node

    def fusible_consumer(self, node: Node, absorbed: Node, site: set[Node]) -> Node | None:
        """An operation outside `site` that reads this tensor, and that Inductor generates code for.

        `absorbed` is the last step that follows a result, which may be a cast that we make.
        """
        for user in sorted(set(nodes.readers(node)) - site):
            passes = _is_alias(user) or (user is absorbed and nodes.is_rounding(user))
            if user not in self.inserted and passes and source(user) is node:
                if found := self.fusible_consumer(user, absorbed, site):
                    return found
            elif not self._is_opaque(user):
                return user
        return None

    def _is_opaque(self, node: Node) -> bool:
        if node.op in ("placeholder", "get_attr", "output") or node in self.inserted:
            return True
        return name(node) in _LIBRARY_CALLS or nodes.is_custom_operator(node)


def _is_alias(node: Node) -> bool:
    """Whether the node only passes on the memory of its first argument."""
    if not isinstance(source(node), Node) or not nodes.is_pure(node):
        return False
    return not nodes.storages([node]).isdisjoint(nodes.storages([source(node)]))


def _aliases(start: Node) -> set[Node]:
    """The nodes that may share this one's memory.

    Fake values alone do not tell, since a cast that followed a replaced result no longer copies.
    """

    def may_alias(node: Node) -> bool:
        same_dtype = nodes.is_cast(node) and value(node).dtype == value(source(node)).dtype
        return same_dtype or views.is_view(node) or _is_alias(node)

    found, pending = set(), [start]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [user for user in node.users if source(user) is node and may_alias(user)]
            pending += [source(node)] if may_alias(node) else []
    return found
