"""How the installed release's attention layers call the dispatcher, read from their code."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from types import CellType
from typing import Any

from torch import Tensor

from .releases import ATTENTION


class AttentionBody:
    """The method of `Attention` that projects, rotates and attends."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.module: Any = importlib.import_module(ATTENTION)
        names = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
        self._keeps_scale = "_yarn_concentration_factor" in names  # From 0.19.
        self._has_scale = hasattr(self.module, "_yarn_get_concentration_factor_from_config")
        self._groups = _groups_name(names)
        self._resolves_group = "resolve_cp_group" in names  # From 0.20.
        self._passes_length = "max_seqlen_kv" in names  # From 0.20.

    def mscale(self, layer: Any) -> float:
        if self._keeps_scale:
            return layer._yarn_concentration_factor
        if self._has_scale:  # From 0.15.
            return self.module._yarn_get_concentration_factor_from_config(layer.config)
        return 1.0

    def rope_arguments(self, layer: Any, packed: Any, offsets: Tensor | None) -> dict[str, Any]:
        """What it passes besides the tensor and its angles."""
        arguments = {"config": layer.config, "cu_seqlens": offsets, "mscale": self.mscale(layer)}
        if self._groups:
            group = getattr(layer, self._groups).cp
            if self._resolves_group and packed is not None:
                group = self.module.resolve_cp_group(group, packed)
            arguments["cp_group"] = group
        if self._passes_length and offsets is not None:
            q_length, k_length = packed.max_seqlen_q, packed.max_seqlen_kv
            if q_length is not None and k_length is not None:
                # Comparing a tensor with itself would wait for its device.
                same = q_length is k_length
                arguments["max_seqlen"] = q_length if same else max(q_length, k_length)
        return arguments


class MlaAssembly:
    """The nested function of an MLA layer that up-projects, rotates and concatenates."""

    def __init__(self, function: Any, layer: Any) -> None:
        self._layer, self._globals = layer, function.__globals__
        self._names, self._cells = function.__code__.co_names, closed_over(function)
        # From 0.19 the order is a keyword, whose name is among the function's constants.
        self._names_order = any(
            isinstance(constant, tuple) and "mla_rotary_interleaved" in constant
            for constant in function.__code__.co_consts
        )

    def variable(self, name: str, default: Any = None) -> Any:
        return self._cells[name].cell_contents if name in self._cells else default

    def rope_arguments(self) -> dict[str, Any]:
        """What it passes to the dispatcher besides the tensor and its angles."""
        groups = _groups_name(self._names)
        group = self.variable("runtime_cp_group", groups and getattr(self._layer, groups).cp)
        arguments = {
            "config": self._layer.config,
            "cu_seqlens": self.variable("cu_seqlens_q"),
            "mscale": self.variable("mscale", 1.0),
            "cp_group": group,
            "max_seqlen": self.variable("rope_freqs_max_seqlen"),
        }
        return arguments | {"mla_rotary_interleaved": True} if self._names_order else arguments

    def cuts_table(self) -> bool:
        """Whether it keeps only as many rows as it has tokens. Before 0.14 it always does."""
        if self.variable("packed_seq_params") is None:
            return True
        group = self.variable("runtime_cp_group")
        return (self._layer.config.context_parallel_size if group is None else group.size()) == 1

    def up_project(self, q_latent: Tensor, kv_latent: Tensor) -> tuple[Tensor, Tensor]:
        layer, normalizes = self._layer, "kv_layernorm" in self._names  # From 0.13 to 0.15.
        if layer.config.q_lora_rank is None:
            q, _ = layer.linear_q_proj(q_latent)
        else:
            q_latent = layer.q_layernorm(q_latent) if normalizes else q_latent
            q = self._project(layer.linear_q_up_proj, q_latent)
        kv_latent = layer.kv_layernorm(kv_latent) if normalizes else kv_latent
        return q, self._project(layer.linear_kv_up_proj, kv_latent)

    def _project(self, linear: Any, x: Tensor) -> Tensor:
        if "_up_proj_input" in self._names:  # From 0.20.
            x = self._globals["_up_proj_input"](linear, x)
        return linear(x)[0]


def closed_over(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _groups_name(names: tuple[str, ...]) -> str | None:
    """The layer's attribute that holds its process groups. Release 0.12 has none."""
    if "pg_collection" in names:  # From 0.15.
        return "pg_collection"
    return "model_comm_pgs" if "model_comm_pgs" in names else None
