"""YaRN as part of a model: the flags fill a config's fields, and all else reads those fields.

MLA has YaRN of its own, so its fields are enough. Any other config gets Megatron's `yarn_*` fields
and a marker, on which its embeddings stretch their frequencies and its calls get the scale.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ParametersInvalid
from ..patching import PatchManager
from . import owners, releases
from .options import Options, flag, state

# Plain attributes, so that a pickled config needs nothing of ours.
MARKER = "yarn_stretches_rope"
_GIVEN = "_yarn_fields_given"  # Only while an MLA config's constructor runs.
ROUNDS = "yarn_correction_range_round_to_int"
SCALE = "yarn_table_scale"  # On an embedding.

known_scales: dict[tuple[Any, ...], float] = {}
"""Results of `config_scale`, by the caller's mscale and the config's factor and two weights."""

# By id, because a config is not hashable. Megatron-Bridge finalizes one several times.
_finished: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Names(NamedTuple):
    """What Megatron calls one of our options."""

    mla: str
    other: str
    embedding: str


NAMES = {
    "yarn_scaling_factor": Names(
        "rotary_scaling_factor", "yarn_rotary_scaling_factor", "scaling_factor"
    ),
    "rope_scaling_original_max_position_embeddings": Names(
        "original_max_position_embeddings",
        "yarn_original_max_position_embeddings",
        "original_max_position_embeddings",
    ),
    "rope_scaling_beta_fast": Names("beta_fast", "yarn_beta_fast", "beta_fast"),
    "rope_scaling_beta_slow": Names("beta_slow", "yarn_beta_slow", "beta_slow"),
    "rope_scaling_mscale": Names("mscale", "yarn_mscale", "mscale"),
    "rope_scaling_mscale_all_dim": Names("mscale_all_dim", "yarn_mscale_all_dim", "mscale_all_dim"),
}


class Yarn(NamedTuple):
    """One model's YaRN. The numbers are in the order of `NAMES`."""

    factor: float
    length: int
    beta_fast: float
    beta_slow: float
    mscale: float | None
    mscale_all_dim: float | None
    rounds: bool = True

    @property
    def scale(self) -> float:
        """The factor of cos and sin."""
        return amplitude(self.factor, self.mscale, self.mscale_all_dim)

    def stretch(self, inv_freq: Tensor, base: float) -> Tensor:
        """Frequencies from plain ones: fast pairs stay, slow pairs are divided by the factor."""
        pairs = inv_freq.shape[0]
        low, high = (
            pairs * math.log(self.length / (2 * math.pi * turns)) / math.log(base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.rounds:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        index = torch.arange(pairs, dtype=inv_freq.dtype, device=inv_freq.device)
        ramp = ((index - low) / (high - low or 0.001)).clamp(0, 1)
        return inv_freq * (1 - ramp + ramp / self.factor)


def amplitude(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    log = 0.1 * math.log(max(factor, 1))
    if mscale is None or mscale_all_dim is None:
        return 1 + log
    return (1 + mscale * log) / (1 + mscale_all_dim * log)


def of_options(options: Options) -> Yarn | None:
    return Yarn(*(getattr(options, name) for name in NAMES)) if options.rope_scaling_type else None


def of_config(config: Any) -> Yarn | None:
    """The YaRN that we apply for `config`. A factor of 1 is plain RoPE."""
    if not is_marked(config) or config.yarn_rotary_scaling_factor == 1:
        return None
    return Yarn._make(
        [*(getattr(config, n.other) for n in NAMES.values()), getattr(config, ROUNDS)]
    )


def is_marked(config: Any) -> bool:
    return getattr(config, MARKER, False)


def register(patches: PatchManager) -> None:
    patches.register(
        "megatron.core.transformer.transformer_config:MLATransformerConfig.__init__",
        _wrap_mla_config,
        "tell YaRN fields that were given from those at their defaults",
    )
    patches.register(
        "megatron.core.transformer.attention:Attention.__call__",
        _wrap_layer_call,
        "give a layer's direct RoPE calls its own YaRN scale",
    )


def config_scale(config: Any, mscale: float = 1.0) -> float:
    """The factor of cos and sin for a call that `config`'s model makes with `mscale`.

    Applying this twice changes nothing.
    """
    if not getattr(config, MARKER, False):
        return mscale
    fields = config.yarn_rotary_scaling_factor, config.yarn_mscale, config.yarn_mscale_all_dim
    scale = _once(mscale, amplitude(*fields))
    if not torch.compiler.is_compiling() and len(known_scales) < 256:
        known_scales[(mscale, *fields)] = scale
    return scale


def table_scale(mscale: float) -> float:
    """The same for a call without a config: that of the model in `scope`, or else the flags'."""
    if _thread.config is not None:
        return config_scale(_thread.config, mscale)
    flags = of_options(state.options)
    return _once(mscale, flags.scale) if flags else mscale


def scales_direct_calls() -> bool:
    """Whether `table_scale` can differ from its argument now."""
    config = _thread.config
    return bool(state.options.rope_scaling_type) if config is None else is_marked(config)


def _once(mscale: float, ours: float) -> float:
    if mscale == 1.0:
        return ours
    if not math.isclose(mscale, ours, rel_tol=1e-6):
        raise contradiction("mscale", mscale, f"which gives {ours}")
    return mscale


class _Thread(threading.local):
    config: Any = None


_thread = _Thread()


class _Scope:
    def __init__(self, config: Any) -> None:
        self._config = config

    def __enter__(self) -> None:
        self._outer, _thread.config = _thread.config, self._config

    def __exit__(self, *_: object) -> None:
        _thread.config = self._outer


def scope(config: Any) -> contextlib.AbstractContextManager[None]:
    """While this lasts, calls without a config belong to `config`'s model."""
    return (
        _Scope(config) if is_marked(config) or scales_direct_calls() else contextlib.nullcontext()
    )


def _wrap_layer_call(stock: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with scope(layer.config):
            return stock(layer, *args, **kwargs)

    return __call__


def _wrap_mla_config(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(config: Any, *args: Any, **kwargs: Any) -> None:
        vars(config)[_GIVEN] = set(kwargs)
        try:
            stock(config, *args, **kwargs)
        finally:
            del vars(config)[_GIVEN]

    return __init__


def fill_config(config: Any) -> None:
    """Give a new config its YaRN: that of the config it derives from, or else the flags'."""
    if not is_marked(config) and id(config) not in _finished:
        _fill(config)
    _finished[id(config)] = config


def _fill(config: Any) -> None:
    mla = config.multi_latent_attention and hasattr(config, "rope_type")
    parent = owners.find(config).config
    if mla and parent is not None:
        return  # MLA's fields are dataclass fields, and have been copied.
    wanted = of_options(state.options) if parent is None else of_config(parent)
    if wanted is None:
        return

    if hasattr(config, "attention_scaling"):
        raise ParametersInvalid(
            "mcore-bridge replaces Megatron's frequencies with its own, so --rope-scaling-type "
            "cannot reach them. Use its rope_scaling instead (--rope_scaling yarn in ms-swift)"
        )

    fields = {field.name: field for field in dataclasses.fields(config)}
    defaults = {name: field.default for name, field in fields.items()}
    names = [spelling.mla if mla else spelling.other for spelling in NAMES.values()]
    given = {
        name: getattr(config, name)
        for name in (*names, ROUNDS)
        if name in vars(config).get(_GIVEN, ())
        or getattr(config, name, None) not in (None, defaults.get(name))
    }
    stated = given.get(names[0]), given.get(names[1])
    if None not in stated and stated != (wanted.factor, wanted.length):
        return  # With a factor and a length of its own, the config needs no defaults.

    held = getattr(config, names[0], None), getattr(config, names[1], None)
    unseen = mla and _GIVEN not in vars(config)  # A subclass has a constructor of its own.
    if unseen and stated == (None, None) and None not in held and held != wanted[:2]:
        raise contradiction(
            names[0],
            held[0],
            f"and in a {type(config).__name__} it may have been given or be the default. Give it "
            "the options' factor and length, or to keep its own, call patch_all() without YaRN "
            "before you build it",
        )

    variant = getattr(config, "experimental_attention_variant", None)
    if variant == "dsv4_hybrid" or (variant == "dsa" and not mla):
        raise contradiction("experimental_attention_variant", variant, "which it would half apply")
    if mla and config.rope_type != "yarn":
        raise contradiction("rope_type", config.rope_type, "which needs yarn for MLA")
    for option, name, value in zip(NAMES, names, wanted, strict=False):
        if given.get(name, value) != value:
            raise contradiction(
                name,
                given[name],
                f"whose {flag(option)} is {value}. For a model with another YaRN, set its "
                "config's fields after building the config",
            )
        if not mla or hasattr(config, name):
            setattr(config, name, value)
    if mla:
        releases.name_mla_length(config, wanted.length)
    else:
        setattr(config, ROUNDS, given.get(ROUNDS, wanted.rounds))
        setattr(config, MARKER, True)
        # Megatron-Bridge saves a config's fields alone, so they must describe the model.
        kind = fields.get("position_embedding_type")
        if kind and "yarn" in str(kind.type) and config.position_embedding_type == "rope":
            config.position_embedding_type = "yarn"


def contradiction(name: str, value: Any, why: str) -> ParametersInvalid:
    return ParametersInvalid(
        f"Megatron's {name}={value!r} contradicts --rope-scaling-type yarn, {why}"
    )
