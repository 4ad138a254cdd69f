import pytest

from mindspeed_rope.models import norms


@pytest.fixture(autouse=True)
def offline_and_fused_at_any_size(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(norms, "MIN_ELEMENTS", dict.fromkeys(norms.MIN_ELEMENTS, 0))
