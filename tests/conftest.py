import hypothesis
import pytest
import torch
from targets import TARGETS, running_on

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=lambda target: f"{target.backend}-{target.device}")
def target(request):
    """Each back end in turn, chosen by name, so that it serves a call or raises."""
    with running_on(request.param) as chosen:
        yield chosen
