"""Run a model before and after it is patched, and see which kernels ran."""

import collections
import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import mindspeed_rope
from mindspeed_rope.ops.norm import api as norm_api
from mindspeed_rope.ops.rope import api as rope_api

RANDOM_SEED = 1


def randomized(model):
    """Norms start at 1 and gates at 0, which would hide a wrong one."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and (parameter.dim() < 2 or not parameter.any()):
                size = parameter.abs().mean().item() or 1.0
                parameter.add_(torch.randn_like(parameter), alpha=0.2 * size)
    return model.eval()


@contextlib.contextmanager
def launches(backend="numba"):
    """Counts forward launches by what they compute, and checks who served them."""
    counts, before = collections.Counter(), mindspeed_rope.call_counts()

    def rope(operation, options, backend, tensors):
        counts["RoPE"] += 1
        counts["QK norm"] += options[3].kind != "none"
        return run(operation, options, backend, tensors)

    def norm(operation, options, backend, tensors):
        counts["residual"] += tensors[1] is not None
        counts["modulation"] += tensors[-1] is not None and tensors[-2] is not None
        counts["norm"] += options[0] != "none"
        return run(operation, options, backend, tensors)

    run = rope_api.run
    with mock.patch.object(rope_api, "run", rope), mock.patch.object(norm_api, "run", norm):
        yield counts
    for kind in [kind for kind, count in counts.items() if not count]:
        del counts[kind]
    served = collections.Counter(mindspeed_rope.call_counts()) - collections.Counter(before)
    assert set(served) == ({backend} if counts else set()), served


def outputs(model, inputs):
    torch.manual_seed(RANDOM_SEED)
    result = model(**inputs)
    leaves = tree_leaves(result.to_tuple()[0] if hasattr(result, "logits") else result)
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]


def outputs_and_gradients(model, inputs):
    found = outputs(model, inputs)
    model.zero_grad()
    generator = torch.Generator().manual_seed(RANDOM_SEED)
    sum(
        (y * torch.randn(y.shape, generator=generator).to(y.device)).sum() for y in found
    ).backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {f"output {i}": y.detach() for i, y in enumerate(found)} | grads


def assert_same(found, expected, tolerance=2e-4):
    """Each tensor by its own norm. A gradient that should be zero is noise, and has a floor."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(value.float().norm() for value in expected.values())
    for name, value in expected.items():
        assert found[name].dtype == value.dtype, name
        error = (found[name].float() - value.float()).norm()
        size = value.float().norm()
        assert error <= tolerance * (size if "output" in name else max(size, floor)), name


def patch_and_compare(model, inputs, tolerance=2e-4, expected=None, backend="numba"):
    """The report, and the launches of one forward pass."""
    expected = expected or outputs_and_gradients(model, inputs)
    report = mindspeed_rope.patch_model(model)
    with launches(backend) as counts:
        found = outputs_and_gradients(model, inputs)
    assert_same(found, expected, tolerance)
    return report, counts
