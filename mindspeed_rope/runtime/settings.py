"""The choice of back end and rounding, across threads and recomputation."""

from __future__ import annotations

import collections
import threading
import traceback
import weakref
from typing import NamedTuple

import torch

from ..errors import ParametersInvalid
from . import backends, torch_private

BACKENDS = ("auto", *backends.NAMES)
ROUNDINGS = ("once", "eager")

_REMEMBERED_CHANGES = 1024


class Settings(NamedTuple):
    backend: str = "auto"
    rounding: str = "once"


class _InForce(threading.local):
    settings = Settings()
    """On the class, the process's. A thread has its own while it is inside a block."""


in_force = _InForce()

_lock = threading.RLock()
_calls: list[configure] = []
"""The plain calls and open blocks of all threads, oldest first."""

_History = collections.deque[tuple[int, Settings]]
_histories: weakref.WeakKeyDictionary[threading.Thread, _History] = weakref.WeakKeyDictionary()
"""For each change that a thread made: its next autograd node's number, and the settings before."""


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ParametersInvalid(f"{name} is {value!r}; it must be one of {', '.join(choices)}")


def current() -> Settings:
    """The settings for a call made now. Recomputation gets those of the pass that it repeats."""
    if torch.compiler.is_compiling() or (task := torch_private.graph_task()) == -1:
        return in_force.settings
    thread, node = threading.current_thread(), torch_private.running_node_number()
    with _lock:
        history = _histories.get(thread)
        if history is None and thread.name.startswith("Dummy"):  # Autograd's thread for a device.
            history = _histories.get(threading.main_thread())
        for end, settings in history or ():
            if node is not None and node < end:
                return _combine(settings, [call for call in _calls if call.graph_task == task])
    return in_force.settings


class configure:
    """Set the back end and the rounding, for every thread.

    A plain call lasts until the next one; as a context manager it lasts for the block, during which
    no other thread's call changes this thread's settings. An argument that is left out keeps its
    value. A backward pass, with its recomputation, uses the settings of its forward pass.
    """

    def __init__(self, *, backend: str | None = None, rounding: str | None = None) -> None:
        given = {"backend": backend, "rounding": rounding}
        self.changes = {name: value for name, value in given.items() if value is not None}
        check_choice("backend", self.changes.get("backend", "auto"), BACKENDS)
        check_choice("rounding", self.changes.get("rounding", "once"), ROUNDINGS)
        self.thread, self.graph_task = threading.current_thread(), torch_private.graph_task()
        self.is_block, self._outer = False, in_force.settings
        with _lock:
            if len(_calls) > 1 and all(call._is_plain_call_here() for call in _calls[-2:]):
                older = _calls.pop(-2)  # Merged, so that the list does not grow.
                _calls[-1].changes = older.changes | _calls[-1].changes
            _calls.append(self)
            _publish(_combine(self._outer, [self]))

    def __enter__(self) -> None:
        with _lock:
            self.is_block = True
            _publish(_combine(self._outer, [self]))

    def __exit__(self, *_: object) -> None:
        with _lock:
            if self in _calls:  # Plain calls made inside the block end with it.
                at = _calls.index(self)
                _calls[at:] = [call for call in _calls[at + 1 :] if not call._is_plain_call_here()]
            _publish(self._outer)

    def _is_plain_call_here(self) -> bool:
        return not self.is_block and self.thread is threading.current_thread()


def _combine(settings: Settings, calls: list[configure]) -> Settings:
    for call in calls:
        settings = settings._replace(**call.changes)
    return settings


def _publish(own: Settings) -> None:
    """Update the process's settings, and make `own` this thread's if it is inside a block."""
    thread, before = threading.current_thread(), in_force.settings
    _InForce.settings = _combine(Settings(), _calls)
    if any(call.is_block and call.thread is thread for call in _calls):
        in_force.settings = own
    else:
        vars(in_force).pop("settings", None)
    if in_force.settings != before and not _will_be_repeated():
        history = _histories.setdefault(thread, collections.deque(maxlen=_REMEMBERED_CHANGES))
        history.append((torch_private.next_node_number(), before))


def _will_be_repeated() -> bool:
    """A change inside a checkpointed function is made again when that function is recomputed."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return torch_private.graph_task() != -1 or "torch.utils.checkpoint" in modules
