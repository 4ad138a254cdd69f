"""Call the installed release's dispatcher by one set of option names."""

import inspect

import pytest
import torch
from megatron.core import package_info
from megatron.core.models.common.embeddings import rope_utils

from mindspeed_rope import samples
from tests.reference import ORDERS

RELEASE = package_info.MINOR
DEVICE = samples.default_device()
KERNELS = {"cpu": "numba", "cuda": "triton", "npu": "npu"}[DEVICE.type]
YARN = {"rope_scaling_type": "yarn", "yarn_scaling_factor": 4}
YARN |= {"rope_scaling_original_max_position_embeddings": 8}
_PARAMETERS = inspect.signature(rope_utils.apply_rotary_pos_emb).parameters


def since(release):
    return pytest.mark.skipif(release > RELEASE, reason=f"Megatron has this from 0.{release}")


def apply(x, freqs, fused, order="half", cu=None, **options):
    """Skips the test if it needs an option that this release lacks."""
    interleaved, mla, restore = ORDERS[order]
    config = samples.config(apply_rope_fusion=fused, rotary_interleaved=interleaved)
    options["mla_output_remove_interleaving"] = restore
    if "mla_rotary_interleaved" in _PARAMETERS:
        options["mla_rotary_interleaved"] = mla
    else:
        config.multi_latent_attention = mla
    options = {name: value for name, value in options.items() if value not in (None, False)}
    if missing := options.keys() - _PARAMETERS.keys():
        pytest.skip(f"this release has no {missing}")
    if isinstance(cu, list):
        cu = torch.tensor(cu, dtype=torch.int32, device=x.device)
    return rope_utils.apply_rotary_pos_emb(x, freqs, config, cu, **options)


def passes(x, freqs, grad, *args, **options):
    """The output and the gradients."""
    x = x.detach().requires_grad_()
    y = apply(x, freqs, *args, **options)
    return y, *torch.autograd.grad(y, [t for t in (x, freqs) if t.requires_grad], grad.to(y))
