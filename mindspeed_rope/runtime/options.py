"""An operation's options as the flat list of scalars that a torch operator can take."""

from __future__ import annotations

import functools
import typing
from collections.abc import Iterator
from typing import Any

_fields = functools.cache(typing.get_type_hints)


def flatten(options: Any) -> list[Any]:
    scalars = []
    for value in options:
        scalars += flatten(value) if isinstance(value, tuple) else [value]
    return scalars


@functools.lru_cache(maxsize=256)
def named(kind: Any, options: Any) -> Any:
    """The NamedTuple `kind`, from its values in tuples of any nesting."""
    return _fill(kind, iter(flatten(options)))


def _fill(kind: Any, scalars: Iterator[Any]) -> Any:
    if not issubclass(kind, tuple):
        return kind(next(scalars))
    return kind(*(_fill(field, scalars) for field in _fields(kind).values()))


def parameters(kind: Any, prefix: str = "") -> Iterator[str]:
    """Each scalar as a parameter of an operator's schema."""
    for name, field in _fields(kind).items():
        if issubclass(field, tuple):
            yield from parameters(field, f"{prefix}{name}_")
        else:
            yield f"{field.__name__} {prefix}{name}"
