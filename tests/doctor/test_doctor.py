import json

import pytest

from mindspeed_rope import cli, doctor
from mindspeed_rope.runtime import backends, plans
from mindspeed_rope.doctor import checks
from mindspeed_rope.megatron import manager

pytestmark = pytest.mark.skipif(
    doctor.samples.default_device().type != "cpu", reason="it names the CPU's back ends"
)


@pytest.fixture(autouse=True)
def only_the_cpus_own_back_ends(monkeypatch):
    """Other tests put Triton's interpreter and vendor stand-ins within reach."""
    obstacle = checks.obstacle
    monkeypatch.setattr(
        checks,
        "obstacle",
        lambda name, *args: obstacle(name, *args) if name in ("numba", "torch") else "left out",
    )


def test_a_healthy_machine(capsys):
    assert cli.main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and report["versions"]["megatron"].startswith("megatron-core 0.")
    # Some patches wait for a framework, and some are for older releases.
    assert {p["state"] for p in report["patches"]} == {"applied", "waiting", "not needed"}
    assert all(
        p["state"] == "applied" for p in report["patches"] if "embeddings.rope_utils" in p["target"]
    )
    assert [b["name"] for b in report["backends"] if b["usable"]] == ["torch", "numba"]
    trained = [check for check in report["checks"] if check["name"].startswith("GPT")]
    assert len(trained) == 3 and all("{'numba': 24}" in check["detail"] for check in trained)
    assert not manager().applied


def test_a_kernel_with_a_wrong_sign_fails_the_kernel_and_the_model_checks(monkeypatch, capsys):
    numba = backends.load("numba")
    rotate = numba.rotate

    def wrong(call):
        rotation = call.rotation._replace(sin_scale=-call.rotation.sin_scale)
        return rotate(call._replace(rotation=rotation))

    monkeypatch.setattr(numba, "rotate", wrong)
    assert cli.main(["doctor"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert sum("numba: " in line for line in failed) == 8
    assert sum("GPT" in line for line in failed) == 2


def test_a_missing_target_is_reported_beside_the_kernels(monkeypatch):
    monkeypatch.delattr("megatron.core.models.common.embeddings.rope_utils.apply_rotary_pos_emb")
    report = doctor.examine()
    (failed,) = (check for check in report["checks"] if not check["passed"])
    assert "cannot patch" in failed["detail"] and len(report["checks"]) > 10
