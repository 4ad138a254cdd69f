"""Keep the tables that Megatron's embeddings cache fresh, and build each once.

Megatron caches by embedding object. Its 32 entries thrash under MLA, which has an embedding in each
layer; they outlive a change of frequencies; and cos and sin are buffers, which `to_empty` fills
with garbage and `to(dtype)` rounds. So Megatron's code runs on a *source* instead: a shallow copy
that is no model's submodule. Embeddings that were built from the same *recipe*, and have not been
changed since, share one. No frequency is ever read back from its device.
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
from .yarn import SCALE

_COS_SIN_CAPACITY = 4  # For each source: dtypes, offsets, packed or not.


class _CosSin(NamedTuple):
    positions: int
    cos: Tensor
    sin: Tensor


class _Source:
    def __init__(self, embedding: Any) -> None:
        self.embedding = copy.copy(embedding)
        vars(self.embedding)["_buffers"] = {}
        self.cos_sin: dict[Hashable, _CosSin] = {}
        self._frequencies = _state(embedding)[1]
        self._versions = _versions(self._frequencies)

    def is_fresh(self) -> bool:
        """False once the embedding that lent its frequencies has written to them."""
        return self._versions == _versions(self._frequencies)


@dataclass
class _Link:
    """An embedding's source, which holds until the embedding's `stamp` changes."""

    stamp: list[Any]
    frequencies: dict[str, Tensor]  # Kept alive, so that the ids in `stamp` are not reused.
    recipe: Hashable = None
    source: _Source | None = None


_links: weakref.WeakKeyDictionary[Any, _Link] = weakref.WeakKeyDictionary()
_sources: weakref.WeakValueDictionary[tuple[Any, ...], _Source] = weakref.WeakValueDictionary()
# A CUDA graph holds only the addresses of the tables that it reads.
_captured: weakref.WeakKeyDictionary[Any, dict[int, _CosSin]] = weakref.WeakKeyDictionary()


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


def adopt(embedding: Any, recipe: tuple[Any, ...]) -> None:
    """Take over the tables of a new embedding, whose frequencies follow from `recipe`."""
    settings, frequencies = _state(embedding)
    try:
        hash(key := (*recipe, *settings))
    except TypeError:
        return
    # An inference tensor counts no in-place writes, so others must not depend on it.
    shared = not any(tensor.is_inference() for tensor in frequencies.values())
    _links[embedding] = _Link(_stamp(settings, frequencies), frequencies, key if shared else None)


def _source(embedding: Any) -> _Source | None:
    """None for an embedding whose tables may depend on more than we can see."""
    if not releases.is_megatrons(type(embedding)):
        return None
    if embedding._parameters or "inv_freq" not in vars(embedding):
        return None
    settings, frequencies = _state(embedding)
    link, recipe = _links.get(embedding), None
    if link and link.stamp == _stamp(settings, frequencies):
        if link.source and link.source.is_fresh():
            return link.source
        recipe = link.recipe
    if any(tensor.requires_grad or tensor.is_meta for tensor in frequencies.values()):
        return None

    with _reusable():
        for name, tensor in frequencies.items():
            if tensor.is_cpu:  # As stock does on first use.
                frequencies[name] = tensor.to(device=torch.cuda.current_device())
    vars(embedding).update(frequencies)
    # Release 0.12 reads the global group, and keeps none on the embedding.
    parallel_state = importlib.import_module("megatron.core.parallel_state")
    group = parallel_state.get_context_parallel_group(check_initialized=False)
    key = type(embedding), embedding.inv_freq.device, group, recipe
    source = _sources.get(key)
    if source is None or not source.is_fresh():
        source = _Source(embedding)
        if recipe is not None:
            _sources[key] = source
    _links[embedding] = _Link(_stamp(settings, frequencies), frequencies, recipe, source)
    return source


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
    return [settings, *map(id, frequencies.values()), *_versions(frequencies)]


def _versions(frequencies: dict[str, Tensor]) -> list[Any]:
    return [(t.data_ptr(), t.is_inference() or t._version) for t in frequencies.values()]


def _wrap_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    shares = releases.is_megatrons(stock)

    @functools.wraps(stock)
    def forward(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        adopted = shares and not torch.compiler.is_compiling() and embedding in _links
        source = _source(embedding) if adopted else None
        if source is None:
            return stock(embedding, *args, **kwargs)
        with _reusable():
            return stock(source.embedding, *args, **kwargs)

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
        source = None if torch.compiler.is_compiling() else _source(embedding)
        if source is None:
            return build(embedding, seq_len, *args, **kwargs)[1:]
        cache, key = source.cos_sin, (args, *sorted(kwargs.items()))
        tables = cache.get(key)
        if tables is None or not _serves(tables, seq_len):
            with _reusable():
                tables = build(source.embedding, seq_len, *args, **kwargs)
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            # Tables that are built during a capture hold no values until it is replayed.
            _captured.setdefault(embedding, {})[id(tables)] = tables
        else:
            cache.pop(key, None)
            cache[key] = tables
            if len(cache) > _COS_SIN_CAPACITY:
                del cache[next(iter(cache))]
        return tables.cos[:seq_len], tables.sin[:seq_len]

    return get_cached_cos_sin


def _serves(tables: _CosSin, positions: int) -> bool:
    """A longer table does, unless it holds only a context-parallel rank's share of its rows."""
    return positions == tables.positions or positions < tables.positions == len(tables.cos)
