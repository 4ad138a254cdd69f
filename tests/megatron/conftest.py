"""These tests run against real megatron-core: the installed one, or any on PYTHONPATH."""

import importlib
from unittest.mock import Mock

import pytest

import mindspeed_rope
from mindspeed_rope import samples


@pytest.fixture(scope="module", autouse=True)
def megatron_on_this_host():
    with samples.model_support():
        yield


@pytest.fixture(autouse=True)
def stock_again():
    yield
    mindspeed_rope.unpatch_all()


@pytest.fixture
def rope():
    """Megatron's rope_utils, patched, with fusion left to each config."""
    mindspeed_rope.patch_all()
    return importlib.import_module("megatron.core.models.common.embeddings.rope_utils")


@pytest.fixture
def as_rank(monkeypatch):
    """Make this process one rank of a context-parallel group. RoPE itself sends nothing."""
    from megatron.core import parallel_state

    def become(rank, size):
        group = Mock(rank=lambda: rank, size=lambda: size)
        for name, value in (("group", group), ("rank", rank), ("world_size", size)):
            monkeypatch.setattr(
                parallel_state, f"get_context_parallel_{name}", lambda *_, v=value, **__: v
            )

    return become
