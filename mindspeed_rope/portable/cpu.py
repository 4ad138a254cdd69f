"""Let code that was written for one CUDA device run on the CPU.

`torch.cuda.is_available()` stays false and tensors report their true device, so torch itself and
the choice of RoPE back end are not misled.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from mindspeed_rope.megatron.releases import YARN, yarn_enters_device
from mindspeed_rope.patching import PatchManager

_FACTORIES = """
    arange as_tensor empty empty_like eye full full_like linspace ones ones_like rand rand_like
    randint randn randn_like randperm tensor zeros zeros_like
    Tensor.new_empty Tensor.new_full Tensor.new_ones Tensor.new_tensor Tensor.new_zeros
""".split()  # noqa: SIM905


class _Finished:
    """A stream or an event. CPU work is complete when its call returns, so nothing waits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    def record_event(self, event: _Finished | None = None) -> _Finished:
        return event or self

    def synchronize(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


_STAND_INS: dict[str, object] = {
    "torch.cuda:current_device": _returning(0),
    "torch.cuda:set_device": _returning(None),
    "torch.cuda:synchronize": _returning(None),
    "torch.cuda:Event": _Finished,
    "torch.cuda:Stream": _Finished,
    "torch.cuda:current_stream": _returning(_Finished()),
    "torch.cuda:default_stream": _returning(_Finished()),
    "torch.cuda:stream": _returning(contextlib.nullcontext()),
    "torch.cuda:is_current_stream_capturing": _returning(False),
    "torch.cuda:memory_stats": lambda device=None: defaultdict(int),
    "torch.cuda:manual_seed": torch.default_generator.manual_seed,
    "torch.cuda:get_rng_state": _get_rng_state,
    "torch.cuda.random:get_rng_state": _get_rng_state,
    "torch.cuda:set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "torch.cuda.nvtx:range_push": _returning(0),
    "torch.cuda.nvtx:range_pop": _returning(0),
    "torch:Tensor.cuda": lambda self, *args, **kwargs: self,
    "torch:Tensor.pin_memory": lambda self: self,
    "torch:Tensor.record_stream": _returning(None),
}


def register(patches: PatchManager) -> None:
    """Declare the patches that send CUDA's work to the CPU."""
    for target, stand_in in _STAND_INS.items():
        patches.register(target, _returning(stand_in), "there is no CUDA device", aliases=False)
    for name in _FACTORIES:
        patches.register(f"torch:{name}", _creating_on_cpu, "device='cuda'", aliases=False)
    patches.register("torch:Tensor.to", _moving_to_cpu, "device='cuda'")
    patches.register(
        "megatron.core.tensor_parallel.random:CudaRNGStatesTracker.fork",
        _without_rng_warning,
        "the CPU generator is the device's, so it is meant to change inside a fork",
    )
    if yarn_enters_device():
        patches.register(
            f"{YARN}:YarnRotaryEmbedding.__init__",
            _built_on_cpu,
            "it calls torch.device(0), which a CPU-only build of torch refuses",
        )
    start_up = "megatron.training.initialize"
    patches.register(
        f"{start_up}:initialize_megatron",
        lambda initialize: functools.partial(initialize, allow_no_cuda=True),
        "it asserts that CUDA is available",
        optional=True,
    )
    for name in "_initialize_distributed", "_set_random_seed":
        patches.register(
            f"{start_up}:{name}",
            mock.patch("torch.cuda.device_count", _returning(1)),
            "with no device it skips the model-parallel set-up",
            optional=True,
        )


def _is_cuda(device: object) -> bool:
    # A bare index, such as current_device() returns, means a CUDA device to torch.
    return type(device) is int or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )


def _creating_on_cpu(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(create)
    def on_cpu(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return create(*args, **kwargs)

    return on_cpu


def _moving_to_cpu(move: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    move = _creating_on_cpu(move)

    @functools.wraps(move)
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and _is_cuda(args[0]):
            args = ("cpu", *args[1:])
        return move(self, *args, **kwargs)

    return to


def _built_on_cpu(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.arguments["use_cpu_initialization"] = True
        init(*call.args, **call.kwargs)

    return __init__


def _without_rng_warning(fork: Callable[..., Any]) -> Callable[..., Any]:
    logger = logging.getLogger(fork.__module__)

    def is_news(record: logging.LogRecord) -> bool:
        return "CPU RNG state changed" not in record.getMessage()

    @contextlib.contextmanager
    def quiet_fork(*args: Any, **kwargs: Any) -> Iterator[None]:
        outermost = is_news not in logger.filters
        logger.addFilter(is_news)
        try:
            with fork(*args, **kwargs):
                yield
        finally:
            if outermost:
                logger.removeFilter(is_news)

    return quiet_fork
