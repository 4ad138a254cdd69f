"""Hide Megatron's start-up output, and nothing that reports progress or trouble."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from mindspeed_rope.errors import ParametersInvalid

_SHOWN = re.compile(
    r"^mindspeed-rope|iteration +\d+/|(validation|test) loss at|successfully (saved|loaded)"
    r"|exiting|will start from random|\b(error|exception|traceback|fail(ed|ure)?|warning)\b",
    re.IGNORECASE,
)
_ARGUMENT_TABLE = re.compile(r"^  \w+ \.{3,} ")

# Warnings are hidden one by one, so that an unforeseen one is always shown.
_ROUTINE = re.compile(
    r"(Transformer Engine|Apex|absl\.logging).* not installed"
    r"|Only transformer-engine.* supports MoE experts"
    r"|MimoModelConfig is experimental"
    r"|GPTModel IS DEPRECATED"
    r"|No CUDA runtime is found"
    r"|Could not determine (rank|world size) from"
    r"|one_logger package is required"
    r"|RerunStateMachine (initialized|mode)|Result validation enabled"
    r"|Unable to save \w+ indexes because path_to_cache is None"
    r"|'pin_memory' argument is set as true but no accelerator"
    r"|assuming the intent is to load in a single process|argument order of load has been changed"
    r"|`torch\.distributed\.\w+` is deprecated"
)
_ROUTINE_LOGGERS = (
    "megatron.core.datasets.gpt_dataset",
    "megatron.core.models.gpt.gpt_model",
    "megatron.core.rerun_state_machine",
    "torch.utils.cpp_extension",
)


class _Filter:
    """A text stream that passes on the lines worth showing and remembers the latest others."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.pending = ""
        self.hidden: deque[str] = deque(maxlen=20)

    def write(self, text: str) -> int:
        *lines, self.pending = (self.pending + text).split("\n")
        for line in lines:
            if _SHOWN.search(line) and not (_ARGUMENT_TABLE.match(line) or _ROUTINE.search(line)):
                print(line, file=self._stream, flush=True)
            else:
                self.hidden.append(line)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_news(record: logging.LogRecord) -> bool:
    return not _ROUTINE.search(record.getMessage())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Filter standard output and routine warnings. After a crash, show the last hidden lines."""
    output = _Filter(sys.stdout)
    loggers = [logging.getLogger(name) for name in _ROUTINE_LOGGERS]
    for logger in loggers:
        logger.addFilter(_is_news)
    megatron = logging.getLogger("megatron")
    level = megatron.level
    megatron.setLevel(logging.WARNING)
    try:
        with contextlib.redirect_stdout(output), warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*({_ROUTINE.pattern})")
            yield
    except BaseException as error:
        explained = isinstance(error, ParametersInvalid | KeyboardInterrupt)
        finished = isinstance(error, SystemExit) and not error.code
        if (output.hidden or output.pending) and not (explained or finished):
            print("mindspeed-rope: Megatron's last output (--verbose shows all):", file=sys.stderr)
            print(*output.hidden, output.pending, sep="\n", file=sys.stderr)
        raise
    finally:
        megatron.setLevel(level)
        for logger in loggers:
            logger.removeFilter(_is_news)
