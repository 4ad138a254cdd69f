import json

import pytest

from mindspeed_rope import cli, doctor
from mindspeed_rope.doctor import checks
from mindspeed_rope.megatron import manager
from mindspeed_rope.runtime import backends, plans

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
    # Three steps of two layers, with one call each way. Megatron's MLA hooks are two calls.
    calls = [check["detail"].partition("calls ")[2] for check in trained]
    assert calls == ["{'numba': 12}"] * 3 + ["{'numba': 24}"]
    assert not manager().applied


def test_a_kernel_with_a_wrong_sign_fails_the_kernel_and_the_model_checks(monkeypatch, capsys):
    numba = backends.load("numba")
    plan_rope = numba.plan_rope

    def wrong(spec):
        def bind(call):
            rotation = call.options.rotation
            rotation = rotation._replace(sin_scale=-rotation.sin_scale)
            return plan_rope(spec)(call._replace(options=call.options._replace(rotation=rotation)))

        return bind

    monkeypatch.setattr(numba, "plan_rope", wrong)
    plans.forget()
    try:
        assert cli.main(["doctor"]) == 1
    finally:
        plans.forget()
    lines = capsys.readouterr().out.splitlines()
    kernels = [line for line in lines if "numba: " in line]
    assert len(kernels) == 14 and all(line.startswith("FAILED") for line in kernels)
    assert sum(line.startswith("FAILED") and "GPT" in line for line in lines) == 4
    assert not any(line.startswith("FAILED") and "torch: " in line for line in lines)


def test_a_missing_target_is_reported_beside_the_kernels(monkeypatch):
    monkeypatch.delattr("megatron.core.models.common.embeddings.rope_utils.apply_rotary_pos_emb")
    report = doctor.examine()
    (failed,) = (check for check in report["checks"] if not check["passed"])
    assert "cannot patch" in failed["detail"] and len(report["checks"]) > 10
