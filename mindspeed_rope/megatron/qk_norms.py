"""What a layer's query and key norm modules compute, so that a kernel can take their place."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.norm.modules import known_norm
from ..ops.rope import HeadNorm, Norm
from ..patching import home_of
from ..runtime import backends, settings, torch_private
from ..runtime.operation import Declined
from . import releases

NO_NORM = HeadNorm()

_APEX = "apex.normalization.fused_layer_norm"
_TE_OPS = "transformer_engine.pytorch.ops"
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class _Class(NamedTuple):
    """A norm class of another library."""

    module: str
    name: str
    kind: str
    helper: str = "forward"
    """The method that does the arithmetic."""
    forward_module: str = ""
    """Where `forward` is defined, if it is inherited."""


_CLASSES = (
    _Class("megatron.core.transformer.identity_op", "IdentityOp", "none"),
    *(_Class(module, "L2Norm", "rms", "_norm") for module in releases.L2_NORM_HOMES),
    *(_Class(module, "FusedLayerNorm", "layer") for module in releases.APEX_NORM_HOMES),
    _Class(_APEX, "FusedLayerNorm", "layer"),
    _Class(_APEX, "FusedRMSNorm", "rms"),
    _Class(_APEX, "MixedFusedLayerNorm", "layer"),
    _Class(_APEX, "MixedFusedRMSNorm", "rms"),
    _Class(f"{_TE_OPS}.basic.layer_norm", "LayerNorm", "layer", "op_forward", f"{_TE_OPS}.op"),
    _Class(f"{_TE_OPS}.basic.rmsnorm", "RMSNorm", "rms", "op_forward", f"{_TE_OPS}.op"),
)

_result_dtypes: dict[tuple[Any, ...], torch.dtype] = {}


def read(module: Any, head_size: int) -> HeadNorm | str:
    """The norm over each head that calling `module` is, or why we cannot tell.

    Hooks and parameters change, so ask at every call, and call `await_parameters` before using it.
    """
    if module is None:
        return NO_NORM
    if not torch_private.calls_forward_only(module, but_forward_hooks=True):
        return "has a global or backward hook, or a forward of its own"
    before, after = torch_private.forward_hooks(module)
    for hook in before:
        if not _gathers_parameters(hook):
            return f"has the hook {_hook_name(hook)}"
    for hook in after:
        if not _lists_called_modules(hook):
            return f"has the hook {_hook_name(hook)}"

    fields, cls = vars(module), type(module)
    known = _class_of(cls)
    if known is None:
        found = known_norm(module, but_forward_hooks=True)
        if found is None or module.eps is None:
            return f"is a {cls.__module__}.{cls.__name__} whose code we do not know"
        kind, eps, weight, bias = found
        zero_centered = False
    elif known.helper in fields:
        return f"has a {known.helper} of its own"
    elif known.kind == "none":
        return NO_NORM
    else:
        kind, eps = known.kind, module.eps
        weight = None if known.name == "L2Norm" else module.weight
        bias = module.bias if kind == "layer" else None
        zero_centered = known.module != _APEX and fields.get("zero_centered_gamma", False)
        # Such a norm saves its output, where the kernel would keep the whole projection.
        in_config = getattr(fields.get("config"), "memory_efficient_layer_norm", False)
        if in_config or fields.get("memory_efficient"):
            return "saves less for its backward pass than a fused norm"

    if weight is None:
        spans_a_head = tuple(fields.get("normalized_shape", (head_size,))) == (head_size,)
    else:
        spans_a_head = weight.shape == (head_size,)
    if not spans_a_head:
        return "does not span one head"
    for parameter in (weight, bias):
        if parameter is not None and not (
            type(parameter) in _PLAIN_TENSORS and parameter.is_contiguous()
        ):
            return "has a sharded or wrapped parameter"
    return HeadNorm(Norm(kind, eps, bool(zero_centered)), weight, bias)


def reason_to_keep(config: Any, device: torch.device) -> str | None:
    """Why this job is better served by the modules, whichever they are."""
    if config.cpu_offloading:
        return "cpu_offloading moves only what Transformer Engine's norms mark"
    if getattr(config, "batch_invariant_mode", False):
        return "batch_invariant_mode needs the norms to round as they do in inference"
    # Elsewhere on a GPU, torch's separate operators would replace the modules' own kernels.
    if device.type == "cuda" and (why := _triton_obstacle(device, settings.current().backend)):
        return f"only the triton back end fuses QK norms on a GPU, and {why}"
    return None


@torch_private.constant_when_compiled
def _triton_obstacle(device: torch.device, setting: str) -> str | None:
    if "triton" not in backends.candidates(setting, "rope", device.type):
        return f"the back end is {setting}"
    if isinstance(failure := backends.load("triton"), str):
        return failure
    return _device_obstacle(device)


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    from ..backends.triton.launcher import check_supported

    try:
        check_supported(device)
    except Declined as reason:
        return str(reason)
    return None


def await_parameters(module: Any) -> None:
    """Run the pre-hooks that `read` accepted. They wait for an overlapped all-gather."""
    if module is not None:
        for hook in torch_private.forward_hooks(module)[0]:
            hook(module, ())


def keeps_dtype(module: Any, norm: HeadNorm, x: Tensor) -> bool:
    """Whether the module's result for heads of `x` has x's dtype, as the kernel's has.

    Under autocast or with wider weights, that differs between libraries and between their versions,
    so the module is asked once.
    """
    if norm is NO_NORM:
        return True
    weight, device = norm.weight, x.device
    if weight is not None and weight.device != device:  # Its initialization is deferred.
        return False
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    if not autocast and (weight is None or weight.dtype == x.dtype):
        return True
    if torch.compiler.is_compiling():
        return False
    key = type(module), x.dtype, None if weight is None else weight.dtype, device.type, autocast
    if key not in _result_dtypes:
        shape = getattr(module, "normalized_shape", (1,)) if weight is None else weight.shape
        with torch.no_grad():
            _result_dtypes[key] = module.forward(x.new_zeros(1, 1, 1, *shape)).dtype
    return _result_dtypes[key] == x.dtype


@torch_private.constant_when_compiled
def _gathers_parameters(hook: Callable[..., Any]) -> bool:
    return home_of(hook) == releases.DATA_PARALLEL and hook.__qualname__ == releases.GATHER_HOOK


@torch_private.constant_when_compiled
def _lists_called_modules(hook: Callable[..., Any]) -> bool:
    """Transformer Engine's, while it warms up a CUDA graph. That must run what gets captured."""
    return home_of(hook) == "transformer_engine.pytorch.graph" and hook.__name__ == "hook_fn"


def _hook_name(hook: Any) -> str:
    """The same for every layer, which a `repr` with an address is not."""
    return getattr(hook, "__qualname__", type(hook).__name__)


@torch_private.constant_when_compiled
def _class_of(cls: Any) -> _Class | None:
    helper = getattr(cls, "op_forward", None) or getattr(cls, "_norm", cls.forward)
    return _identify(cls, cls.forward, helper)


@functools.lru_cache(maxsize=256)
def _identify(cls: type, forward: Any, helper: Any) -> _Class | None:
    """The library class whose code `cls` runs. An override or a patch lives in another module."""
    for known in _CLASSES:
        # Not `getattr`, which a placeholder or a deprecated module answers.
        base: Any = getattr(sys.modules.get(known.module), "__dict__", {}).get(known.name)
        if (
            base in cls.__mro__
            and forward is base.forward
            and _home(forward) == (known.forward_module or known.module)
            and helper is getattr(base, known.helper, None)
            and _home(helper) == known.module
        ):
            return known
    return None


def _home(function: Any) -> str | None:
    """Megatron has some of its methods compiled."""
    home = home_of(function)
    return home_of(inspect.unwrap(function)) if (home or "").startswith("torch._dynamo") else home
