import pytest

from mindspeed_rope.models import instance


@pytest.fixture(autouse=True)
def offline_and_fused_at_any_size(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(instance, "MIN_ELEMENTS", dict.fromkeys(instance.MIN_ELEMENTS, 0))
