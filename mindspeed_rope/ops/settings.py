"""The process-wide choice of back end and rounding."""

from __future__ import annotations

from dataclasses import dataclass

from .. import backends
from ..errors import ParametersInvalid

BACKENDS = ("auto", *backends.NAMES)
ROUNDINGS = ("once", "eager")


@dataclass
class Settings:
    backend: str = "auto"
    rounding: str = "once"


current = Settings()


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ParametersInvalid(f"{name} is {value!r}; it must be one of {', '.join(choices)}")


class configure:
    """Set the back end and the rounding, for every thread.

    A plain call lasts until the next one; as a context manager it lasts for the block. An argument
    that is left out keeps its value. A backward pass uses the settings of its forward pass.
    """

    def __init__(self, *, backend: str | None = None, rounding: str | None = None) -> None:
        self._previous = current.backend, current.rounding
        backend = current.backend if backend is None else backend
        rounding = current.rounding if rounding is None else rounding
        check_choice("backend", backend, BACKENDS)
        check_choice("rounding", rounding, ROUNDINGS)
        current.backend, current.rounding = backend, rounding

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        current.backend, current.rounding = self._previous
