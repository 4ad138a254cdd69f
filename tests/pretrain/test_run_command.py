"""`mindspeed-rope run`, and the diff for those who would rather edit their script."""

import functools
import subprocess

import pytest

from mindspeed_rope import ParametersInvalid
from mindspeed_rope.pretrain.run import main
from tests.pretrain.trainer_jobs import ROOT, RUN, TINY, launch

FLAGS = """
    --num-layers 1 --max-position-embeddings 32 --micro-batch-size 2 --lr 1e-3 --eval-iters 0
    --position-embedding-type rope --mock-data --tokenizer-type NullTokenizer --vocab-size 128
    --num-workers 0
""".split()  # noqa: SIM905

# Written for a GPU, and with no knowledge of this package.
USER_SCRIPT = """
from functools import partial

import neighbour
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, losses, pretrain
from megatron.training.datasets.providers import build_gpt_datasets


def step(batches, model):
    batch = {name: tensor.cuda(non_blocking=True) for name, tensor in next(batches).items()}
    out = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return out, partial(losses.language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    args = arguments.parse_and_validate_args()
    print("chosen:", args.distributed_backend, args.transformer_impl, neighbour.NAME)
    data = argument_utils.gpt_data_config_from_args(args)
    model = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    pretrain(config, build_gpt_datasets, ModelType.encoder_or_decoder, step)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'beside the script'\n")
    (tmp_path / "pretrain_gpt.py").write_text(USER_SCRIPT)
    return tmp_path / "pretrain_gpt.py"


def test_an_unmodified_script_trains_fused(script):
    job = launch(*RUN, script, *TINY, *FLAGS)

    assert "chosen: gloo local beside the script" in job.out
    assert f"loss {job.losses[0]:.6f} -> {job.losses[-1]:.6f} in 4 iterations" in job.out
    assert job.calls == {"numba": 4 * 2}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_unmodified_script_trains_and_resumes_on_ascend(script, tmp_path, ranks):
    job = functools.partial(launch, *RUN, script, *TINY, *FLAGS, ranks=ranks)
    saving = ["--save", tmp_path / "saved", "--load", tmp_path / "saved", "--save-interval", 2]
    first = job(*saving, "--exit-interval", 2, host="ascend")
    second = job(*saving, host="ascend")

    assert "chosen: nccl local" in first.out  # torch_npu turns nccl into hccl.
    assert set(first.calls) == set(second.calls) == {"npu"}
    assert first.losses + second.losses == pytest.approx(job().losses, abs=1e-5)


def test_a_script_keeps_its_process_group_until_it_has_exited(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import atexit, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "atexit.register(lambda: print('ranks at exit:', dist.get_world_size()))\n"
    )
    job = launch(*RUN, script)

    assert "ranks at exit: 1" in job.out
    assert not job.group_left


def test_typed_flags_beat_portable_defaults_and_the_exit_status_is_kept(tmp_path):
    script = tmp_path / "flags.py"
    script.write_text(
        "from megatron.training.arguments import parse_args\n"
        "args = parse_args()\n"
        "print(args.distributed_backend, args.transformer_impl, args.rope_backend)\n"
        "raise SystemExit(7)\n"
    )
    typed = "--distributed-backend=nccl --transformer-impl transformer_engine --rope-backend torch"
    job = launch(*RUN, script, *typed.split(), status=7)

    assert job.out.splitlines()[-1] == "nccl transformer_engine torch"


@pytest.mark.parametrize(("argv", "message"), [([], "SCRIPT"), (["absent.py"], "absent.py")])
def test_a_missing_script_is_named(argv, message):
    with pytest.raises(ParametersInvalid, match=message):
        main(argv)


def _enable_portable():
    from mindspeed_rope import portable

    portable.enable()


@pytest.mark.slow
def test_the_diff_makes_a_script_fuse(script):
    diff = ROOT / "patches" / "pretrain_gpt.diff"
    subprocess.run(["git", "apply", diff], cwd=script.parent, check=True)
    with script.open("a") as file:
        file.write("    import mindspeed_rope; print(mindspeed_rope.call_counts())\n")

    job = launch(script, *TINY, *FLAGS, setup=_enable_portable)
    assert job.out.splitlines()[-1] == "{'numba': 8}"
