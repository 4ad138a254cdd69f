"""Everything that differs between the supported Megatron releases.

Differences are read from signatures rather than version numbers, so that a checkout between two
releases works too.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any

ROPE_UTILS = "megatron.core.models.common.embeddings.rope_utils"
EMBEDDINGS = "megatron.core.models.common.embeddings.rotary_pos_embedding"
GPT = "megatron.core.models.gpt.gpt_model"
YARN = "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding"
MLA = "megatron.core.transformer.multi_latent_attention"
MLA_HOOKS = "megatron.core.fusions.fused_mla_yarn_rope_apply"  # From 0.13.
ATTENTION = "megatron.core.transformer.attention"
ABSORBED_MLA = "megatron.core.transformer.experimental_attention_variant.absorbed_mla"
# Both moved to megatron.core.ops.
L2_NORM_HOMES = ("megatron.core.transformer.torch_norm", "megatron.core.ops.norm.torch_norm")
APEX_NORM_HOMES = (
    "megatron.core.fusions.fused_layer_norm",
    "megatron.core.ops.norm.fused_layer_norm",
)
DATA_PARALLEL = "megatron.core.distributed.distributed_data_parallel"
GATHER_HOOK = "DistributedDataParallel._make_forward_pre_hook.<locals>.hook"
# From 0.20 the second only calls the first, which shortcut MoE also calls by itself.
ATTENTION_BODIES = ("forward_pre_attn_and_core_attn", "forward")
# Where the functions of `rope_utils` are defined. 0.12 prefers apex's fused ones.
FUSED_HOMES = (
    "megatron.core.extensions.transformer_engine",
    "apex.transformer.functional.fused_rope",
)
ROPE_HOMES = (ROPE_UTILS, *FUSED_HOMES)

# The parameters that we understand, with the value that each has in a release without it.
_SHARED = {"t": None, "freqs": None, "mscale": 1.0, "inverse": False}
_SHARED |= {"mla_output_remove_interleaving": False}
DISPATCHER = _SHARED | {
    "config": None,
    "cu_seqlens": None,
    "cp_group": None,  # From 0.13.
    "mla_rotary_interleaved": None,  # From 0.19. None means the config's multi_latent_attention.
    "max_seqlen": None,  # From 0.20.
}
BSHD = _SHARED | {
    "rotary_interleaved": False,
    "mla_rotary_interleaved": False,
    "multi_latent_attention": None,  # That flag's name before 0.19, and still ahead of it.
}
WITH_COS_SIN = {"t": None, "cos": None, "sin": None, "rotary_interleaved": False}
_MLA: dict[str, Any] = {"cos": None, "sin": None, "emb_dim": None, "rotary_interleaved": False}
_MLA |= {"cp_rank": 0, "cp_size": 1}  # From 0.14.
MLA_Q = _MLA | dict.fromkeys(("t", "qk_head_dim", "cu_seqlens_q"))
MLA_KV = _MLA | dict.fromkeys(("kv", "k_pos_emb", "k_dim", "v_dim", "cu_seqlens_kv"))
ABSORBED_CALL = dict.fromkeys(("self", "hidden_states", "key_value_states", "packed_seq_params"))
ABSORBED_CALL |= dict.fromkeys(("inference_context", "inference_params"))
ATTENTION_CALL = ABSORBED_CALL | dict.fromkeys(("attention_mask", "attention_bias"))
ATTENTION_CALL |= dict.fromkeys(("rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin"))
ATTENTION_CALL |= dict.fromkeys(("rotary_pos_cos_sin", "sequence_len_offset"))
# What the nested function that assembles MLA's query, key and value closes over.
MLA_VARIABLES = {"self", "cu_seqlens_q", "cu_seqlens_kv", "inference_context", "mscale"}
MLA_VARIABLES |= {"rotary_pos_cos", "rotary_pos_sin", "packed_seq_params"}
MLA_VARIABLES |= {"rope_freqs_max_seqlen", "runtime_cp_group"}  # From 0.20 and 0.21.

_MISSING = inspect.Parameter.empty


class Signature:
    """Reads calls to one of Megatron's functions by the installed release's parameter list."""

    def __init__(self, function: Callable[..., Any], known: dict[str, Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._positional = tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY)
        self._defaults = known | {p.name: p.default for p in named}
        self._new = tuple(p.name for p in named if p.name not in known)
        self._required = tuple(p.name for p in named if p.default is p.empty)
        names = frozenset(p.name for p in named)
        self._keywords = [names - {*self._positional[:n]} for n in range(len(self._positional) + 1)]

    def default(self, name: str) -> Any:
        return self._defaults[name]

    def shared_prefix(self, ours: Callable[..., Any]) -> tuple[str, ...]:
        """The leading parameters that `ours` has in the same places."""
        pairs = zip(self._positional, inspect.signature(ours).parameters, strict=False)
        return tuple(name for name, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | str:
        """Every known parameter's value, or the name of an argument that we cannot honour."""
        if len(args) > len(self._positional):
            return f"positional argument {len(self._positional) + 1}"
        if not self._keywords[len(args)].issuperset(kwargs):
            return min(kwargs.keys() - self._keywords[len(args)])
        values = self._defaults | kwargs
        for index, value in enumerate(args):
            values[self._positional[index]] = value
        for name in self._required:
            if values[name] is _MISSING:
                return name
        for name in self._new:
            value, default = values[name], self._defaults[name]
            if value is not default and (type(value) is not type(default) or value != default):
                return name
        return values

    def replace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, change: Callable[[Any], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with `change` applied to one parameter's value."""
        if name in self._positional[: len(args)]:
            at = self._positional.index(name)
            return (*args[:at], change(args[at]), *args[at + 1 :]), kwargs
        return args, kwargs | {name: change(kwargs.get(name, self._defaults[name]))}


@functools.cache
def warn_unknown(function: str, argument: str) -> None:
    warnings.warn(
        f"mindspeed_rope does not know the argument {argument!r} of {function} in {describe()}; "
        "calls that use it run Megatron's own code",
        stacklevel=3,
    )


def has_mla_hooks(cp_size: int) -> bool:
    """Whether MLA calls hooks for its RoPE, and tells them what they need of `cp_size` ranks."""
    if importlib.util.find_spec(MLA_HOOKS) is None:
        return False
    hook = getattr(importlib.import_module(MLA_HOOKS), "fused_apply_mla_rope_for_q", None)
    return hook is not None and (cp_size == 1 or "cp_size" in inspect.signature(hook).parameters)


def has_mla_triton() -> bool:
    """Whether Megatron's own MLA kernels exist, as they do from 0.13, and found Triton."""
    hooks = sys.modules.get(MLA_HOOKS)
    return hooks is not None and bool(getattr(hooks, "HAVE_TRITON", True))


def masks_mla_heads() -> bool:
    """Before 0.20, Megatron's MLA kernels write past the heads unless their blocks divide them."""
    return hasattr(sys.modules.get(MLA_HOOKS), "fused_mla_rope_inplace")


def attention_body_name() -> str:
    attention = importlib.import_module(ATTENTION).Attention
    return next(name for name in ATTENTION_BODIES if hasattr(attention, name))


def packed_rule() -> Callable[[int, int | None], bool | None]:
    """Whether a table follows the packed order, from its rows and `max_seqlen`.

    None leaves it to the offsets: it does if it has `cu_seqlens[-1]` rows.
    """
    module = importlib.import_module(ROPE_UTILS)
    if "max_seqlen" in inspect.signature(module.apply_rotary_pos_emb).parameters:  # From 0.20.
        return lambda rows, max_seqlen: None if max_seqlen is None else rows > max_seqlen
    undecided = None if has_packed_order() else False
    return lambda rows, max_seqlen: undecided


def has_packed_order() -> bool:
    """From 0.15, a packed call's table may have a row for each token of the batch."""
    helper = getattr(importlib.import_module(ROPE_UTILS), "_get_thd_freqs_on_this_cp_rank", None)
    return not helper or "offset" in inspect.signature(helper).parameters


def position_types_cut_when_packed() -> set[str]:
    """GPTModel tells YaRN's embedding that its input is packed from 0.16, and mRoPE's from 0.21."""
    embeddings = importlib.import_module(EMBEDDINGS)
    own_yarn = importlib.import_module(YARN).YarnRotaryEmbedding
    faulty = set() if _takes(embeddings.MultimodalRotaryEmbedding, "packed_seq") else {"mrope"}
    if own_yarn_scale() and not _takes(own_yarn, "cp_group"):
        faulty.add("yarn")
    return faulty


def cuts_packed_mla() -> bool:
    """Before 0.14, MLA cuts its table for a rank as if its input were one sequence."""
    return not _takes(importlib.import_module(YARN).YarnRotaryEmbedding, "packed_seq")


def _takes(embedding: Any, parameter: str) -> bool:
    return parameter in inspect.signature(embedding.forward).parameters


def name_mla_length(config: Any, length: int) -> None:
    """Before 0.14, MLA reads YaRN's original length from a field that holds the new one."""
    if not hasattr(config, "original_max_position_embeddings"):
        config.max_position_embeddings = length


def default_mla_length(args: Any) -> int:
    """YaRN's original length in MLA, for arguments that do not name it."""
    config = importlib.import_module("megatron.core.transformer.transformer_config")
    newer = getattr(config.MLATransformerConfig, "original_max_position_embeddings", None)
    return newer or args.max_position_embeddings


def own_yarn_scale() -> Callable[[Any], float] | None:
    """From 0.15: the function from a config to the scale of the position type `yarn`."""
    module = importlib.import_module(YARN)
    return getattr(module, "_yarn_get_concentration_factor_from_config", None)


def yarn_enters_device() -> bool:
    """From 0.15, YaRN is built under `torch.device(...)` and honours `use_cpu_initialization`.

    Before, it hands that argument to its base class in the place of another.
    """
    build = importlib.import_module(YARN).YarnRotaryEmbedding.__init__
    return "correction_range_round_to_int" in inspect.signature(build).parameters


def has_trainer() -> bool:
    """Wheels before 0.17 hold `megatron.core` alone."""
    return importlib.util.find_spec("megatron.training") is not None


def describe() -> str:
    """The Megatron that Python finds, which may be a checkout rather than the installed wheel."""
    try:
        return f"megatron-core {importlib.import_module('megatron.core.package_info').__version__}"
    except ImportError:
        return "megatron-core (which does not import)"


def is_megatrons(function_or_class: Any) -> bool:
    """Whether Megatron defines this, rather than a package that replaced or extends it."""
    return getattr(function_or_class, "__module__", "").startswith("megatron.core.")
