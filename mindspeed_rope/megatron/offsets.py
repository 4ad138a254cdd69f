"""Whether queries and keys are packed alike, so that one launch can rotate both.

Megatron-Bridge moves `cu_seqlens_q` and `cu_seqlens_kv` to the device one by one, and CUDA graphs
give each a buffer of its own. So equal offsets are often separate tensors.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import torch_private

DIFFER = "cu_seqlens_q and cu_seqlens_kv are not known to be equal"


class _Comparison(NamedTuple):
    tensors: tuple[Tensor, ...] = ()
    """Kept alive, so that the ids in `stamp` are not reused."""
    stamp: tuple[int | None, ...] = ()
    equal: bool = False


_latest = _Comparison()


def are_equal(q: Tensor | None, k: Tensor | None) -> bool:
    """Separate tensors on a device cost one wait, which all layers of a micro-batch share."""
    global _latest
    if q is k:
        return True
    if q is None or k is None or torch.compiler.is_compiling():
        return False
    if q.shape != k.shape or q.device != k.device:
        return False
    if k.is_cpu:
        return torch.equal(q, k)
    if q.is_set_to(k):
        return True
    latest = _latest
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        # A capture cannot wait. It follows its warm-up, and every replay checks that.
        if latest.equal:
            message = "cu_seqlens_q and cu_seqlens_kv differ; use --rope-fusion-scope rotation"
            torch_private.assert_later((q == k).all(), message)
        return latest.equal
    stamp = id(q), id(k), torch_private.version(q), torch_private.version(k)
    if stamp != latest.stamp or None in stamp:
        latest = _latest = _Comparison((q, k), stamp, torch.equal(q, k))
    return latest.equal
