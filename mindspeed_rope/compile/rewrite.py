"""Walk a graph, and replace every match that can be proved safe."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.pattern_matcher import PatternExpr, is_match
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from . import nodes
from .patterns import PATTERNS, Pattern
from .site import Memory, Mismatch, Site, Unfit
from .terms import Call

logger = logging.getLogger("mindspeed_rope.compile")

# Bodies that may call any operator. Others, such as FlexAttention's, become one kernel.
_OPEN_BODIES = ("tag_activation_checkpoint", "invoke_subgraph", "cond")

_FORMS = [(pattern, form) for pattern in PATTERNS for form in pattern.forms]


def rewrite(module: GraphModule, switches: dict[str, bool]) -> Counter[str]:
    """Rewrite Dynamo's graph in place, and count the rewrites by pattern."""
    counts: Counter[str] = Counter()
    graph = module.graph
    if torch.autograd.forward_ad._current_level >= 0 or any(map(nodes.bars_rewriting, graph.nodes)):
        logger.info("mindspeed_rope: left a graph with torch.func or an in-place change of shape")
        return counts
    for body in _bodies(module):
        counts += rewrite(body, switches)
    memory = Memory(graph)
    for node in list(graph.nodes):
        if not node._erased and (fused := _rewrite_at(node, memory, switches)):
            counts[fused] += 1
    if counts:
        graph.lint()
        module.recompile()
    return counts


def _bodies(module: GraphModule) -> Iterator[GraphModule]:
    users: dict[str, set[str]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        names = (getattr(user.target, "__name__", "") for user in node.users)
        users.setdefault(node.target, set()).update(names)
    for target, body in module.named_children():
        if isinstance(body, GraphModule) and users.get(target, {""}).issubset(_OPEN_BODIES):
            yield body


def _rewrite_at(node: Node, memory: Memory, switches: dict[str, bool]) -> str | None:
    """The name of the pattern that ended at this node, if it was replaced."""
    result = nodes.source(node) if nodes.name(node) == "setitem" else node
    fake = nodes.value(result)
    if not (nodes.name(node) and nodes.is_float(result)) or nodes.known_same(fake.numel(), 0):
        return None
    with _on_fakes(fake.fake_mode):
        for pattern, form in _FORMS:
            try:
                if _fuse_first(node, pattern, form, memory, switches.get(pattern.name)):
                    return pattern.name
            except (Unfit, GuardOnDataDependentSymNode) as error:
                why = error if isinstance(error, Unfit) else "a size depends on data"
                logger.info("mindspeed_rope: left %s at %s: %s", pattern.name, _place(node), why)
    return None


def _fuse_first(
    node: Node, pattern: Pattern, form: Call, memory: Memory, switch: bool | None
) -> bool:
    """Try each order of the form's operands, and say whether one was replaced."""
    refusal = None
    for expression in _expressions(form) if form.read(node) else ():
        match = expression.match(node)
        if not is_match(match):
            continue
        try:
            site = Site(match, node, memory, forced=bool(switch))
            device = nodes.value(site.result).device.type
            if not (device in pattern.devices if switch is None else switch):
                raise Unfit(f"the pattern is off on {device}")
            pattern.forms[form](site)
            return True
        except Mismatch:
            pass
        except Unfit as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return False


@functools.cache
def _expressions(form: Call) -> list[PatternExpr]:
    return list(form.expressions())


@contextlib.contextmanager
def _on_fakes(mode: Any) -> Iterator[None]:
    with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
        yield


def _place(node: Node) -> str:
    frames = [line for line in (node.stack_trace or "").splitlines() if 'File "' in line]
    return frames[-1].strip() if frames else node.name
