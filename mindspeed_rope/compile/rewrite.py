"""Walk a graph, and replace every match that can be proved safe."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node

from . import nodes, terms
from .context import Context
from .pairing import pair_rotations
from .patterns import PATTERNS, Pattern
from .site import Mismatch, Site, Unfit, attempt

logger = logging.getLogger("mindspeed_rope.compile")

# Bodies that may call any operator. Others, such as FlexAttention's, become one kernel.
_OPEN_BODIES = ("tag_activation_checkpoint", "invoke_subgraph", "cond")

_FORMS = [(pattern, form) for pattern in PATTERNS for form in pattern.forms]
_DEVICES = {pattern.name: pattern.devices for pattern in PATTERNS}


def rewrite(module: GraphModule, switches: dict[str, bool]) -> Counter[str]:
    """Rewrite Dynamo's graph in place, and count the rewrites by pattern."""
    counts: Counter[str] = Counter()
    graph = module.graph
    if torch.autograd.forward_ad._current_level >= 0 or any(map(nodes.bars_rewriting, graph.nodes)):
        logger.info("mindspeed_rope: left a graph with torch.func or an in-place change of shape")
        return counts
    for body in _bodies(module):
        counts += rewrite(body, switches)
    results = [node for node in graph.nodes if nodes.name(node) and _has_elements(node)]
    if results:
        context = Context(graph, switches, _DEVICES)
        with _on_fakes(nodes.value(terms.result_of(results[0])).fake_mode):
            # A formula has the whole graph before the next, so that none takes a part of a larger.
            for (pattern, form), node in itertools.product(_FORMS, results):
                if node not in context.replaced and form.read(node):
                    with attempt(pattern.name, node):
                        _fuse_first(node, pattern, form, context)
            pair_rotations(context)
            context.copy_overwritten_inputs()
        counts += context.counts
    if counts:
        graph.lint()
        module.recompile()
    return counts


def _has_elements(node: Node) -> bool:
    result = terms.result_of(node)
    return nodes.is_float(result) and not nodes.known_same(nodes.value(result).numel(), 0)


def _bodies(module: GraphModule) -> Iterator[GraphModule]:
    users: dict[str, set[str]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        names = (getattr(user.target, "__name__", "") for user in node.users)
        users.setdefault(node.target, set()).update(names)
    for target, body in module.named_children():
        if isinstance(body, GraphModule) and users.get(target, {""}).issubset(_OPEN_BODIES):
            yield body


def _fuse_first(node: Node, pattern: Pattern, form: terms.Call, context: Context) -> None:
    """Replace the first order of the form's operands that is fit, or raise the first refusal."""
    refusal = None
    for match in terms.matches(form, node):
        try:
            return pattern.forms[form](Site(match, node, context), pattern.name)
        except Mismatch:
            pass
        except Unfit as error:
            refusal = refusal or error
    if refusal:
        raise refusal


@contextlib.contextmanager
def _on_fakes(mode: Any) -> Iterator[None]:
    with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
        yield
