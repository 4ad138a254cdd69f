"""Megatron's rotary embeddings: YaRN's frequencies, and the options that they drop."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ParametersInvalid
from ..patching import PatchManager
from . import calls, owners, releases, tables, yarn
from .config import fusion_wanted
from .options import flag, say, state
from .yarn import SCALE, Yarn

# A plain value on an embedding, so that a pickled model needs nothing of ours.
_STRETCHED = "stretched_by_yarn"

# The flag behind each argument of an embedding. Some models and scripts do not pass them on.
_FLAGS = {
    "rotary_base": "rotary_base",
    "rotary_percent": "rotary_percent",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "rope_scaling": "use_rope_scaling",
    "rope_scaling_factor": "rope_scaling_factor",
}


def register(patches: PatchManager) -> None:
    plain = f"{releases.EMBEDDINGS}:RotaryEmbedding"
    multimodal = f"{releases.EMBEDDINGS}:MultimodalRotaryEmbedding"
    own_yarn = f"{releases.YARN}:YarnRotaryEmbedding"
    module = "megatron.core.transformer.module:MegatronModule"
    for target, wrap, reason in (
        (f"{plain}.__init__", _wrap_init, "YaRN's frequencies"),
        (f"{plain}.get_cos_sin", _wrap_get_cos_sin, "YaRN's scale"),
        (f"{multimodal}.__init__", _wrap_init, "YaRN's frequencies"),
        (f"{multimodal}.forward", _wrap_multimodal_forward, "interleaved pairs"),
        (f"{own_yarn}.__init__", _wrap_yarn_init, "partial rotary and interpolation"),
        (f"{module}.__setattr__", _wrap_setattr, "check an embedding against its model"),
    ):
        patches.register(target, wrap, reason)
    patches.register(f"{own_yarn}.get_emb", _wrap_yarn_angles, "interleaved pairs", optional=True)
    for name in ("QwenVL", "Kimi"):
        target = f"megatron.core.models.vision.vit_model:{name}2DRotaryEmbedding.__init__"
        patches.register(target, _wrap_vision_init, "keep the angles in fp32", lazy=True)
    context = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"
    for name in ("query", "key"):
        target = f"{context}.apply_rotary_emb_{name}"
        patches.register(target, _wrap_dynamic_batching, "YaRN's scale", optional=True)


def _is_ours(config: Any) -> bool:
    """Whether this model's tables are ours to fix."""
    return yarn.is_marked(config) or fusion_wanted(config)


class _Construction:
    """One call of an embedding's constructor, whose `arguments` may be changed before `run`."""

    def __init__(
        self, stock: Callable[..., None], embedding: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._stock, self._embedding, self._args, self._kwargs = stock, embedding, args, kwargs
        call = inspect.signature(stock).bind_partial(embedding, *args, **kwargs)
        self._positional = list(call.signature.parameters)[1 : len(args) + 1]
        passed = set(call.arguments)
        call.apply_defaults()
        self.arguments = dict(call.arguments)
        self._before = dict(call.arguments)

        config, module = owners.find(embedding)
        self._config = config
        if config is None:
            self.yarn = yarn.of_options(state.options)
            self.is_ours = bool(self.yarn or state.options.use_fused_rotary_pos_emb)
            return
        self.yarn = yarn.of_config(config)
        self.is_ours = _is_ours(config)
        # Such a model rotates neighbouring channels, by angles that are laid out in halves.
        hybrid = {"HybridModel", "MambaModel"} & {cls.__name__ for cls in type(module).__mro__}
        if self.is_ours and hybrid and "rotary_interleaved" not in passed:
            self.arguments["rotary_interleaved"] = config.rotary_interleaved
        # Older releases' pretrain_gpt.py does not pass the factor on.
        if state.typed.get("rope_scaling_type") == "llama3" and self.arguments.get("rope_scaling"):
            self._supply("rope_scaling_factor", call.signature)
        for name, dest in _FLAGS.items():
            parameter, typed = call.signature.parameters.get(name), state.typed.get(dest)
            if name == "rope_scaling_factor" and not self.arguments.get("rope_scaling"):
                continue  # The flag is YaRN's factor.
            if parameter and typed and self.arguments[name] == parameter.default != typed:
                say(f"{flag(dest)} has no effect: {type(module).__name__} is built without it")

    def _supply(self, name: str, signature: inspect.Signature) -> None:
        if self.arguments[name] == signature.parameters[name].default:
            self.arguments[name] = state.typed.get(_FLAGS[name], self.arguments[name])

    def run(self) -> None:
        # Keywords stay keywords: other packages' wrappers look for them there.
        changed = {k: v for k, v in self.arguments.items() if v is not self._before.get(k)}
        args = [changed.pop(k, v) for k, v in zip(self._positional, self._args, strict=True)]
        self._stock(self._embedding, *args, **self._kwargs | changed)

    def finish(self) -> None:
        """Let the embedding share its tables with those of its model that were built alike."""
        if self.is_ours:
            arguments = list(self.arguments.items())[1:]
            tables.adopt(self._embedding, (id(self._config), self.yarn, *arguments))

    def refuse_other_scaling(self) -> None:
        for name in ("rope_scaling", "seq_len_interpolation_factor"):
            if self.arguments.get(name):
                raise yarn.contradiction(name, self.arguments[name], "which stretches RoPE itself")


def _has_own_yarn(embedding: Any) -> bool:
    return hasattr(embedding, "inv_freq_inter")


def _own_yarn(embedding: Any) -> Yarn:
    numbers = (getattr(embedding, names.embedding) for names in yarn.NAMES.values())
    return Yarn._make([*numbers, getattr(embedding, "correction_range_round_to_int", True)])


def _wrap_init(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(embedding: Any, *args: Any, **kwargs: Any) -> None:
        if _has_own_yarn(embedding):  # YarnRotaryEmbedding is calling its base class.
            return stock(embedding, *args, **kwargs)
        call = _Construction(stock, embedding, args, kwargs)
        stretch = call.yarn if call.yarn and call.yarn.factor != 1 else None
        if stretch:
            call.refuse_other_scaling()
        call.run()
        if stretch:
            embedding.inv_freq = stretch.stretch(embedding.inv_freq, call.arguments["rotary_base"])
            vars(embedding).update({_STRETCHED: tuple(stretch), SCALE: stretch.scale})
        call.finish()

    return __init__


def _wrap_yarn_init(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(embedding: Any, *args: Any, **kwargs: Any) -> None:
        call = _Construction(stock, embedding, args, kwargs)
        if not call.is_ours:
            return call.run()
        if call.yarn:
            call.refuse_other_scaling()
        arguments = call.arguments
        if arguments["rotary_percent"] < 1:
            arguments["kv_channels"] = int(arguments["kv_channels"] * arguments["rotary_percent"])
            arguments["rotary_percent"] = 1.0
        call.run()

        # `get_cos_sin` reads `inv_freq`, which stock leaves plain, and interpolates by itself.
        own = _own_yarn(embedding)
        embedding.inv_freq = own.stretch(embedding.inv_freq_extra, embedding.rotary_base)
        setattr(embedding, SCALE, own.scale)
        if interpolation := embedding.seq_len_interpolation_factor:
            embedding.inv_freq_extra = embedding.inv_freq_extra / interpolation
            embedding.inv_freq_inter = embedding.inv_freq_inter / interpolation
        call.finish()

    return __init__


def _wrap_get_cos_sin(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Decoding kernels take these tables as they are, with no mscale of their own."""

    @functools.wraps(stock)
    def get_cos_sin(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        cos_sin, scale = stock(embedding, *args, **kwargs), getattr(embedding, SCALE, 1.0)
        return cos_sin if scale == 1.0 else tuple(table * scale for table in cos_sin)

    return get_cos_sin


def _in_halves(embedding: Any) -> Any:
    """The same embedding without `rotary_interleaved`, on which these two classes fail."""
    embedding = copy.copy(embedding)
    embedding.rotary_interleaved = False
    return embedding


def _interleave(angles: Tensor) -> Tensor:
    return angles[..., : angles.shape[-1] // 2].repeat_interleave(2, -1)


def _wrap_yarn_angles(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def get_emb(embedding: Any, *args: Any, **kwargs: Any) -> Any:
        if not embedding.rotary_interleaved:
            return stock(embedding, *args, **kwargs)
        angles, scale = stock(_in_halves(embedding), *args, **kwargs)
        return _interleave(angles), scale

    return get_emb


def _wrap_multimodal_forward(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def forward(embedding: Any, position_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if embedding.seq_len_interpolation_factor and position_ids.is_floating_point():
            position_ids = position_ids.clone()  # Stock divides them in place.
        if not (embedding.rotary_interleaved and releases.is_megatrons(stock)):
            return stock(embedding, position_ids, *args, **kwargs)
        angles = stock(_in_halves(embedding), position_ids, *args, **kwargs)
        is_raw = angles.shape[-1] == embedding.inv_freq.shape[0]  # An angle for each pair.
        return angles if is_raw else _interleave(angles)

    return forward


def _wrap_vision_init(stock: Callable[..., None]) -> Callable[..., None]:
    """Stock keeps these angles in a buffer, which a cast rounds and `to_empty` destroys."""

    @functools.wraps(stock)
    def __init__(embedding: Any, *args: Any, **kwargs: Any) -> None:
        call = _Construction(stock, embedding, args, kwargs)
        if not call.is_ours:
            return call.run()
        with torch.device("cpu"):
            call.run()
        angles = embedding.freq_table
        del embedding.freq_table
        embedding.freq_table = angles.to(device=torch.cuda.current_device())

    return __init__


def _wrap_dynamic_batching(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Before 0.19, attention leaves the scale of Megatron's own YaRN out of these calls."""
    names = list(inspect.signature(stock).parameters)
    scale_of = releases.own_yarn_scale()
    if scale_of is None or not {"config", "mscale"} <= set(names):
        return stock

    @functools.wraps(stock)
    def apply_rotary_emb(*args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(names, args, strict=False), **kwargs)
        config = given["config"]
        if "mscale" not in given and not config.multi_latent_attention and fusion_wanted(config):
            kwargs["mscale"] = scale_of(config)
        return stock(*args, **kwargs)

    return apply_rotary_emb


def _wrap_setattr(stock: Callable[..., None]) -> Callable[..., None]:
    def __setattr__(module: Any, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) and (
            name == "rotary_pos_emb" or "RotaryEmbedding" in type(value).__name__
        ):
            _check_frequencies(module, value)
            _note_rows(vars(module).get("config"), value)
        elif name == "rotary_scaling" and value and releases.is_megatrons(type(module)):
            _check_llama3_scaling(module)
        stock(module, name, value)

    return __setattr__


def _note_rows(config: Any, embedding: Any) -> None:
    """A config's `mrope_section` does not make its model use mRoPE: MLA, for one, ignores it."""
    by_position = hasattr(embedding, "get_rotary_seq_len")
    if getattr(config, "mrope_section", None) and by_position != getattr(
        config, calls.IGNORES_MROPE, False
    ):
        setattr(config, calls.IGNORES_MROPE, by_position)


def _check_llama3_scaling(model: Any) -> None:
    config = model.config
    kind = "MLA" if config.multi_latent_attention else model.position_embedding_type
    if kind in ("yarn", "mrope", "MLA") and _is_ours(config):
        raise ParametersInvalid(
            f"{type(model).__name__} has rope_scaling=True, which Megatron drops for {kind}. Only "
            "the position type rope has Llama 3's scaling; leave it out to keep this model"
        )


def _check_frequencies(module: Any, embedding: Any) -> None:
    """A model's scale follows its config, so its embedding's frequencies must do so too."""
    config = vars(module).get("config")
    wanted, found = yarn.of_config(config), vars(embedding).get(_STRETCHED)
    if wanted and _has_own_yarn(embedding):
        found = _own_yarn(embedding)
    if config is not None and wanted != found:
        raise ParametersInvalid(
            f"the config of this {type(module).__name__} has {wanted or 'no YaRN'}, but its "
            f"{type(embedding).__name__} has {Yarn(*found) if found else 'plain frequencies'}. "
            "--rope-scaling-type yarn stretches only Megatron's text embeddings, built inside the "
            "model. Keep it off a config, such as a vision encoder's, with "
            "config.yarn_rotary_scaling_factor = 1"
        )
