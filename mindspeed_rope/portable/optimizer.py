"""Let the distributed optimizer resume when it wraps torch's Adam rather than a fused one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mindspeed_rope.patching import PatchManager

_TORCH_ADAM = torch.optim.Adam, torch.optim.AdamW


def register(patches: PatchManager) -> None:
    optimizer = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
    patches.register(
        f"{optimizer}.load_state_dict",
        _with_own_steps,
        "all parameters get one step tensor, which torch then advances once for each",
    )
    patches.register(
        f"{optimizer}.state_dict",
        _with_initial_state,
        "loading reads Adam's step count before torch has created it",
    )


def _with_initial_state(state_dict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(state_dict)
    def initialised_state_dict(self: Any) -> Any:
        adam = self.optimizer
        if isinstance(adam, _TORCH_ADAM) and not adam.state:
            for group in adam.param_groups:
                for parameter in group["params"]:
                    adam.state[parameter] = {
                        "step": torch.tensor(0.0),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }
        return state_dict(self)

    return initialised_state_dict


def _with_own_steps(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load_state_dict)
    def load(self: Any, *args: Any, **kwargs: Any) -> None:
        load_state_dict(self, *args, **kwargs)
        if isinstance(self.optimizer, _TORCH_ADAM):
            for state in self.optimizer.state.values():
                state["step"] = state["step"].clone()

    return load
