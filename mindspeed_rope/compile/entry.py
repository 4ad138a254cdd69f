"""What Dynamo calls: read the options, rewrite the graph, and hand it to the next compiler."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from ..errors import ParametersInvalid
from ..runtime.settings import check_choice, current
from .patterns import PATTERNS
from .rewrite import rewrite

logger = logging.getLogger("mindspeed_rope.compile")

OLDEST_TORCH = "2.11"
_PREFIX = "mindspeed_rope."
_OPTIONS = tuple(_PREFIX + name for name in (*(p.name for p in PATTERNS), "compiler", "mode"))

_counts: Counter[str] = Counter()


def match_counts() -> dict[str, int]:
    """Rewrites in all graphs that this process has compiled, by pattern."""
    return dict(_counts)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The back end that `torch.compile(model, backend="mindspeed_rope")` finds.

    Options named "mindspeed_rope.…" are ours, and the others go to Inductor.
    """
    if torch.__version__ < f"{OLDEST_TORCH}.0.dev0":
        raise ParametersInvalid(
            f'backend="mindspeed_rope" needs torch {OLDEST_TORCH} or later, and this is '
            f"{torch.__version__}; upgrade torch, or use plain torch.compile"
        )
    switches, theirs = _split(options or {})
    compiler = _compiler(switches.pop("compiler", "inductor"), switches.pop("mode", mode), theirs)
    _recompile_on_change(_Settings(options))
    # The caches on disk are keyed by the rewritten graph, which spells out every setting.
    found = rewrite(module, switches)
    compiled = compiler(module, inputs)
    # Counted last, since the compiler may have Dynamo trace the same code again.
    _counts.update(found)
    logger.info("mindspeed_rope: fused %s", dict(found) or "nothing")
    return compiled


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our options without their prefix, and the others."""
    ours, theirs = {}, {}
    for key, setting in options.items():
        if not key.startswith(_PREFIX):
            theirs[key] = setting
            continue
        check_choice("an option's name", key, _OPTIONS)
        name = key.removeprefix(_PREFIX)
        if name not in ("compiler", "mode") and not isinstance(setting, bool):
            raise ParametersInvalid(f"option {key} is {setting!r}; it must be True or False")
        ours[name] = setting
    return ours, theirs


def _compiler(name: Any, mode: str | None, options: dict[str, Any]) -> Callable[..., Any]:
    # torch.compile's own wrappers, which are also where torch_npu attaches Ascend's Inductor.
    if name == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(lookup_backend(name), mode, options, None)


class _Settings:
    """All that a rewrite depends on besides the graph.

    Dynamo compares options by keeping the caller's dictionary, so it misses a change to that.
    """

    def __init__(self, options: dict[str, Any] | None) -> None:
        self._options = options or {}

    @property
    def key(self) -> str:
        return f"{current().backend} {current().rounding} {[*map(self._options.get, _OPTIONS)]}"


def _recompile_on_change(settings: _Settings) -> None:
    output = InstructionTranslator.current_tx().output
    source = GlobalSource(output.install_global_by_id("__mindspeed_rope_settings", settings))
    install_guard(AttrSource(source, "key").make_guard(GuardBuilder.EQUALS_MATCH))


def _reset() -> None:
    """`torch.compiler.reset()` frees CUDA graphs through this."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]
