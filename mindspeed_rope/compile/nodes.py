"""Read Dynamo's graph, where one operation has many spellings and anything may have effects."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.node import map_aggregate

Size = int | torch.SymInt

_NAMESPACES = (torch, torch.nn.functional, torch.Tensor, operator, math)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SYNONYMS = {
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
}
_COPIES = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
BUFFERS = {"empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"}
# Functions that write to an argument, and whose names do not end in "_".
_ASSIGNMENTS = {
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")),
    *(f"i{name}" for name in ("and", "or", "xor", "lshift", "rshift", "concat")),
    "setitem",
}
_WRITERS = _ASSIGNMENTS | {
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "instance_norm"),
    *("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
    *("fused_moving_avg_obs_fake_quant", "module_load"),
}
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


def value(argument: Any) -> Any:
    """The fake value of a node. Anything else is its own value."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_plain(argument: Any) -> bool:
    """Whether this is a dense tensor of no subclass."""
    found = value(argument)
    return type(found) is FakeTensor and found.layout == torch.strided and not found.is_nested


def is_float(argument: Any) -> bool:
    return is_plain(argument) and value(argument).dtype in _FLOATS


def name(node: Any) -> str:
    """The name that torch's function, the method and the operator share; "" for other code."""
    if not isinstance(node, Node):
        return ""
    found = ""
    if node.op == "call_method" and isinstance(value(node.args[0]), Tensor):
        found = str(node.target)
    elif node.op == "call_function":
        found = getattr(node.target, "__name__", "")
        if node.target is getattr or _is_einops(node.target):
            return found
        if not any(getattr(space, found, None) is node.target for space in _NAMESPACES):
            return ""
    return _SYNONYMS.get(found, found)


def _is_einops(target: Any) -> bool:
    return getattr(target, "__module__", None) == "einops.einops"


def arguments(node: Node, *required: str, **optional: Any) -> list[Any] | None:
    """The node's arguments in this order, or None if it has others, such as `alpha` or `out`."""
    names = [*required, *optional]
    given = {"dim" if key == "axis" else key: found for key, found in node.kwargs.items()}
    bound = optional | dict(zip(names, node.args, strict=False)) | given
    if len(node.args) > len(names) or bound.keys() != set(names):
        return None
    return [bound[key] for key in names]


def source(node: Node) -> Any:
    return node.args[0] if node.args else None


def is_cast(node: Any) -> bool:
    """Whether the node changes at most the float dtype and the layout of its first argument."""
    if name(node) not in _COPIES or not (is_float(node) and is_float(source(node))):
        return False
    return value(node).device == value(source(node)).device


def is_exact_cast(node: Any) -> bool:
    return is_cast(node) and holds(value(node).dtype, value(source(node)).dtype)


def is_rounding(node: Any) -> bool:
    return is_cast(node) and not is_exact_cast(node)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every number of one dtype is a number of the other."""
    return torch.promote_types(wide, narrow) == wide


def readers(node: Node) -> list[Node]:
    """The users that need the node's numbers, not just its shape or dtype."""
    return [user for user in node.users if not _reads_only_metadata(user, node)]


def _reads_only_metadata(user: Node, node: Node) -> bool:
    if name(user) in ("type_as", "view_as", "reshape_as", "expand_as"):
        return source(user) is not node
    if name(user) in BUFFERS:
        return is_pure(user)
    if name(user) == "getattr":
        return str(user.args[1]) == "shape"
    return name(user) in ("size", "numel") or user.target is torch.ops.aten.sym_size.int


def is_pure(node: Node) -> bool:
    """Whether the node is known to write no tensor, add no hook and switch no mode."""
    if node.op in ("placeholder", "get_attr", "output"):
        return True
    if isinstance(node.target, torch._ops.OpOverload):
        schema = node.target._schema
        writes = schema.is_mutable or schema.name.partition("::")[2] in _WRITERS
        return bool(schema.returns) and not writes
    called = name(node)
    if not called or called in _WRITERS or "_" in (called[0], called[-1]):
        return False
    given = dict(node.kwargs)
    if inspect.isfunction(node.target):
        given.update(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    if any(given.get(key) not in (None, False) for key in ("out", "inplace", "max_norm")):
        return False
    return isinstance(value(node), (Tensor, tuple, list, int, torch.SymInt, torch.SymFloat))


def written(node: Node) -> list[Node]:
    """The arguments to which a node that is not pure may write."""
    first_only = name(node) in _ASSIGNMENTS or (node.op == "call_method" and name(node)[-1:] == "_")
    return node.all_input_nodes[:1] if first_only else node.all_input_nodes


def storages(given: Iterable[Node]) -> set[torch.UntypedStorage]:
    """The memory of every tensor in these nodes' values."""
    values: list[Any] = []
    map_aggregate([value(node) for node in given], values.append)
    return {found.untyped_storage() for found in values if is_plain(found)}


def is_custom_operator(node: Node) -> bool:
    kinds = torch._ops.OpOverload, torch._ops.OpOverloadPacket
    return isinstance(node.target, kinds) and not str(node.target).startswith(("aten.", "prims."))


def provenance(node: Node) -> dict[str, Any]:
    """The entries of a node's `meta` that a node in its place inherits."""
    return {key: node.meta[key] for key in _PROVENANCE if key in node.meta}


def bars_rewriting(node: Node) -> bool:
    """Whether the node makes the whole graph unfit.

    An in-place change of shape also changes the fake values of earlier nodes, and our operators
    support neither torch.func's transforms nor forward-mode autograd.
    """
    called = name(node)
    packet = getattr(torch.ops.aten, called, None) if called.endswith("_") else None
    if isinstance(packet, torch._ops.OpOverloadPacket):
        return any(torch.Tag.inplace_view in getattr(packet, o).tags for o in packet.overloads())
    return getattr(node.target, "__name__", "").endswith(("_increment_nesting", "_dual_level"))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. Where that takes a guard, Dynamo checks it on every call."""
    if known_same(a, b):
        return True
    return hint(a) == hint(b) and symbolic_shapes.guard_or_false(a == b)


def known_same(a: Size, b: Size) -> bool:
    return symbolic_shapes.statically_known_true(a == b)


def same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def broadcasts(shape: Any, to: Any) -> bool:
    """Whether `shape` broadcasts to `to` along all axes but the last, which they share."""
    pairs = zip(reversed(shape[:-1]), reversed(to[:-1]), strict=False)
    fits = 0 < len(shape) <= len(to) and same(shape[-1], to[-1])
    return fits and all(known_same(a, 1) or same(a, b) for a, b in pairs)


def hint(size: Size) -> int:
    """The size in the call being traced, with no guard. One that depends on data counts as 2."""
    if isinstance(size, int):
        return size
    return 2 if size.node.hint is None else int(size.node.hint)
