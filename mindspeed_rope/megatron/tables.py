"""Keep the tables that Megatron's embeddings cache fresh, and build each once.

Megatron caches by embedding object. Its 32 entries thrash under MLA, which has an embedding in each
layer; they outlive a change of frequencies; and cos and sin are buffers, which `to_empty` fills
with garbage and `to(dtype)` rounds. So Megatron's code runs on a *source* instead: a private copy
that is no model's submodule, shared by all embeddings with equal settings and frequencies.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patching import PatchManager
from . import releases
from .embeddings import SCALE

_COS_SIN_CAPACITY = 4  # For each source: dtypes, offsets, packed or not.


class _CosSin(NamedTuple):
    positions: int
    cos: Tensor
    sin: Tensor


class _Source:
    def __init__(self, embedding: Any, frequencies: dict[str, Tensor]) -> None:
        self.embedding = copy.copy(embedding)
        with _reusable():
            copies = {name: tensor.clone() for name, tensor in frequencies.items()}
        vars(self.embedding).update(copies, _buffers={})
        self.cos_sin: dict[Hashable, _CosSin] = {}


@dataclass
class _Link:
    """An embedding's source, which holds until the embedding's `stamp` changes."""

    stamp: list[Any]
    source: _Source
    frequencies: dict[str, Tensor]  # Kept alive, so that the ids in `stamp` are not reused.
    served: _CosSin | None = None  # Kept alive for this model's CUDA graphs.


_links: weakref.WeakKeyDictionary[Any, _Link] = weakref.WeakKeyDictionary()
_sources: weakref.WeakValueDictionary[tuple[Any, ...], _Source] = weakref.WeakValueDictionary()


def register(patches: PatchManager) -> None:
    for cls in (f"{releases.EMBEDDINGS}:RotaryEmbedding", f"{releases.YARN}:YarnRotaryEmbedding"):
        patches.register(f"{cls}.forward", _wrap_forward, "build equal angles once")
        patches.register(
            f"{cls}.get_cached_cos_sin", _wrap_cos_sin, "keep cos and sin fresh", optional=True
        )


def _reusable() -> contextlib.AbstractContextManager[Any]:
    """A table that is first built for inference must still serve a backward pass."""
    inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


def _link(embedding: Any) -> _Link | None:
    """None for an embedding whose tables may depend on more than we can see."""
    if torch.compiler.is_compiling() or not releases.is_megatrons(type(embedding)):
        return None
    if embedding._parameters or "inv_freq" not in vars(embedding):
        return None
    settings, frequencies = _state(embedding)
    link = _links.get(embedding)
    if link and link.stamp == _stamp(settings, frequencies):
        return link
    if any(tensor.requires_grad or tensor.is_meta for tensor in frequencies.values()):
        return None
    if not all(isinstance(value, Hashable) for _, value in settings):
        return None

    values = tuple((k, t.dtype, *t.flatten().tolist()) for k, t in frequencies.items())
    for name, tensor in frequencies.items():
        if tensor.is_cpu:  # As stock does on first use.
            frequencies[name] = tensor.to(device=torch.cuda.current_device())
    vars(embedding).update(frequencies)
    # Release 0.12 reads the global group, and keeps none on the embedding.
    parallel_state = importlib.import_module("megatron.core.parallel_state")
    group = parallel_state.get_context_parallel_group(check_initialized=False)
    key = type(embedding), embedding.inv_freq.device, group, tuple(settings), values
    source = _sources.get(key) or _sources.setdefault(key, _Source(embedding, frequencies))
    link = _links[embedding] = _Link(_stamp(settings, frequencies), source, frequencies)
    return link


def _state(embedding: Any) -> tuple[list[tuple[str, Any]], dict[str, Tensor]]:
    """The attributes that tables can depend on: tensors, and all others."""
    settings, frequencies = [], {}
    for name, value in vars(embedding).items():
        if name[0] == "_" or name == "training" or name.endswith("_cached"):
            continue
        if isinstance(value, Tensor):
            frequencies[name] = value
        else:
            settings.append((name, value))
    return settings, frequencies


def _stamp(settings: list[tuple[str, Any]], frequencies: dict[str, Tensor]) -> list[Any]:
    # An inference tensor counts no in-place writes.
    return [settings, *((id(t), t.is_inference() or t._version) for t in frequencies.values())]


def _wrap_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    shares = releases.is_megatrons(stock)

    @functools.wraps(stock)
    def forward(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        link = _link(embedding) if shares else None
        if link is None:
            return stock(embedding, *args, **kwargs)
        with _reusable():
            return stock(link.source.embedding, *args, **kwargs)

    for name in ("cache_clear", "cache_info", "cache_parameters"):
        if hasattr(stock, name):
            setattr(forward, name, getattr(stock, name))
    return forward


def _wrap_cos_sin(stock: Callable[..., Any]) -> Callable[..., Any]:
    def build(embedding: Any, seq_len: int, *args: Any, **kwargs: Any) -> _CosSin:
        embedding.max_seq_len_cached = -1
        cos, sin = stock(embedding, seq_len, *args, **kwargs)
        scale = getattr(embedding, SCALE, 1.0)
        if scale != 1.0 and not hasattr(embedding, "inv_freq_inter"):  # Stock knows of no scale.
            cos, sin = cos * scale, sin * scale
        return _CosSin(seq_len, cos, sin)

    @functools.wraps(stock)
    def get_cached_cos_sin(embedding: Any, seq_len: int, *args: Any, **kwargs: Any) -> Any:
        link = _link(embedding)
        if link is None:
            return build(embedding, seq_len, *args, **kwargs)[1:]
        cache, key = link.source.cos_sin, (args, *sorted(kwargs.items()))
        tables = cache.pop(key, None)
        if tables is None or not _serves(tables, seq_len):
            with _reusable():
                tables = build(link.source.embedding, seq_len, *args, **kwargs)
        link.served = cache[key] = tables
        if len(cache) > _COS_SIN_CAPACITY:
            del cache[next(iter(cache))]
        return tables.cos[:seq_len], tables.sin[:seq_len]

    return get_cached_cos_sin


def _serves(tables: _CosSin, positions: int) -> bool:
    """A longer table does, unless it holds only a context-parallel rank's share of its rows."""
    return positions == tables.positions or positions < tables.positions == len(tables.cos)
