"""What a back end is asked to compute for AdaLayerNorm.

A back end that has it offers `decline_norm(norm)` and `normalize(norm)`. Unless it declines every
call that `trains`, it also offers `norm_grads(norm, grad, wanted)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .memory import empty


class Norm(NamedTuple):
    """A checked, non-empty `(normalized(x)·weight + bias)·(1 + scale) + shift`.

    The tensors have any strides, and each any float dtype. The result is a new contiguous tensor
    like `x`. `norm_grads` returns one like each of the five tensors that is `wanted`, and None for
    the others. It is never asked for the gradient of a shift per token, which is `grad` itself, and
    must not read the values of `shift`.
    """

    x: Tensor
    """[B, S, H]."""
    weight: Tensor | None
    bias: Tensor | None
    """[H]."""
    scale: Tensor
    shift: Tensor
    """[B, 1, H] or [B, S, H]."""
    eps: float
    trains: bool
    """This is a backward pass, or one may follow."""

    def empty_grads(self, wanted: Sequence[bool]) -> list[Tensor | None]:
        return [
            empty(tensor.shape, tensor) if want and tensor is not None else None
            for tensor, want in zip(self[:5], wanted, strict=True)
        ]
