"""Run training jobs in processes of their own: Megatron's trainer starts only once in each.

They are forked from a server that has imported Megatron, and not this package.
"""

import multiprocessing
import os
import re
import runpy
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
PRETRAIN = ["-m", "mindspeed_rope", "pretrain"]
# Few and small steps, with the default head width so that all jobs share compiled kernels.
TINY = "--hidden-size 64 --num-attention-heads 2 --seq-length 32 --train-iters 4".split()  # noqa: SIM905
SCRIPT = str(ROOT / "scripts" / "pretrain_gpt.py")

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["megatron.training", "megatron.core.tokenizers.text", "numba"])


@dataclass
class Job:
    """What the last rank did."""

    status: int
    out: str
    err: str
    losses: list
    weights: dict

    @property
    def calls(self):
        """The closing summary's RoPE calls by back end."""
        line = re.search(r"RoPE calls by back end: (.*)", self.out)[1]
        return {name: int(count) for name, count in re.findall(r"(\w+) (\d+)", line)}


def launch(*argv, ranks=1, cwd=None, status=0, setup=None):
    """Run `python ARGV...` on `ranks` processes, in the environment that torchrun gives them."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        processes = []
        for rank in range(ranks):
            env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            folder = Path(scratch, str(rank))
            folder.mkdir()
            args = [str(word) for word in argv], env if ranks > 1 else {}, cwd, folder, setup
            processes.append(_server.Process(target=_child, args=args))
            processes[-1].start()
        for process in processes:
            process.join(120)
            process.kill()
            process.join()
        out, err = ((folder / name).read_text() for name in ("out", "err"))
        assert [process.exitcode for process in processes] == [status] * ranks, out + err
        return Job(status, out, err, *torch.load(folder / "record"))


def _child(argv, env, cwd, folder, setup):
    from megatron.training import training

    for descriptor, name in (1, "out"), (2, "err"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update({name: str(value) for name, value in env.items()})
    os.chdir(cwd or folder)
    torch.set_num_threads(1)
    losses, weights, train_step = [], {}, training.train_step

    def recording_step(forward_step, batches, model, *args, **kwargs):
        result = train_step(forward_step, batches, model, *args, **kwargs)
        if result[0]:
            losses.append(float(result[0]["lm loss"]))
        weights.update({name: p.detach().clone() for name, p in model[0].named_parameters()})
        return result

    training.train_step = recording_step
    try:
        if setup:
            setup()
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__")
        else:
            sys.argv = argv
            sys.path.insert(0, str(Path(argv[0]).parent))
            runpy.run_path(argv[0], run_name="__main__")
    finally:
        torch.save((losses, weights), folder / "record")
