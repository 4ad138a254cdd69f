"""Which model an embedding or a config is being built for.

Megatron hands its embeddings numbers rather than a config, and derives one config from another by
copying dataclass fields alone. The caller knows the model in both cases, so we ask the call stack.
This happens during construction only.
"""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, NamedTuple

from torch import nn


class Owner(NamedTuple):
    config: Any = None
    module: nn.Module | None = None


def find(built: Any) -> Owner:
    """The nearest caller, other than `built`, that is a config, holds one, or is copying one."""
    from megatron.core.transformer.transformer_config import TransformerConfig

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        copying = code is dataclasses.replace.__code__
        if not (copying or code.co_varnames[:1] == ("self",)):
            continue
        caller = frame.f_locals.get(code.co_varnames[0])
        if caller is built:
            continue
        if isinstance(caller, TransformerConfig):
            return Owner(caller)
        if isinstance(caller, nn.Module):
            config = vars(caller).get("config")
            if isinstance(config, TransformerConfig):
                return Owner(config, caller)
    return Owner()
