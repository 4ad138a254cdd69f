"""What Megatron needs where CUDA or Transformer Engine is absent.

`patch_all()` never switches this on. The commands call `enable()`, and so may any script.
"""

from __future__ import annotations

from contextlib import ExitStack

from mindspeed_rope.portable.host import switch_on

_active: tuple[ExitStack, list[str]] | None = None


def enable() -> list[str]:
    """Switch on what this host needs, and return a short name for each part.

    Call it before building a model or parsing Megatron's flags. Calling it again changes nothing
    and returns the same list. It needs `megatron.core` only, and reaches `megatron.training` too
    where that exists.
    """
    global _active
    if _active is None:
        with ExitStack() as undo:
            parts = switch_on(undo)
            _active = undo.pop_all(), parts
    return list(_active[1])


def disable() -> None:
    """Undo `enable()`. torch_npu's own redirection of `torch.cuda` cannot be undone."""
    global _active
    if _active is not None:
        from torch._dynamo import trace_rules

        _active[0].close()
        # Dynamo lists torch's functions once, and may have listed our wrappers instead.
        trace_rules.clear_lru_cache()
        _active = None
