"""`--rope-scaling-type yarn`: YaRN's frequencies and scale, on every release.

MLA and the `yarn` position type have YaRN of their own, whose fields we fill. For plain and
multimodal RoPE we stretch the embedding's frequencies and scale the tables ourselves.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import ParametersInvalid
from ..patching import PatchManager
from . import releases
from .options import YARN_OPTIONS, Options, flag, state

_EMBEDDINGS = "megatron.core.models.common.embeddings"
_VISION = "megatron.core.models.vision.vit_model"
_STRETCHED = "stretched_by_yarn"

# Megatron's names for each option: in MLA's config and arguments, in other models', and in
# YarnRotaryEmbedding.
_NAMES = {
    "yarn_scaling_factor": (
        "rotary_scaling_factor",
        "yarn_rotary_scaling_factor",
        "scaling_factor",
    ),
    "rope_scaling_beta_fast": ("beta_fast", "yarn_beta_fast", "beta_fast"),
    "rope_scaling_beta_slow": ("beta_slow", "yarn_beta_slow", "beta_slow"),
    "rope_scaling_mscale": ("mscale", "yarn_mscale", "mscale"),
    "rope_scaling_mscale_all_dim": ("mscale_all_dim", "yarn_mscale_all_dim", "mscale_all_dim"),
    "rope_scaling_original_max_position_embeddings": (
        "original_max_position_embeddings",
        "yarn_original_max_position_embeddings",
        "original_max_position_embeddings",
    ),
}


def register(patches: PatchManager) -> None:
    plain = f"{_EMBEDDINGS}.rotary_pos_embedding"
    for name in ("RotaryEmbedding", "MultimodalRotaryEmbedding"):
        patches.register(f"{plain}:{name}.__init__", _wrap_init, "YaRN's frequencies")
        patches.register(f"{plain}:{name}.__call__", _wrap_call, "refuse other frequencies")
    patches.register(f"{plain}:RotaryEmbedding.get_cos_sin", _wrap_get_cos_sin, "YaRN's scale")
    for name in ("Pixtral", "QwenVL", "Kimi"):
        target = f"{_VISION}:{name}2DRotaryEmbedding.__init__"
        patches.register(target, _wrap_vision_init, "keep YaRN off images", optional=True)


def amplitude(options: Options) -> float:
    """The factor of cos and sin."""
    log = 0.1 * math.log(options.yarn_scaling_factor)
    return (1 + options.rope_scaling_mscale * log) / (1 + options.rope_scaling_mscale_all_dim * log)


def config_scale(config: Any, mscale: float = 1.0) -> float:
    """The factor of cos and sin for a call that `config`'s model makes with `mscale`."""
    return table_scale(mscale)


def table_scale(mscale: float) -> float:
    """The scale of a call whose caller asks for `mscale`. Applying this twice changes nothing."""
    if not state.options.rope_scaling_type:
        return mscale
    ours = amplitude(state.options)
    if mscale == 1.0:
        return ours
    if not math.isclose(mscale, ours, rel_tol=1e-6):
        raise _contradiction("mscale", mscale, f"which gives {ours}")
    return mscale


def stretch(inv_freq: Tensor, base: float, options: Options) -> Tensor:
    """YaRN's frequencies from plain ones: fast pairs stay, slow pairs are divided by the factor."""
    pairs, length = inv_freq.shape[0], options.rope_scaling_original_max_position_embeddings
    assert length is not None

    def pair_with(turns: float) -> float:
        return pairs * math.log(length / (2 * math.pi * turns)) / math.log(base)

    low = max(math.floor(pair_with(options.rope_scaling_beta_fast)), 0)
    high = min(math.ceil(pair_with(options.rope_scaling_beta_slow)), 2 * pairs - 1)
    index = torch.arange(pairs, dtype=inv_freq.dtype, device=inv_freq.device)
    ramp = ((index - low) / (high - low or 0.001)).clamp(0, 1)
    return inv_freq * (1 - ramp + ramp / options.yarn_scaling_factor)


def fill_arguments(args: Any, defaults: dict[str, Any]) -> None:
    """Fill Megatron's own YaRN arguments. Those that differ from `defaults` must agree."""
    for option, names in _NAMES.items():
        for name in names[:2]:
            if hasattr(args, name):
                _fill(args, name, option, defaults.get(name))
    for name in ("use_rope_scaling", "rotary_seq_len_interpolation_factor"):
        if getattr(args, name, None):
            raise _contradiction(name, getattr(args, name), "which stretches RoPE itself")
    _fill_rounding(args)
    rope_type = getattr(args, "rope_type", None)
    if args.multi_latent_attention and hasattr(args, "rope_type"):
        if rope_type not in ("yarn", defaults.get("rope_type")):
            raise _contradiction("--rope-type", rope_type, "which needs yarn for MLA")
        args.rope_type = "yarn"


def fill_config(config: Any) -> None:
    """Fill a config's own YaRN fields. Those that are not at their defaults must agree."""
    options = state.options
    if not options.rope_scaling_type:
        return
    mla = config.multi_latent_attention and hasattr(config, "rope_type")
    variant = getattr(config, "experimental_attention_variant", None)
    if variant == "dsv4_hybrid" or (variant == "dsa" and not mla):
        raise _contradiction("experimental_attention_variant", variant, "which it would half apply")
    if mla and config.rope_type != "yarn":
        raise _contradiction("rope_type", config.rope_type, "which needs yarn for MLA")
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    for option, names in _NAMES.items():
        name = names[0] if mla else names[1]
        if not mla or hasattr(config, name):
            _fill(config, name, option, defaults.get(name))
    if mla:
        releases.name_mla_length(config, options.rope_scaling_original_max_position_embeddings or 0)
    else:
        _fill_rounding(config)


def _fill_rounding(target: Any) -> None:
    name = "yarn_correction_range_round_to_int"
    if getattr(target, name, None) is False:
        raise _contradiction(name, False, "which rounds that range")
    setattr(target, name, True)


def _fill(target: Any, name: str, option: str, default: Any) -> None:
    ours, theirs = getattr(state.options, option), getattr(target, name, default)
    if theirs not in (ours, default):
        raise _contradiction(name, theirs, f"whose {flag(option)} is {ours}")
    setattr(target, name, ours)


def _contradiction(name: str, value: Any, why: str) -> ParametersInvalid:
    return ParametersInvalid(
        f"Megatron's {name}={value!r} contradicts --rope-scaling-type yarn, {why}"
    )


def _wrap_init(stock: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def __init__(embedding: Any, *args: Any, **kwargs: Any) -> None:
        stock(embedding, *args, **kwargs)
        options = state.options
        if not options.rope_scaling_type:
            return
        given = signature.bind(embedding, *args, **kwargs)
        given.apply_defaults()
        for name in ("rope_scaling", "seq_len_interpolation_factor"):
            if given.arguments.get(name):
                raise _contradiction(name, given.arguments[name], "which stretches RoPE itself")
        if hasattr(embedding, "inv_freq_inter"):  # Megatron's YaRN, which ignores inv_freq.
            for option, names in _NAMES.items():
                _fill(embedding, names[2], option, getattr(options, option))
        else:
            setattr(embedding, _STRETCHED, _settings())
            embedding.inv_freq = stretch(
                embedding.inv_freq, given.arguments["rotary_base"], options
            )

    return __init__


def _settings() -> tuple[Any, ...] | None:
    """The YaRN options in force, as plain values."""
    options = state.options
    return tuple(getattr(options, n) for n in YARN_OPTIONS) if options.rope_scaling_type else None


def _check_built_now(embedding: Any) -> None:
    """The scale follows the options in force, so the frequencies must have been made under them."""
    own_yarn = hasattr(embedding, "inv_freq_inter")
    if not own_yarn and vars(embedding).get(_STRETCHED) != _settings():
        raise ParametersInvalid(
            f"this {type(embedding).__name__} was built under other YaRN options than those in "
            "force; give them to patch_all() before building any model, and do not change them"
        )


def _wrap_call(stock: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        _check_built_now(embedding)
        return stock(embedding, *args, **kwargs)

    return __call__


def _wrap_get_cos_sin(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Decoding kernels take these tables as they are, with no mscale of their own."""

    @functools.wraps(stock)
    def get_cos_sin(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        _check_built_now(embedding)
        tables, scale = stock(embedding, *args, **kwargs), table_scale(1.0)
        return tables if scale == 1.0 else tuple(table * scale for table in tables)

    return get_cos_sin


def _wrap_vision_init(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(embedding: Any, *args: Any, **kwargs: Any) -> None:
        if state.options.rope_scaling_type:
            raise _contradiction(
                "embedding",
                type(embedding).__name__,
                "which would scale image patches too; use --position-embedding-type yarn",
            )
        stock(embedding, *args, **kwargs)

    return __init__
