"""Portable mode on the stand-in Ascend host, and what that host refuses without it."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

from mindspeed_rope import portable
from tests.portable.test_portable_host import default_flags, install
from tests.pretrain.trainer_jobs import PRETRAIN, ROOT, RUN, TINY, launch


@pytest.fixture
def on_ascend(tmp_path):
    """Call a function of this module in a job's process."""
    (tmp_path / "nothing.py").touch()
    return lambda check, ranks=1: launch(
        tmp_path / "nothing.py", setup=check, host="ascend", ranks=ranks
    )


def _stock_megatron_fails():
    from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
    from megatron.training.dist_signal_handler import get_device

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    assert torch.cuda.get_device_capability() is None
    assert torch.ones(1, device="cuda").type() == "torch.npu.FloatTensor"
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        dist.all_reduce(torch.ones(1, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="bitwise"):
        dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.all_reduce(torch.ones(2, 3).T)
    with pytest.raises(RuntimeError, match="0 active drivers"):
        bias_swiglu_impl(torch.ones(2, 8), None)
    with pytest.raises(RuntimeError):
        get_device()
    with pytest.raises(RuntimeError, match="NVTX"):
        torch.cuda.nvtx.range_push("step")


def test_without_portable_mode_the_host_refuses(on_ascend):
    on_ascend(_stock_megatron_fails)


def _float64_is_reduced():
    portable.enable()
    dist.init_process_group("nccl")
    first_only, start = dist.new_group([0]), 1.8e9 + 2**-20
    mine = [start + dist.get_rank(), -dist.get_rank()]
    for op, expected in {
        "MIN": [start, -1],
        "MAX": [start + 1, 0],
        "SUM": [2 * start + 1, -1],
        "AVG": [start + 0.5, -0.5],
        "PRODUCT": [start * (start + 1), 0],
    }.items():
        tensor = torch.tensor(mine, dtype=torch.float64, device="cuda")
        assert dist.all_reduce(tensor, op=getattr(dist.ReduceOp, op)) is None
        assert tensor.tolist() == expected
    scalar = torch.tensor(1.0, dtype=torch.float64)
    dist.all_reduce(scalar, async_op=True).wait()
    dist.all_reduce(scalar, group=first_only)
    assert scalar.item() == 2
    torch.cuda.nvtx.range_push("step")


def test_float64_is_reduced_in_place_and_in_full_precision(on_ascend):
    on_ascend(_float64_is_reduced, ranks=2)


def _transformer_engine_is_used():
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    monkeypatch, forward = pytest.MonkeyPatch(), DotProductAttention.forward
    install(monkeypatch, "transformer_engine")
    assert not any("Transformer Engine" in part for part in portable.enable())
    assert default_flags(monkeypatch) == ("nccl", "transformer_engine", False)
    assert DotProductAttention.forward is forward


def test_transformer_engine_npu_is_the_default_where_it_is_installed(on_ascend):
    on_ascend(_transformer_engine_is_used)


def _checkpoints_are_copied_at_once():
    # As Megatron has it up to 0.19.
    class FileSystemWriterAsync:
        preload_tensors = staticmethod(lambda buckets, non_blocking=True: (buckets, non_blocking))

    module = install(
        pytest.MonkeyPatch(), "megatron.core.dist_checkpointing.strategies.filesystem_async"
    )
    module.FileSystemWriterAsync = FileSystemWriterAsync
    portable.enable()
    assert FileSystemWriterAsync().preload_tensors(["bucket"], True) == (["bucket"], False)


def test_older_checkpoint_writers_get_unpinned_copies(on_ascend):
    on_ascend(_checkpoints_are_copied_at_once)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--exit-signal-handler --exit-duration-in-mins 1000 --eval-iters 1 --log-params-norm",
        "--fp16 --loss-scale 8 --seq-length 512 --recompute-granularity full "
        "--recompute-method uniform --recompute-num-layers 1",
        "--bf16 --num-experts 2 --swiglu --disable-bias-linear "
        "--moe-shared-expert-intermediate-size 32",
    ],
    ids=["signals", "recompute", "experts"],
)
def test_more_of_megatron_runs_as_on_a_cpu(flags):
    command = [*PRETRAIN, *TINY, "--micro-batch-size", 2, *flags.split()]
    job = launch(*command, host="ascend")

    assert set(job.calls) == {"npu"}
    assert job.losses == pytest.approx(launch(*command).losses, abs=1e-2)


def python(code, *argv, cwd):
    prologue = f"import sys; sys.path[:0] = {[str(cwd), str(ROOT)]}\n"
    command = [sys.executable, "-c", prologue + textwrap.dedent(code), *map(str, argv)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_fresh_process_starts_quietly_beside_an_apex_without_cuda(tmp_path):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").touch()
    (tmp_path / "apex" / "optimizers.py").write_text(
        "class FusedAdam:\n"
        "    def __init__(self, *args, **kwargs):\n"
        "        raise RuntimeError('apex.optimizers.FusedAdam requires cuda extensions')\n"
        "FusedSGD = FusedAdam\n"
    )
    code = """
        from tests.portable import ascend_host
        ascend_host.install()
        from mindspeed_rope.cli import main
        main(sys.argv[1:])
        import apex.optimizers
    """
    done = python(code, "pretrain", *TINY, cwd=tmp_path)

    assert done.stderr == ""
    assert "Ascend NPU" in done.stdout and "back end: npu" in done.stdout
    assert len(done.stdout.splitlines()) == 4


@pytest.mark.parametrize(
    "module", ["mindspeed.megatron_adaptor", "mindspeed_llm", "megatron_adaptor"]
)
def test_an_adaptor_keeps_its_own_workarounds(monkeypatch, module):
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def state():
        owners = torch, torch.cuda, torch.Tensor, dist, random
        return [dict(vars(owner)) for owner in (*owners, DistributedOptimizer, DotProductAttention)]

    portable.disable()
    before, flags = state(), default_flags(monkeypatch)
    try:
        portable.enable()
        install(monkeypatch, module)
        assert default_flags(monkeypatch) == flags, "it came second"
        portable.disable()
        assert portable.enable()[0].startswith("left to M")
        assert (state(), default_flags(monkeypatch)) == (before, flags), "it came first"
    finally:
        portable.disable()


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("import os, mindspeed.megatron_adaptor", True),
        ("from mindspeed import megatron_adaptor", True),
        ("from mindspeed.megatron_adaptor import repatch", True),
        ("if not __name__:\n    import mindspeed.megatron_adaptor", False),
    ],
)
def test_run_imports_a_scripts_adaptor_first(tmp_path, line, first):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed" / "__init__.py").touch()
    (tmp_path / "mindspeed" / "megatron_adaptor.py").write_text(
        "import sys\nrepatch = print('adapting', sys.argv[1:])\n"
    )
    (tmp_path / "train.py").write_text(line)
    out = launch(*RUN, tmp_path / "train.py", "--lr=1").out

    adapted = "adapting ['--lr=1']\nmindspeed-rope: portable mode: left to MindSpeed\n"
    assert out.startswith(adapted if first else "mindspeed-rope: portable mode: CPU")
