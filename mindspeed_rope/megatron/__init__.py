"""The patches to Megatron, which is imported only when they are applied."""

from __future__ import annotations

import functools

from ..patching import PatchManager
from . import (
    attention,
    config,
    dispatcher,
    embeddings,
    flags,
    frameworks,
    mindspeed,
    mla,
    mla_layer,
    options,
    packed_tables,
    qkv,
    releases,
    tables,
    yarn,
)


@functools.cache
def manager() -> PatchManager:
    """Every patch, declared once."""
    patches = PatchManager(releases.describe)
    for part in (
        config,
        dispatcher,
        packed_tables,
        frameworks,
        attention,
        mla,
        mla_layer,
        qkv,
        embeddings,
        tables,
        yarn,
        flags,
        mindspeed,
    ):
        part.register(patches)
    return patches


def patch_all(
    *,
    use_fused_rotary_pos_emb: bool = False,
    backend: str | None = None,
    rounding: str | None = None,
    scope: str = "layer",
    use_fused_mla_rope: bool = False,
    rope_scaling_type: str | None = None,
    yarn_scaling_factor: float = 1.0,
    rope_scaling_beta_fast: float = 32,
    rope_scaling_beta_slow: float = 1,
    rope_scaling_mscale: float = 1.0,
    rope_scaling_mscale_all_dim: float = 0.0,
    rope_scaling_original_max_position_embeddings: int | None = None,
) -> None:
    """Give Megatron fused RoPE. Call this before its arguments are parsed or a config is built.

    Each keyword is the default of the command-line flag of that name (`--rope-backend`,
    `--rope-rounding` and `--rope-fusion-scope` for `backend`, `rounding` and `scope`). What
    `configure` has set stays unless it is named here. A second call replaces the keywords and
    patches nothing twice. Raises `ParametersInvalid` for a bad value, and `PatchError` if the
    installed Megatron lacks a target; nothing has changed then.
    """
    named = {name: value for name, value in locals().items() if value is not None}
    keywords = options.Options(**named)
    mindspeed.when_megatron_may_load(lambda: manager().apply())
    options.state.set_keywords(keywords, named)


def unpatch_all() -> None:
    """Restore stock Megatron, and forget the keywords and flags."""
    waited = mindspeed.stop_waiting()
    if manager().applied:
        manager().undo()
    elif not waited:
        return
    options.state.clear()
