"""Serve RoPE beside MindSpeed and MindSpeed-LLM, and leave their other features alone.

Their patch manager replaces Megatron's dispatcher and rotation outright, before or after
`patch_all()`. So we wrap their replacements where they define them. A version of those that we know
is served whole. Any other runs, and reaches our kernels through MindSpeed's operator.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..import_hook import ImportHook
from ..ops.rope.standalone import rotary_mul
from ..patching import PatchManager
from . import calls, dispatcher, replacements, yarn
from .config import ASKED, fusion_wanted
from .options import state
from .replacements import Call

Function = Callable[..., Tensor]
Meaning = Callable[[Call], "Call | None"]

_PACKAGES = ("megatron", "megatron_adaptor", "mindspeed", "mindspeed_llm")
_FUSED_ROPE = "mindspeed.core.fusions.fused_rope"
_OPERATOR = "mindspeed.ops.npu_rotary_position_embedding"
_LLM_ROPE = "mindspeed_llm.core.models.common.embeddings.rotary_pos_embedding"

# MindSpeed always takes MLA's order from the config, whatever the release's default.
_CONFIGS_ORDER: dict[str, Any] = {"mla_rotary_interleaved": None}


def register(patches: PatchManager) -> None:
    for target, wrap in (
        (f"{_FUSED_ROPE}:apply_rotary_pos_emb", _wrap_dispatcher),
        (f"{_FUSED_ROPE}:apply_rotary_pos_emb_bshd", _wrap_rotation),
        (f"{_LLM_ROPE}:apply_rotary_pos_emb_bshd", _wrap_rotation),
        (f"{_OPERATOR}:npu_rotary_position_embedding", _wrap_operator),
    ):
        patches.register(target, wrap, "serve MindSpeed's RoPE calls", lazy=True)


_waiting: list[ImportHook] = []


def when_megatron_may_load(apply: Callable[[], None]) -> None:
    """Call `apply`, which imports Megatron: now, unless that could be too early for MindSpeed.

    MindSpeed must put its stand-ins for Transformer Engine and apex in place before Megatron looks
    for them. So where it is installed, wait for the end of the import that brings Megatron in.
    """
    stop_waiting()
    if "megatron.core" in sys.modules or importlib.util.find_spec("mindspeed") is None:
        return apply()
    _waiting.append(ImportHook.after_packages(_PACKAGES, "megatron.core", apply))


def stop_waiting() -> bool:
    """Cancel a call that waits for Megatron. False if none was made."""
    if not _waiting:
        return False
    _waiting.pop().remove()
    return True


def _arguments() -> Any:
    """What MindSpeed's functions read: Megatron's arguments, or without a parser its own."""
    return importlib.import_module("mindspeed.args_utils").get_full_args()


def _mindspeed(call: Call) -> Call | None:
    """MindSpeed's rotation. Our YaRN scale for a model replaces its scale for the process."""
    if call.mla_order and getattr(call.config, "rotary_percent", 1) < 1:
        return None  # It reorders the whole head before it cuts off the rotary part.
    args = _arguments()
    ours = state.options.rope_scaling_type or yarn.is_marked(call.config)
    if ours or getattr(args, "rope_scaling_type", None) != "yarn":
        return call
    weights = args.rope_scaling_mscale, args.rope_scaling_mscale_all_dim
    return call._replace(mscale=yarn.amplitude(args.yarn_scaling_factor, *weights))


def _mindspeed_llm(call: Call) -> Call | None:
    """MindSpeed-LLM's rotation, whose scaling types each replace the caller's scale."""
    args = _arguments()
    if args.use_glm_rope:
        return None  # Its table holds cos and sin, so only the rotation itself can serve it.
    if args.rope_scaling_type == "yarn":
        weights = args.rope_scaling_mscale, args.rope_scaling_mscale_all_dim
        return call._replace(mscale=yarn.amplitude(args.rope_scaling_factor, *weights))
    if args.rope_scaling_type != "longrope":
        return call
    length = args.rope_scaling_original_max_position_embeddings
    if args.long_mscale and args.short_mscale:
        scale = args.long_mscale if args.seq_length > length else args.short_mscale
    else:
        scale = math.sqrt(1 + math.log(max(args.max_position_embeddings / length, 1), length))
    return call._replace(mscale=scale)


# By `replacements.digest`.
DISPATCHERS = {
    "b6989676c85ad4ea",  # MindSpeed 2.1 to 26.1, for Megatron 0.12.1
    "5cef41a539e5ad43",  # Its branches for Megatron 0.14 and 0.15
    "d633fd96907ce296",  # Its branches for Megatron 0.16 to 0.18
}
ROTATIONS: dict[str, Meaning] = {
    "75d05c7d96260332": _mindspeed,  # MindSpeed 2.2 to 26.1, and those branches
    "b28b300c107913f7": _mindspeed_llm,  # MindSpeed-LLM 26.0 and 26.1
}


def _wanted(config: Any = None) -> bool:
    """Whether anyone asked for fusion. YaRN counts, since its scale has to be the model's."""
    fusing = dispatcher.is_fusing() if config is None else fusion_wanted(config)
    return calls.megatron.patched and bool(
        fusing
        or state.options.rope_scaling_type
        or yarn.is_marked(config)
        or getattr(_arguments(), "use_fused_rotary_pos_emb", False)
    )


def _wrap_dispatcher(theirs: Function) -> Function:
    known = replacements.digest(theirs) in DISPATCHERS

    @functools.wraps(theirs)
    def dispatch(t: Tensor, freqs: Tensor, config: Any, *args: Any, **kwargs: Any) -> Tensor:
        wanted = _wanted(config)
        if known and wanted and config.apply_rope_fusion:
            # It would clear the flag too, for want of apex, and the request would be lost.
            config.apply_rope_fusion = False
            setattr(config, ASKED, True)
        found = (
            known
            and wanted
            and not (config.multi_latent_attention and freqs.shape[-1] < t.shape[-1])
            and len(args) <= 3
            and kwargs.keys() <= {"cu_seqlens", "mscale", "cp_group"}
            and calls.resolve(t, freqs, config, *args, **kwargs | _CONFIGS_ORDER)
        )
        if found:
            return dispatcher.rotate(t, (found[0],), found[1], found[2])
        with yarn.scope(config), dispatcher.fusing(wanted):
            return theirs(t, freqs, config, *args, **kwargs)

    return dispatch


def _wrap_rotation(theirs: Function) -> Function:
    meaning = ROTATIONS.get(replacements.digest(theirs))
    if meaning is None:
        return theirs

    @functools.wraps(theirs)
    def rotation(
        t: Tensor,
        freqs: Tensor,
        rotary_interleaved: bool = False,
        multi_latent_attention: bool = False,
        mscale: float = 1.0,
    ) -> Tensor:
        if meaning is _mindspeed_llm and _arguments().use_glm_rope and _wanted():
            tokens, pairs = t.shape[0], freqs.shape[-2]
            tables = freqs[:tokens].view(tokens, -1, 1, pairs, 2).movedim(-1, 0)
            cos, sin = tables.repeat_interleave(2, -1)
            return dispatcher.rotate(
                t, (cos, sin), calls.make_rotation(True, False, False, 1.0, False)
            )
        call = None
        cut_differs = multi_latent_attention and freqs.shape[-1] < t.shape[-1]
        if _wanted() and not (cut_differs and meaning is _mindspeed):
            call = meaning(Call(None, mscale, rotary_interleaved, False, True, False))
        if call is None:
            return theirs(t, freqs, rotary_interleaved, multi_latent_attention, mscale)
        scale = float(yarn.table_scale(call.mscale))
        turn = calls.make_rotation(rotary_interleaved, multi_latent_attention, False, scale, False)
        return dispatcher.rotate(t, (freqs,), turn)

    vars(rotation)["meaning"] = meaning
    replacements.KNOWN[replacements.digest(rotation)] = lambda function, call: function.meaning(
        call
    )
    return rotation


def _wrap_operator(theirs: Function) -> Function:
    @functools.wraps(theirs)
    def operator(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
        if not calls.megatron.patched or mode not in (0, 1):
            return theirs(x, cos, sin, mode)
        return rotary_mul(x, cos, sin, ("half", "interleave")[mode])

    return operator
