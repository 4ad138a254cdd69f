"""One match: what must hold before it is replaced, and the replacement itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import Match
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from ..runtime import plans
from ..runtime.operation import Operation
from ..runtime.settings import current
from . import nodes, views
from .nodes import name, source, value

_REPEATABLE = ("cos", "sin")
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Mismatch(Exception):
    """The operands are not related as the formula needs."""


class Unfit(Exception):
    """The formula is there, but it stays as it is. The message says why."""


class Memory:
    """What the sites of one graph share."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self.effects = {node for node in graph.nodes if not nodes.is_pure(node)}
        self.prepared: dict[Hashable, Node] = {}


class Site:
    """A match that ends at `anchor`.

    The replacement reads its inputs at the anchor, and the original code read them earlier. So
    only nodes after the `horizon`, the last one that may have had an effect, can be passed over.
    """

    def __init__(self, match: Match, anchor: Node, memory: Memory, forced: bool) -> None:
        self.anchor, self.memory, self.forced = anchor, memory, forced
        self.nodes = set(match.nodes)
        self.effects = memory.effects - self.nodes
        self.horizon = max((node for node in self.effects if node < anchor), default=None)
        self.leaves: dict[str, Any] = {}
        for label, found in match.args:
            if self.identity(self.leaves.setdefault(label, found)) != self.identity(found):
                raise Mismatch

    @property
    def result(self) -> Node:
        """The node whose value is to be replaced."""
        return source(self.anchor) if name(self.anchor) == "setitem" else self.anchor

    def is_recent(self, node: Node) -> bool:
        return self.horizon is None or node > self.horizon

    def ancestry(self, node: Node) -> list[Node]:
        """The node, then each node from which it comes by views and exact casts alone."""
        chain = [node]
        while (views.is_view(node) or nodes.is_exact_cast(node)) and self._can_skip(node):
            node = source(node)
            chain.append(node)
        return chain

    def uncast(self, node: Any) -> Any:
        while nodes.is_exact_cast(node) and self._can_skip(node):
            node = source(node)
        return node

    def _can_skip(self, node: Node) -> bool:
        # A user with an effect may be a hook, which must still see this node's gradient.
        return self.is_recent(node) and self.effects.isdisjoint(node.users)

    def identity(self, argument: Any) -> Hashable:
        """Equal for nodes that compute the same thing, as `cos[..., ::2]` written twice does."""
        node = self.uncast(argument)
        if not isinstance(node, Node):
            return repr(node)
        repeatable = views.is_view(node) or nodes.is_cast(node) or name(node) in _REPEATABLE
        if not (repeatable and self._can_skip(node)):
            return node
        rest = repr((node.args[1:], node.kwargs)), getattr(value(node), "dtype", None)
        return name(node), self.identity(source(node)), rest

    def follow(self) -> tuple[torch.dtype, Node]:
        """The dtype in which the result is first used, and the node that holds it so.

        That is after any reshapes and the first cast that rounds, if nothing else reads it.
        """
        node, dtype = self.result, value(self.result).dtype
        while value(node).dtype == dtype and (user := self.next_use(node)):
            if source(user) is not node or not (nodes.is_cast(user) or views.keeps_order(user)):
                break
            if value(user).dtype != dtype and not nodes.is_rounding(user):
                break
            node = user
        return value(node).dtype, node

    def next_use(self, node: Node) -> Node | None:
        """The only reader of a node, if nothing with an effect comes between the anchor and it."""
        # `other.type_as(node)` reads no numbers, but would see a narrowed dtype.
        readers = {*nodes.readers(node), *(u for u in node.users if name(u) == "type_as")}
        users = [user for user in readers if user not in self.nodes]
        if len(users) != 1 or any(self.anchor < node <= users[0] for node in self.effects):
            return None
        return users[0]

    def absorb(self, last: Node, user: Node) -> None:
        """Extend the match over the steps up to `last`, and over its `user`."""
        while last is not self.result:
            self.nodes.add(last)
            last = source(last)
        self.nodes |= {last, user}
        self.anchor = user

    def require_kernel(self, operation: Operation, options: Any, tensors: Sequence[Any]) -> None:
        """The torch back end runs op by op, which is slower than the code being replaced."""
        if current().backend != "auto" or self.forced:
            return
        if not plans.has_kernel(operation, options, tensors):
            raise Unfit("no kernel serves this dtype and size")

    def check(self, dtype: torch.dtype) -> None:
        """Raise unless the matched nodes can give way to one operation with a result in `dtype`."""
        for node in self.nodes:
            if node is not self.anchor and not self.nodes.issuperset(nodes.readers(node)):
                raise Unfit(f"its intermediate {node.name} is used elsewhere")
            if nodes.is_rounding(node) and not nodes.holds(value(node).dtype, dtype):
                raise Unfit(f"its intermediate {node.name} is rounded to a narrower dtype")
            if not self.is_recent(node) or node.meta.get("custom") != self.anchor.meta.get(
                "custom"
            ):
                raise Unfit("an in-place operation or a change of mode comes in the middle")

    def replace(self, function: Callable[..., Tensor], inputs: Sequence[Node | None]) -> None:
        """Put `function(*inputs)` in the result's place.

        It must have the result's shape and strides. It may have the dtype from `follow`.
        """
        result, (dtype, last) = self.result, self.follow()
        self.check(dtype)
        present = [node for node in inputs if node is not None]

        def with_gaps(*tensors: Tensor) -> Tensor:
            given = iter(tensors)
            return function(*(node and next(given) for node in inputs))

        with torch.set_grad_enabled(value(result).requires_grad):
            fakes = [value(n).detach().requires_grad_(value(n).requires_grad) for n in present]
            traced = make_fx(with_gaps, pre_dispatch=True)(*fakes).graph
        traced.eliminate_dead_code()
        new, old = source(traced.output_node()).meta["val"], value(result)
        fits = (new.dtype, new.device) == (dtype, old.device) and nodes.same_shape(
            new.shape, old.shape
        )
        if not (fits and views.has_strides(new, old.stride())):
            raise Unfit("the kernel cannot give its result the same layout")

        # The reshapes and the cast that follow stay, and that cast now has nothing to do.
        fused = self._inline(traced, present)
        with torch.enable_grad():
            fused.meta["example_value"] = old.to(dtype)
            while last is not result:
                last.meta["example_value"] = value(last).to(dtype)
                last = source(last)
        result.replace_all_uses_with(fused, lambda user: user > self.anchor)
        self._erase()

    def _inline(self, traced: torch.fx.Graph, inputs: list[Node]) -> Node:
        """Copy a graph in before the anchor. Sites share the steps that prepare their tables."""
        graph, prepared = self.anchor.graph, self.memory.prepared
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        keys: dict[Node, Hashable] = {
            node: (self.identity(given), value(given).dtype) for node, given in copies.items()
        }
        for node in traced.nodes:
            if node.op != "call_function":
                continue
            key: Any = None
            ours = getattr(node.target, "namespace", None) == "mindspeed_rope"
            if not ours and all(used in keys for used in node.all_input_nodes):
                spelling = repr(map_arg((node.args, node.kwargs), node.all_input_nodes.index))
                key = keys[node] = node.target, spelling, *map(keys.get, node.all_input_nodes)
            known = prepared.get(key)
            if known and self.is_recent(known) and known < self.anchor:
                copies[node] = known
                continue
            with graph.inserting_before(self.anchor):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {k: self.anchor.meta[k] for k in _PROVENANCE if k in self.anchor.meta}
            copy.meta["example_value"] = node.meta["val"]
            if key:
                prepared[key] = copy
        return copies[source(traced.output_node())]

    def _erase(self) -> None:
        for node in sorted(self.nodes, reverse=True):
            if not node.users:
                self.memory.effects.discard(node)
                node.graph.erase_node(node)
