"""Other packages' replacements for Megatron's RoPE functions, and what the known ones mean.

A replacement is known by a digest of its syntax tree. One that a new version has changed is
therefore unknown, and runs as it would without us.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import textwrap
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from ..patching import home_of
from . import releases


class Call(NamedTuple):
    """What a replacement may change about a call to the dispatcher."""

    config: Any
    mscale: float
    interleaved: bool
    mla_order: bool
    row_per_token: bool
    """The table has as many rows as this rank has tokens."""
    by_offsets: bool
    """Tokens find their rows through `cu_seqlens`. Otherwise token i reads row i."""


Meaning = Callable[[Any, Call], "Call | None"]
"""From a replacement and a call to it, the call to Megatron's own function that has its result."""


def _mcore_bridge_thd(function: Any, call: Call) -> Call:
    """Its models index the table by position id, so a table of the right length is per token."""
    return call._replace(by_offsets=not call.row_per_token)


def _mcore_bridge_bshd(function: Any, call: Call) -> Call:
    """Swapped in while a layer runs. It ignores `mscale` for the scale in that layer's config."""
    layer = function.__closure__[function.__code__.co_freevars.index("self")].cell_contents
    return call._replace(mscale=layer.config.attention_scaling)


KNOWN: dict[str, Meaning] = {
    "0c5e8ac1ed4b9055": _mcore_bridge_thd,  # mcore-bridge 1.6.5 and 1.8.0
    "4b546933ec9b031c": _mcore_bridge_bshd,  # mcore-bridge 1.6.5 and 1.8.0
}

_digests: dict[CodeType, str] = {}
_said: set[str] = set()


def digest(function: Any) -> str:
    """Identifies a function's source, apart from layout, comments and docstring."""
    if home_of(function) is None:
        return ""
    code = function.__code__
    if code not in _digests:
        try:
            tree: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            tree.body = tree.body[ast.get_docstring(tree) is not None :]
            _digests[code] = hashlib.sha256(repr(_outline(tree)).encode()).hexdigest()[:16]
        except (OSError, SyntaxError, TypeError, AttributeError):  # No source, or a lambda.
            _digests[code] = ""
    return _digests[code]


def _outline(node: Any) -> Any:
    """A syntax tree as plain values. `ast.dump` and `ast.unparse` vary with Python's version."""
    if isinstance(node, ast.AST):
        fields = [(name, _outline(value)) for name, value in ast.iter_fields(node)]
        return type(node).__name__, [field for field in fields if field[1] not in (None, [])]
    return [_outline(item) for item in node] if isinstance(node, list) else node


def is_replaced(function: Any, name: str) -> bool:
    """Whether `function`, which `rope_utils` holds as `name`, is neither Megatron's nor ours."""
    if function is None:
        return False
    home = home_of(function) or ""
    trusted = home in releases.ROPE_HOMES or home.startswith(f"{__package__}.")
    return not trusted or function.__code__.co_name != name


def warn_unfused(why: str, *, if_first: bool = False) -> None:
    """Say once that fusion was asked for in vain; with `if_first`, only if nothing was said."""
    if why not in _said and not (if_first and _said):
        _said.add(why)
        warnings.warn(f"mindspeed_rope: RoPE fusion was asked for, but {why}", stacklevel=3)


def forget_warnings() -> None:
    _said.clear()
