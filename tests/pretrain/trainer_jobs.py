"""Run training jobs in processes of their own: Megatron's trainer starts only once in each.

They are forked from one server for each kind of host, which has done the slow imports. The CPU's
has not imported this package.
"""

import argparse
import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import re
import runpy
import socket
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.portable import ascend_host

ROOT = Path(__file__).resolve().parents[2]
PRETRAIN = ["-m", "mindspeed_rope", "pretrain"]
RUN = ["-m", "mindspeed_rope", "run"]
# Few and small steps, with the default head width so that all jobs share compiled kernels.
TINY = "--hidden-size 64 --num-attention-heads 2 --seq-length 32 --train-iters 4".split()  # noqa: SIM905
MROPE = ["--position-embedding-type", "mrope", "--mrope-section", 4, 6, 6]
SCRIPT = str(ROOT / "scripts" / "pretrain_gpt.py")


@dataclass
class Job:
    """What the last rank did."""

    status: int
    out: str
    err: str
    losses: list
    weights: dict
    group_left: bool
    """Whether the process group outlived the job."""

    @property
    def calls(self):
        """The closing summary's RoPE calls by back end."""
        line = re.search(r"RoPE calls by back end: (.*)", self.out)[1]
        return {name: int(count) for name, count in re.findall(r"(\w+) (\d+)", line)}


def launch(*argv, ranks=1, cwd=None, status=0, setup=None, host="cpu"):
    """Run `python ARGV...` on `ranks` processes, in the environment that torchrun gives them.

    `host` is "cpu" or "ascend". Each rank calls `setup`, a module's function, first.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(rank)) for rank in range(ranks)]
        # Unpickled by the ranks, so that the server does not import a test's module.
        job = [str(word) for word in argv], cwd, pickle.dumps(setup)
        statuses = _server(host).submit(_fork, folders, job).result()
        logs = [[(folder / name).read_text() for name in ("out", "err")] for folder in folders]
        assert statuses == [status] * ranks, "".join(text for log in logs for text in log)
        return Job(status, *logs[-1], *torch.load(folders[-1] / "record"))


@functools.cache
def _server(host):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _warm_up, (host,))


def _warm_up(host):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if host == "ascend":
            from mindspeed_rope import portable

            ascend_host.install()
            portable.enable()  # Megatron cannot be imported there without it.
            portable.disable()
        else:
            from numba.core.registry import cpu_target

            cpu_target.target_context.refresh()
        for module in "training.datasets.providers", "core.tokenizers.text", "training":
            importlib.import_module(f"megatron.{module}")
    # Megatron's parser reads its help texts from the source of some forty classes, every time.
    from megatron.training import argument_utils, arguments

    factory, texts = argument_utils.ArgumentGroupFactory, {}
    read = factory._get_field_docstrings
    factory._get_field_docstrings = lambda self, cls: (
        texts[cls] if cls in texts else texts.setdefault(cls, read(self, cls))
    )
    arguments.add_megatron_arguments(argparse.ArgumentParser())
    gc.freeze()  # Megatron collects garbage, which would copy every page of the server's.


def _fork(folders, job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    processes = []
    for rank, folder in enumerate(folders):
        folder.mkdir()
        env = shared | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": len(folders)}
        args = folder, env if len(folders) > 1 else {}, *job
        processes.append(multiprocessing.get_context("fork").Process(target=_rank, args=args))
        processes[-1].start()
    for process in processes:
        process.join(240)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def _rank(folder, env, argv, cwd, setup):
    from megatron.training import training

    for descriptor, name in (1, "out"), (2, "err"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update({name: str(value) for name, value in env.items()})
    os.chdir(cwd or folder)
    torch.set_num_threads(1)
    atexit._clear()  # The server's.
    losses, weights, train_step = [], {}, training.train_step

    def recording_step(forward_step, batches, model, *args, **kwargs):
        result = train_step(forward_step, batches, model, *args, **kwargs)
        if result[0]:
            losses.append(float(result[0]["lm loss"]))
        weights.update({name: p.detach().clone() for name, p in model[0].named_parameters()})
        return result

    training.train_step = recording_step
    try:
        if setup := pickle.loads(setup):
            setup()
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__")
        else:
            sys.argv = argv
            sys.path.insert(0, str(Path(argv[0]).parent))
            runpy.run_path(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # As the interpreter would, and multiprocessing does not.
        torch.save((losses, weights, torch.distributed.is_initialized()), folder / "record")
