"""`torch.npu`. Only the names in `__all__` replace those of `torch.cuda`."""

import contextlib
from collections import defaultdict
from types import SimpleNamespace

import torch

# Absent here as in torch_npu's list: _lazy_call, _lazy_init, default_generators, nvtx, cudart,
# device_memory_used and power_draw.
__all__ = """
    Event Stream current_device current_stream default_stream device device_count empty_cache
    get_device_capability get_device_name get_device_properties get_rng_state initial_seed
    is_available is_bf16_supported is_current_stream_capturing is_initialized manual_seed
    manual_seed_all max_memory_allocated max_memory_reserved memory_allocated memory_reserved
    memory_stats reset_peak_memory_stats set_device set_rng_state set_stream stream synchronize
""".split()  # noqa: SIM905

_DEVICES = 8
_current = 0
default_generators = (torch.default_generator,) * _DEVICES


def _answering(value):
    return lambda *args, **kwargs: value


is_available = is_initialized = is_bf16_supported = _answering(True)
is_current_stream_capturing = _answering(False)
device_count = _answering(_DEVICES)
get_device_name = _answering("Ascend910B3")
# Newer releases read it from TORCH_NPU_DEVICE_CAPABILITY, which is unset by default.
get_device_capability = _answering(None)
get_device_properties = _answering(
    SimpleNamespace(name=get_device_name(), total_memory=2**36, major=None, minor=None)
)
synchronize = empty_cache = reset_peak_memory_stats = set_stream = _answering(None)
memory_allocated = max_memory_allocated = memory_reserved = max_memory_reserved = _answering(0)
memory_stats = _answering(defaultdict(int))
manual_seed = manual_seed_all = torch.default_generator.manual_seed
initial_seed = torch.default_generator.initial_seed


def _lazy_call(call):
    call()


def current_device():
    return _current


def set_device(index):
    global _current
    _current = index if isinstance(index, int) else torch.device(index).index
    assert 0 <= _current < _DEVICES, "Invalid device id"


def get_rng_state(device="npu"):
    return torch.get_rng_state()


def set_rng_state(new_state, device="npu"):
    torch.set_rng_state(new_state)


class device(contextlib.nullcontext):
    pass


class Event:
    __init__ = record = wait = synchronize = _answering(None)
    query = _answering(True)


class Stream:
    __init__ = wait_event = wait_stream = synchronize = _answering(None)
    query = _answering(True)

    def record_event(self, event=None):
        return event or Event()


stream = contextlib.nullcontext
current_stream = default_stream = _answering(Stream())
