"""One match: what must hold before it is replaced, and the replacement itself."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import Match
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..runtime.settings import current
from . import nodes, terms, views
from .context import Context
from .nodes import name, source, value
from .splice import Replacement

logger = logging.getLogger("mindspeed_rope.compile")

FUSING_DEVICES = ("cuda",)
"""Where Inductor fuses a formula into its neighbours at the speed of memory. An operator of ours
between them would add a pass over the tensor, which a faster kernel does not make up for."""

_REPEATABLE = ("cos", "sin")


class Mismatch(Exception):
    """The operands are not related as the formula needs."""


class Unfit(Exception):
    """The formula is there, but it stays as it is. The message says why."""


@contextlib.contextmanager
def attempt(pattern: str, node: Node) -> Iterator[None]:
    """Leave the block if a match cannot be replaced, and log the reason."""
    try:
        yield
    except Mismatch:
        pass
    except (Unfit, GuardOnDataDependentSymNode) as error:
        why = error if isinstance(error, Unfit) else "a size depends on data"
        frames = [line for line in (node.stack_trace or "").splitlines() if 'File "' in line]
        place = frames[-1].strip() if frames else node.name
        logger.info("mindspeed_rope: left %s at %s: %s", pattern, place, why)


class Site:
    """A match that ends at `anchor`.

    The replacement reads its inputs at the anchor, and the original code read them earlier. So
    only nodes after the `horizon`, the last one that may have had an effect, can be passed over.
    """

    def __init__(self, match: Match, anchor: Node, context: Context) -> None:
        self.anchor, self.context = anchor, context
        self.nodes = set(match.nodes)
        self.effects = context.effects - self.nodes
        self.horizon = max((node for node in self.effects if node < anchor), default=None)
        self.leaves: dict[str, Any] = {}
        self.uses: dict[str, tuple[Any, ...]] = {}
        """For each label, what stands in each of its places. These all compute the same thing."""
        self.patterns: tuple[str, ...] = ()
        self._bind(match)

    def _bind(self, match: Match) -> None:
        for label, found in match.args:
            if self.identity(self.leaves.setdefault(label, found)) != self.identity(found):
                raise Mismatch
            self.uses = self.uses | {label: (*self.uses.get(label, ()), found)}

    def extended(self, term: terms.Call, node: Node) -> Iterator[Site]:
        """Copies of the site that also hold a match of `term`, of which `node` is any cast."""
        casts = []
        while nodes.is_cast(node):
            casts.append(node)
            node = source(node)
        for match in terms.matches(term, node):
            wider = copy.copy(self)
            wider.nodes, wider.leaves = {*self.nodes, *casts, *match.nodes}, dict(self.leaves)
            try:
                wider._bind(match)
            except Mismatch:
                continue
            yield wider

    def claim(self, pattern: str) -> None:
        """Count the replacement for this pattern, which must be on."""
        default = self.device in self.context.devices[pattern]
        if not self.context.switches.get(pattern, default):
            raise Unfit(f"the pattern is off on {self.device}")
        self.patterns += (pattern,)

    @property
    def forced(self) -> bool:
        """The user wants the replacement even where it may be slower."""
        return all(self.context.switches.get(pattern) for pattern in self.patterns)

    @property
    def result(self) -> Node:
        """The node whose value is to be replaced."""
        return terms.result_of(self.anchor)

    @property
    def device(self) -> str:
        return value(self.result).device.type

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

    def follow(self, step: Callable[[Node], bool] = views.keeps_all) -> tuple[torch.dtype, Node]:
        """The dtype in which the result is first used, and the node that holds it so.

        That is after any `step`s and the first cast that rounds, if nothing else reads it.
        """
        node, dtype = self.result, value(self.result).dtype
        while value(node).dtype == dtype and (user := self.next_use(node)):
            if source(user) is not node or not (nodes.is_cast(user) or step(user)):
                break
            if value(user).dtype != dtype and not nodes.is_rounding(user):
                break
            node = user
        return value(node).dtype, node

    def next_use(self, node: Node) -> Node | None:
        """The only reader of a node, if nothing with an effect comes between the anchor and it."""
        # `other.type_as(node)` reads no numbers, but would see a narrowed dtype.
        lenders = (u for u in node.users if name(u) == "type_as" or name(u) in nodes.BUFFERS)
        readers = {*nodes.readers(node), *lenders}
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

    def require_alone(self, streams: Sequence[Node], everywhere: bool = False) -> None:
        """Raise if Inductor could fuse the formula with a neighbour, on a device where that wins.

        `streams` are the inputs of full size, which the kernel must find in memory.
        """
        if self.forced or not (everywhere or self.device in FUSING_DEVICES):
            return
        dtype, last = self.follow()
        neighbours = [*map(self.context.fusible_producer, streams)]
        neighbours.append(self.context.fusible_consumer(self.result, last, self.nodes))
        if neighbour := next(filter(None, neighbours), None):
            raise Unfit(f"Inductor can fuse it with {neighbour.name}")
        if any(value(stream).dtype != dtype for stream in streams):
            raise Unfit("Inductor can fuse it with a change of dtype")

    def _check(self, results: dict[Node, torch.dtype]) -> None:
        """Raise unless the matched nodes can give way to one operation with these results."""
        for node in self.nodes:
            others = [user for user in nodes.readers(node) if user not in self.nodes]
            if others and (node not in results or min(others) < self.anchor):
                raise Unfit(f"its intermediate {node.name} is used elsewhere")
            rounded = nodes.is_rounding(node)
            if rounded and not all(nodes.holds(value(node).dtype, t) for t in results.values()):
                raise Unfit(f"its intermediate {node.name} is rounded to a narrower dtype")
            annotated = node.meta.get("custom") != self.anchor.meta.get("custom")
            if annotated or not self.is_recent(node):
                raise Unfit("an in-place operation or a change of mode comes in the middle")

    def replace(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Node | None],
        earlier: Sequence[Node] = (),
    ) -> None:
        """Put the tensors of `function(*inputs)` in place of the `earlier` nodes and the result.

        They must have those nodes' shapes and strides. The last has the dtype from `follow`.
        """
        result, (dtype, last) = self.result, self.follow()
        results = {node: value(node).dtype for node in earlier} | {result: dtype}
        self._check(results)
        replacement = Replacement(function, inputs, trains=value(result).requires_grad)
        # The torch back end runs op by op, which is slower than the code being replaced.
        if current().backend == "auto" and not (self.forced or replacement.has_kernels()):
            raise Unfit("no kernel serves this dtype and size")
        for node, new in zip(results, replacement.results, strict=True):
            old = value(node)
            fits = (new.dtype, new.device) == (results[node], old.device)
            fits = fits and nodes.same_shape(new.shape, old.shape)
            if not (fits and views.has_strides(new, old.stride())):
                raise Unfit("the kernel cannot give its result the same layout")

        # The views and the cast that follow stay, and that cast now has nothing to do.
        with torch.enable_grad():
            while last is not result:
                last.meta["example_value"] = value(last).to(dtype)
                last = source(last)
            for node, fused in zip(results, replacement.insert(self), strict=True):
                fused.meta["example_value"] = value(node).to(results[node])
                node.replace_all_uses_with(fused, lambda user: user > self.anchor)
        for node in sorted({*self.nodes, result}, reverse=True):
            if not node.users:
                self.context.effects.discard(node)
                node.graph.erase_node(node)
        self.context.replaced |= {*self.nodes, result}
        self.context.counts.update(self.patterns)
