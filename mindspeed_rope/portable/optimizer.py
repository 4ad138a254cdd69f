"""Let the distributed optimizer resume when it wraps torch's Adam rather than a fused one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mindspeed_rope.patching import PatchManager


def register(patches: PatchManager) -> None:
    patches.register(
        "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.state_dict",
        _with_initial_state,
        "loading reads Adam's step count before torch has created it",
    )


def _with_initial_state(state_dict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(state_dict)
    def initialised_state_dict(self: Any) -> Any:
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam | torch.optim.AdamW) and not adam.state:
            for group in adam.param_groups:
                for parameter in group["params"]:
                    adam.state[parameter] = {
                        "step": torch.tensor(0.0),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }
        return state_dict(self)

    return initialised_state_dict
