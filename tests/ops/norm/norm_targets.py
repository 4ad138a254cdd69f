"""The back ends that have both passes of AdaLayerNorm."""

import pytest

from tests.targets import TARGETS


def on_targets(*backends):
    """Narrow the `target` fixture to these back ends."""
    chosen = [target for target in TARGETS if target.backend in backends]
    names = [f"{target.backend}-{target.device}" for target in chosen]
    return pytest.mark.parametrize("target", chosen, ids=names, indirect=True)


on_trainable = on_targets("torch", "numba", "triton")
