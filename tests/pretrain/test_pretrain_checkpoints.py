"""Saving and resuming, with the patch and in a process that cannot import this package."""

import functools
import sys

import pytest

from tests.pretrain.trainer_jobs import PRETRAIN, ROOT, TINY, launch

pytestmark = pytest.mark.slow

DROPOUT = ["--hidden-dropout", 0.1, "--attention-dropout", 0.1]
DISTRIBUTED = ["--bf16", "--use-distributed-optimizer"]
HALF_WAY = ["--exit-interval", 2, "--save-interval", 2]


@pytest.mark.parametrize(
    ("flags", "host", "ranks"),
    [
        pytest.param(DROPOUT, "cpu", 1, id="dropout"),
        pytest.param(DISTRIBUTED, "cpu", 1, id="distributed"),
        pytest.param(DROPOUT, "ascend", 1, id="ascend"),
        pytest.param(DROPOUT + DISTRIBUTED, "ascend", 2, id="two npus"),
    ],
)
def test_resuming_continues_exactly(tmp_path, flags, host, ranks):
    job = functools.partial(launch, *PRETRAIN, *TINY, *flags, host=host, ranks=ranks)
    whole = job()
    first = job(*HALF_WAY, "--save", tmp_path)
    second = job("--load", tmp_path)

    assert "in 2 iterations" in first.out
    assert not first.group_left
    if ranks == 1:  # The first rank prints these.
        assert "successfully saved" in first.out
        assert "successfully loaded" in second.out
        assert max(len(part.out.splitlines()) for part in (first, second)) < 10
    assert first.losses + second.losses == whole.losses
    assert all(weight.equal(whole.weights[name]) for name, weight in second.weights.items())


@pytest.fixture
def stock_script(tmp_path):
    """Stock Megatron's trainer. It needs our CPU shims, so it gets a copy under another name."""
    shims = tmp_path / "shims"
    for part in (
        "portable/*.py",
        "pretrain/*.py",
        "errors.py",
        "patching.py",
        "import_hook.py",
        "megatron/releases.py",
    ):
        for source in (ROOT / "mindspeed_rope").glob(part):
            copy = shims / source.relative_to(ROOT / "mindspeed_rope")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(source.read_text().replace("mindspeed_rope", "shims"))
    (shims / "__init__.py").write_text("call_counts = dict\n")
    script = tmp_path / "stock.py"
    script.write_text(
        "import sys\n"
        "from shims.pretrain.command import prepared\n"
        "with prepared([*sys.argv[1:], '--no-rope-fusion']) as train:\n"
        "    train()\n"
    )
    return script


def _forbid_this_package():
    assert "mindspeed_rope" not in sys.modules
    sys.modules["mindspeed_rope"] = None


@pytest.mark.parametrize("layout", ["torch_dist", "torch"])
def test_checkpoints_pass_between_patched_and_stock(tmp_path, stock_script, layout):
    folder = tmp_path / "checkpoints"
    flags = [*TINY, "--ckpt-format", layout, "--save", folder, "--load", folder]
    patched = [*PRETRAIN, *flags, "--use-fused-rotary-pos-emb"]

    whole = launch(*PRETRAIN, *TINY)
    parts = [
        launch(*patched, "--exit-interval", 1),
        launch(stock_script, *flags, "--exit-interval", 3, setup=_forbid_this_package),
        launch(*patched),
    ]

    assert [len(part.losses) for part in parts] == [1, 2, 1]
    assert [bool(part.calls) for part in parts] == [True, False, True]
    assert [loss for part in parts for loss in part.losses] == pytest.approx(whole.losses, abs=1e-5)
