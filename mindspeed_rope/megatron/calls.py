"""What a call to Megatron's dispatcher means: a table, a rotation and each token's row."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import SymInt, Tensor

from ..errors import ParametersInvalid
from ..ops.checks import check_float
from ..ops.rope import Packed, Rotation
from ..ops.rope.positions import packed_rows
from ..ops.rope.spec import Positions
from ..patching import home_of, name_of
from . import releases, replacements, yarn
from .replacements import Call, is_replaced

Where = Tensor | tuple[Any, ...] | None
"""Rows, or the fields of a `Packed`: naming them would cost a Python call."""

BSHD, THD = "_apply_rotary_pos_emb_bshd", "_apply_rotary_pos_emb_thd"
FUSED, FUSED_THD = "fused_apply_rotary_pos_emb", "fused_apply_rotary_pos_emb_thd"
ROTATE_HALF, RANK_ROWS = "_rotate_half", "_get_thd_freqs_on_this_cp_rank"

IGNORES_MROPE = "ignores_mrope_section"
"""A plain attribute of a config with sections, whose model's table has a row for each position."""

_RELEASE_DEFAULT: Any = object()


class _Megatron:
    """The installed release, as it was when the patches were applied."""

    rope_utils: ModuleType
    parallel_state: ModuleType
    callees: tuple[tuple[str, Any], ...] = ()
    """The functions beneath the dispatcher, by name. Another package's is held as False."""
    patched = False
    mla_default: bool | None = None
    has_packed_order = True


megatron = _Megatron()
_rotations: dict[tuple[Any, ...], Rotation] = {}


def observe(patched: bool) -> None:
    megatron.patched = patched
    replacements.forget_warnings()
    if not patched:
        return
    megatron.rope_utils = importlib.import_module(releases.ROPE_UTILS)
    megatron.parallel_state = importlib.import_module("megatron.core.parallel_state")
    megatron.has_packed_order = releases.has_packed_order()
    names = vars(megatron.rope_utils)
    megatron.callees = tuple(
        (name, not is_replaced(names[name], name) and names[name])
        for name in (BSHD, THD, FUSED, FUSED_THD, ROTATE_HALF, RANK_ROWS)
        if name in names
    )


def resolve(
    t: Tensor,
    freqs: Tensor,
    config: Any,
    cu_seqlens: Tensor | None = None,
    mscale: float = 1.0,
    cp_group: Any = None,
    mla_rotary_interleaved: bool | None = _RELEASE_DEFAULT,
    inverse: bool = False,
    mla_output_remove_interleaving: bool = False,
    max_seqlen: Any = None,
) -> tuple[Tensor, Rotation, Where] | None:
    """The arguments of `rotate` for these of the dispatcher. Only t's length and rank are read.

    None means that the call has to run another package's function, whose meaning is unknown. This
    runs for every call, so its usual path calls no helper and no torch operation.
    """
    try:
        table_shape, tokens = freqs.shape, t.shape[0]
        rows = table_shape[0]
    except (AttributeError, IndexError):
        check_float("t", t)
        check_float("freqs", freqs)
        raise ParametersInvalid("t and freqs must each have an axis of tokens") from None

    mla_order = mla_rotary_interleaved
    if mla_order is _RELEASE_DEFAULT:
        mla_order = megatron.mla_default
    if mla_order is None:
        mla_order = config.multi_latent_attention
    interleaved, by_offsets = config.rotary_interleaved, cu_seqlens is not None

    sections = config.mrope_section
    if sections is not None:
        if rows == 3 and len(table_shape) == 4 and table_shape[3] == sum(sections):
            freqs = _table_from_raw_mrope(freqs, config)
            table_shape = freqs.shape
            rows = table_shape[0]
        other_type = getattr(config, "position_embedding_type", "mrope") != "mrope"
        if other_type or getattr(config, IGNORES_MROPE, False):
            sections = None

    for name, function in megatron.callees:
        if getattr(megatron.rope_utils, name) is not function:
            plain = mscale == 1.0 and not (mla_order or inverse or sections)
            asked = Call(config, mscale, interleaved, mla_order, rows == tokens, by_offsets)
            call = _through_replacements(asked, plain)
            if call is None:
                return None
            mscale, interleaved, mla_order = call.mscale, call.interleaved, call.mla_order
            by_offsets = call.by_offsets
            break

    if getattr(config, yarn.MARKER, False):
        fields = config.yarn_rotary_scaling_factor, config.yarn_mscale, config.yarn_mscale_all_dim
        mscale = yarn.known_scales.get((mscale, *fields)) or yarn.config_scale(config, mscale)
    key = interleaved, mla_order, mla_output_remove_interleaving, float(mscale), inverse
    rotation = _rotations.get(key) or make_rotation(*key)

    if cu_seqlens is None:
        if rows > tokens and len(table_shape) == 4 == t.dim():
            freqs = freqs[:tokens]  # As Transformer Engine does.
        return freqs if len(table_shape) <= t.dim() else without_heads(freqs, t), rotation, None

    if len(table_shape) != 4 or table_shape[1] != 1:
        raise ParametersInvalid(
            f"freqs has shape {list(table_shape)}; with cu_seqlens it must be [rows, 1, 1, width]"
        )
    # mRoPE makes a row for each token: of this rank, or of the whole batch.
    if not by_offsets or (sections and rows == tokens):
        return freqs, rotation, None
    if cp_group is None:
        cp_group = megatron.parallel_state.get_context_parallel_group()
    cp_size, cp_rank = cp_group.size(), cp_group.rank()
    covers_batch = rows >= tokens * cp_size
    if sections and covers_batch:
        return freqs, rotation, (cu_seqlens, cp_size, cp_rank, True, None)

    if max_seqlen is not None and not isinstance(max_seqlen, (int, SymInt)):
        if isinstance(max_seqlen, Tensor) and not _can_read(max_seqlen):
            if covers_batch:
                packed = Packed(cu_seqlens, cp_size, cp_rank, None, None)
                return freqs, rotation, _rows_chosen_on_device(t, rows, packed, max_seqlen)
            max_seqlen = None
        else:
            max_seqlen = int(max_seqlen)
    # Megatron takes any table longer than max_seqlen for one in packed order. One that is shorter
    # than the batch can be that only if it ends where the last sequence does, which None asks.
    per_token: bool | None = None
    if not megatron.has_packed_order or (max_seqlen is not None and rows <= max_seqlen):
        per_token = False
    elif max_seqlen is not None and covers_batch:
        per_token = True
    return freqs, rotation, (cu_seqlens, cp_size, cp_rank, per_token, max_seqlen)


def make_rotation(
    interleaved: bool, mla_order: bool, restore_order: bool, scale: float, inverse: bool
) -> Rotation:
    rotation = Rotation(
        bool(interleaved),
        bool(mla_order),
        bool(mla_order and restore_order),
        cos_scale=scale,
        sin_scale=-scale if inverse else scale,
    )
    if not torch.compiler.is_compiling() and len(_rotations) < 256:
        _rotations[interleaved, mla_order, restore_order, scale, inverse] = rotation
    return rotation


def without_heads(freqs: Tensor, t: Tensor) -> Tensor:
    """`freqs` without its axis of heads, if `t` has none."""
    return freqs.squeeze(-2) if freqs.dim() == t.dim() + 1 > 1 and freqs.shape[-2] == 1 else freqs


def replaced(*names: str) -> dict[str, Any]:
    """Those of `rope_utils`' functions that are another package's at this moment."""
    held = {name: getattr(megatron.rope_utils, name, None) for name in names}
    return {name: function for name, function in held.items() if is_replaced(function, name)}


def describe_replaced() -> str:
    found = replaced(*(name for name, _ in megatron.callees))
    return ", ".join(f"{name} by {name_of(function)}" for name, function in found.items())


def _through_replacements(call: Call, plain: bool) -> Call | None:
    """The same call in terms of Megatron's own functions, if every replacement is known.

    A `plain` call has no option that Transformer Engine lacks.
    """
    if call.config.apply_rope_fusion and replaced(FUSED, FUSED_THD):
        return None
    fused_branch = call.config.apply_rope_fusion and plain
    if fused_branch and home_of(getattr(megatron.rope_utils, FUSED, None)) in releases.FUSED_HOMES:
        return call  # Without us, the unfused functions would not run either.
    names = (THD, RANK_ROWS, BSHD, ROTATE_HALF) if call.by_offsets else (BSHD, ROTATE_HALF)
    for function in replaced(*names).values():
        meaning = replacements.KNOWN.get(replacements.digest(function))
        # Under apply_rope_fusion, these packages pass the tables that Transformer Engine needs.
        translated = meaning and (call if fused_branch else meaning(function, call))
        if translated is None:
            return None
        call = translated
    return call


def _can_read(number: Tensor) -> bool:
    return number.is_cpu and not torch.compiler.is_compiling()


def _rows_chosen_on_device(t: Tensor, rows: int, packed: Packed, max_seqlen: Tensor) -> Tensor:
    """Each token's row by Megatron's rule, without waiting for `max_seqlen`."""
    cu_seqlens, ranks = packed.cu_seqlens.to(t.device), (packed.cp_size, packed.cp_rank)
    continuing, restarting = (
        packed_rows(cu_seqlens, t.shape[0], rows, Positions("packed", order, *ranks))
        for order in ("batch", "sequence")
    )
    return torch.where(max_seqlen < rows, continuing, restarting)


def _table_from_raw_mrope(raw: Tensor, config: Any) -> Tensor:
    """[tokens, batch, 1, width] from angles for time, height and width: [3, batch, tokens, pairs].

    Megatron's dev branch passes these. Qwen2-VL gives each axis a run of pairs; Qwen3-VL deals the
    pairs to the axes in turn.
    """
    sections = list(config.mrope_section)
    raw = raw.transpose(1, 2).unsqueeze(3)
    if not getattr(config, "mrope_interleaved", False):
        if config.rotary_interleaved:
            runs = raw.repeat_interleave(2, -1).split(sections * 2, -1)
        else:
            runs = raw.split(sections, -1) * 2
        return torch.cat([run[index % 3] for index, run in enumerate(runs)], -1)
    pairs = raw[0].clone()
    for axis in (1, 2):
        dealt = slice(axis, 3 * sections[axis], 3)
        pairs[..., dealt] = raw[axis, ..., dealt]
    return pairs.repeat_interleave(2, -1) if config.rotary_interleaved else pairs.tile(2)
