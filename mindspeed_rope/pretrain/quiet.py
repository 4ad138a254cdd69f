"""Hide the lines and warnings that every Megatron job prints. Anything unforeseen is shown."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

# How routine lines of standard output begin, after any indentation.
_ROUTINE_LINES = (
    r"-*$",
    # The flags.
    r"using world size: |setting global batch size |Number of virtual stages ",
    r"accumulate and all-reduce gradients in |using torch\.\w+ for parameters",
    r"-+ (end of )?arguments -+$",
    # Start-up.
    r"> (initializ(ing|ed)|setting random|compiling|building|finished|padded|number of param)",
    r">>> done with |Finished training-kernel |time to initialize |done with setup |training \.{3}",
    r"> datasets target sizes|(train|validation|test): +\d+$|Overwriting rerun_state_machine\.",
    r"\[(before|after) .*\] datetime: ",
    # Memory.
    r"\[Rank \d+\] \(.*\) memory \(MB\) \||(Total n|N)umber of (active )?parameters in ",
    r"compute_activation_memory|(Activation|Theoretical) memory footprint|Number of in-flight ",
    # Checkpoints and evaluation, whose outcomes have lines of their own.
    r"(\[.*\] )?saving checkpoint at |loading (distributed )?checkpoint from |checkpoint version ",
    r"(Storing|Loading) distributed optimizer |sharded_state_dict metadata ",
    r"Broadcasting \w+ from rank |Evaluating (on|iter) \d",
)
# A line that begins like one of them may still end in trouble. A flag's value may be any word.
_TROUBLE = r".*\b(?i:fail(s|ed|ure)?|error|cannot|out of memory)\b"
_FLAG_LINE = r"  ([a-z_]\w* \.+|\w{48,} ) "
_ROUTINE_LINE = re.compile(rf"{_FLAG_LINE}|(?!{_TROUBLE})\s*({'|'.join(_ROUTINE_LINES)})")

_ROUTINE_WARNING = re.compile(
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
    r"|Setting args\.overlap_p2p_comm and args\.align_param_gather to False"
    r"|are replaced with torch\.Tensor\.npu|will be disabled by transfer_to_npu"
    r"|get_device_capability is only for compatibility"
)
_ROUTINE_LOGGERS = (
    "megatron.core.datasets.gpt_dataset",
    "megatron.core.models.gpt.gpt_model",
    "megatron.core.rerun_state_machine",
    "torch.utils.cpp_extension",
)


class _Filter:
    """A text stream that drops routine lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.pending = ""

    def write(self, text: str) -> int:
        *lines, self.pending = (self.pending + text).split("\n")
        for line in lines:
            if not (_ROUTINE_LINE.match(line) or _ROUTINE_WARNING.search(line)):
                print(line, file=self._stream, flush=True)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_news(record: logging.LogRecord) -> bool:
    return not _ROUTINE_WARNING.search(record.getMessage())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Filter standard output, warnings, and Megatron's log below the level of a warning."""
    output = _Filter(sys.stdout)
    loggers = [logging.getLogger(name) for name in _ROUTINE_LOGGERS]
    for logger in loggers:
        logger.addFilter(_is_news)
    megatron = logging.getLogger("megatron")
    level = megatron.level
    megatron.setLevel(logging.WARNING)
    show = warnings.showwarning

    # Not a warnings filter, which those that torch_npu adds later would outrank.
    def show_news(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not _ROUTINE_WARNING.search(str(message)):
            show(message, *args, **kwargs)

    try:
        with contextlib.redirect_stdout(output), warnings.catch_warnings():
            warnings.showwarning = show_news
            yield
    finally:
        if output.pending:
            output.write("\n")
        megatron.setLevel(level)
        for logger in loggers:
            logger.removeFilter(_is_news)
