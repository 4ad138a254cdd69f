"""Transformer Engine's and apex's norm modules: their fields, methods, homes and result dtypes."""

import sys
import types

import torch
from torch import nn
from torch.nn import functional

TE_OPS, APEX = "transformer_engine.pytorch.ops", "apex.normalization.fused_layer_norm"


def defined_in(module, function):
    """`function`, as if the source of `module` held it."""
    return types.FunctionType(function.__code__, globals() | {"__name__": module})


def normalize(x, weight, bias, eps):
    """In fp32, as the kernels do. With a bias it is LayerNorm."""
    wide, size = x.float(), weight.shape
    if bias is None:
        return functional.rms_norm(wide, size, weight.float(), eps).to(x.dtype)
    return functional.layer_norm(wide, size, weight.float(), bias.float(), eps).to(x.dtype)


class _Parameters(nn.Module):
    has_bias = False

    def __init__(self, hidden_size, eps, config):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size))
        if self.has_bias:
            self.bias = nn.Parameter(torch.zeros(hidden_size))
        self.configure(hidden_size, config)


def _te_configure(self, hidden_size, config):
    self.zero_centered_gamma = config.layernorm_zero_centered_gamma


def _te_forward(self, x):
    return self.op_forward(x)


def _te_op_forward(self, x):
    device = x.device.type
    autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else self.weight.dtype
    weight = self.weight.to(dtype).float() + self.zero_centered_gamma
    return normalize(x.to(dtype), weight, getattr(self, "bias", None), self.eps)


def _apex_configure(self, hidden_size, config):
    self.normalized_shape = torch.Size([hidden_size])
    self.memory_efficient = config.memory_efficient_layer_norm


def _apex_forward(self, x):
    return normalize(x, self.weight, getattr(self, "bias", None), self.eps)


class _ApexFunction:
    """What Megatron's own FusedLayerNorm calls."""

    @staticmethod
    def forward(ctx, x, weight, bias, shape, eps):
        raise NotImplementedError

    @staticmethod
    def apply(x, weight, bias, shape, eps):
        return normalize(x, weight, bias, eps)


def install(monkeypatch):
    """Each class by a short name. Only leaf modules appear, so Megatron finds no library."""
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm

    def publish(module, name, **members):
        if module not in sys.modules or not hasattr(sys.modules[module], "stands_in"):
            monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        cls = type(name, (_Parameters,), members | {"has_bias": "Layer" in name})
        vars(sys.modules[module]).update({name: cls, "stands_in": True})
        return cls

    found, forward = {}, defined_in(f"{TE_OPS}.op", _te_forward)
    for kind, file, name in (("rms", "rmsnorm", "RMSNorm"), ("layer", "layer_norm", "LayerNorm")):
        module = f"{TE_OPS}.basic.{file}"
        op_forward = defined_in(module, _te_op_forward)
        op = publish(module, name, configure=_te_configure, forward=forward, op_forward=op_forward)
        found[f"te-{kind}"] = type(name, (op,), {})  # The public module extends the operation.
        apex_forward = defined_in(APEX, _apex_forward)
        found[f"apex-{kind}"] = publish(
            APEX, f"Fused{name}", configure=_apex_configure, forward=apex_forward
        )
    home = sys.modules[FusedLayerNorm.__module__]
    monkeypatch.setattr(home, "HAVE_FUSED_LAYER_NORM", True)
    monkeypatch.setattr(home, "FusedLayerNormAffineFunction", _ApexFunction, raising=False)
    return found | {"megatron-apex": FusedLayerNorm}
