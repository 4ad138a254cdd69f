"""The public RoPE functions, two of them with the signatures of MindIE-SD and torch_npu."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...errors import ParametersInvalid
from ...runtime import settings, torch_private
from ...runtime.execution import plain_formula
from ...runtime.settings import check_choice
from ..checks import check_broadcast, check_eps, check_float
from .api import HeadNorm, rotate, rotate_qk
from .describe import MAX_AXES
from .operations import NO_PARAMETERS, ROPE, table_grads
from .reference import quarter_turn, widen_learned
from .spec import Norm, Options, Positions, Region, Rotation

_MODES = ("half", "interleave")
_ROTATIONS = {
    (interleaved, per_pair): Rotation(interleaved, per_pair=per_pair)
    for interleaved in (False, True)
    for per_pair in (False, True)
}


def rotary_position_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None = None,
    rotated_mode: str = "rotated_half",
    head_first: bool = False,
    fused: bool = True,
    *,
    per_pair: bool = False,
    position_ids: Tensor | None = None,
) -> Tensor:
    """`x·cos + R(x)·sin`, as a new contiguous tensor of x's dtype.

    x is [B,N,S,D] with `head_first`, and otherwise [B,S,N,D] or [S,B,N,D]; without B, it is
    [N,S,D] or [S,N,D]. cos and sin are [S,D], or have x's rank and broadcast to it. An [S,D] table
    follows the last axis but one with `head_first` and the last but two without, so [S,B,N,D]
    needs [S,1,1,D]. R pairs the two halves ("rotated_half") or adjacent channels
    ("rotated_interleaved"). `fused=False` is the plain torch formula.

    Tables take the further forms of `rotary_mul`. `position_ids` is [S] or [B,S].
    """
    check_choice("rotated_mode", rotated_mode, ("rotated_half", "rotated_interleaved"))
    _check_flags(head_first=head_first, fused=fused)
    check_float("x", x)
    if x.dim() not in (3, 4):
        raise ParametersInvalid(f"x has shape {list(x.shape)}; it must have 3 or 4 axes")
    tables, rotation = _tables(cos, sin, rotated_mode == "rotated_interleaved", per_pair)
    if position_ids is None:
        named = zip(("cos", "sin"), tables, strict=True)
        tables = tuple(_along_sequence(name, table, x, head_first) for name, table in named)
    elif isinstance(position_ids, Tensor) and position_ids.dim():
        position_ids = position_ids.unsqueeze(-2 if head_first else -1)
    tables, rows = _with_rows(tables, position_ids, x)
    if fused:
        return rotate(x, tables, rotation, rows)
    options = _options(rotation, "broadcast" if rows is None else "ids")
    tensors = x, None, None, *tables, rows, *NO_PARAMETERS
    return plain_formula(ROPE, options, tensors)[0]


def rotary_mul(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None = None,
    rotary_mode: str = "half",
    *,
    per_pair: bool = False,
    position_ids: Tensor | None = None,
) -> Tensor:
    """`x·cos + R(x)·sin`, as a new contiguous tensor of x's dtype.

    cos and sin each broadcast to x. If they are narrower than the head, they rotate its first
    channels. R pairs the two halves of those ("half") or adjacent ones ("interleave").

    With `per_pair` the tables have one entry for each pair. So has a complex `cos`, which holds
    sin too. With `position_ids` the tables are [positions, width], and `cos[position_ids]` is used.
    """
    check_choice("rotary_mode", rotary_mode, _MODES)
    tables, rotation = _tables(cos, sin, rotary_mode == "interleave", per_pair)
    tables, rows = _with_rows(tables, position_ids, x)
    return rotate(x, tables, rotation, rows)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    rotary_mode: str = "half",
    *,
    across_heads: bool = False,
    head_axis: int = -2,
    zero_centered: bool = False,
    per_pair: bool = False,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RMSNorm over each head where a weight is given, then `rotary_mul`, of q and k in one launch.

    q and k have up to four axes, and a weight is [head size]. With `across_heads`, one norm spans
    all the heads along `head_axis`, and a weight is [heads · head size]. With `zero_centered`, the
    gain is 1 + weight.
    """
    check_choice("rotary_mode", rotary_mode, _MODES)
    _check_flags(across_heads=across_heads, zero_centered=zero_centered)
    check_float("q", q)
    check_float("k", k, q)
    check_eps(eps)
    axis = 0
    if across_heads:
        if head_axis not in (*range(-q.dim(), -1), *range(q.dim() - 1)):
            raise ParametersInvalid(
                f"head_axis is {head_axis!r}; it must be a leading axis of q, {list(q.shape)}"
            )
        axis = head_axis if head_axis < 0 else head_axis - q.dim()
    tables, rotation = _tables(cos, sin, rotary_mode == "interleave", per_pair)
    norm = Norm("rms", eps, zero_centered, across_heads)
    q_norm, k_norm = _head_norm("q_weight", q_weight, norm), _head_norm("k_weight", k_weight, norm)
    q_tables, rows = _with_rows(tables, position_ids, q, axis)
    if _share_tokens(q, k, axis):
        query, key = rotate_qk(q, k, q_tables, rotation, rows, q_norm, k_norm, axis)
        return query, key
    (query,) = rotate_qk(q, None, q_tables, rotation, rows, q_norm, head_axis=axis)
    k_tables, rows = _with_rows(tables, position_ids, k, axis)
    return query, rotate_qk(k, None, k_tables, rotation, rows, k_norm, head_axis=axis)[0]


def rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients (dx, dcos, dsin) of `rotary_mul`, in the shapes and dtypes of its inputs.

    dcos and dsin are summed in fp32. Like any torch function, it can itself be differentiated.
    """
    check_choice("rotary_mode", rotary_mode, _MODES)
    rotation = _ROTATIONS[rotary_mode == "interleave", False]
    check_float("x", x)
    for name, tensor in (("grad", grad), ("cos", cos), ("sin", sin)):
        check_float(name, tensor, x)
    _with_rows((cos, sin), None, x)
    if grad.shape != x.shape:
        raise ParametersInvalid(
            f"grad has shape {list(grad.shape)}, but x has shape {list(x.shape)}"
        )
    grad, width = grad.to(x.dtype), cos.shape[-1] if cos.dim() else 0
    if x.dim() <= MAX_AXES:
        tensors = (x, None, None, cos, sin, None, *NO_PARAMETERS, grad, None, None, None)
        dcos, dsin = table_grads(
            _options(rotation), settings.current().backend, tensors, True, True
        )
    elif not cos.dim() or width % 2 or sin.shape[-1:] != cos.shape[-1:]:
        raise ParametersInvalid(
            f"cos has shape {list(cos.shape)} and sin {list(sin.shape)}; they must have the same "
            "even width"
        )
    # The transpose is the rotation by the partner's entry of sin, negated.
    pairs = sin.unflatten(-1, (width // 2, 2) if rotation.interleaved else (2, width // 2))
    partner = pairs.flip(-1 if rotation.interleaved else -2).flatten(-2)
    dx = rotate(grad, (cos, -partner), rotation)
    if x.dim() > MAX_AXES:
        wide = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
        dcos, dsin = (
            (grad[..., :width] * factor).sum_to_size(table.shape).to(table.dtype)
            for factor, table in ((wide, cos), (quarter_turn(wide, rotation.interleaved), sin))
        )
    return dx, dcos, dsin


def _options(rotation: Rotation, positions: str = "broadcast") -> Options:
    """With every field given, since torch 2.6 cannot trace a default that is a named tuple."""
    return Options(rotation, Positions(positions), Region(), Norm(), Norm())


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ParametersInvalid(f"{name} is {value!r}; it must be True or False")


def _tables(
    cos: Any, sin: Any, interleaved: bool, per_pair: bool
) -> tuple[tuple[Tensor, ...], Rotation]:
    """Real cos and sin, and how to read them."""
    if per_pair is not False:
        _check_flags(per_pair=per_pair)
    if sin is None and isinstance(cos, Tensor) and cos.is_complex():
        cos, per_pair = cos.resolve_conj(), True
        cos, sin = torch.view_as_real(cos).unbind(-1)
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        check_float("cos", cos)
        check_float("sin", sin)
    return (cos, sin), _ROTATIONS[interleaved, per_pair]


def _with_rows(
    tables: tuple[Tensor, ...], position_ids: Any, x: Any, head_axis: int = 0
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """The tables, and `position_ids` with x's leading axes if a kernel is to look them up."""
    if not isinstance(x, Tensor):
        check_float("x", x)
    for name, table in (("cos", tables[0]), ("sin", tables[1])):
        if position_ids is not None and table.dim() != 2:
            raise ParametersInvalid(
                f"{name} has shape {list(table.shape)}; position_ids needs [positions, width]"
            )
        if position_ids is None and table.dim() > x.dim() > 0:
            check_broadcast(name, table.shape, x.shape)
    if position_ids is None:
        return tables, None
    if not isinstance(position_ids, Tensor):
        raise ParametersInvalid(
            f"position_ids is a {type(position_ids).__name__}; it must be a tensor"
        )
    if position_ids.dtype in (torch.int32, torch.int64) and position_ids.numel():
        _check_range(position_ids, tables[0])
        if not 1 < x.dim() <= MAX_AXES or head_axis == -x.dim():  # Kernels need tokens first.
            return tuple(widen_learned(table)[position_ids] for table in tables), None
    return tables, position_ids[(None,) * (x.dim() - 1 - position_ids.dim())]


def _check_range(position_ids: Tensor, cos: Tensor) -> None:
    """Kernels would clamp an id. Where reading it would wait, it fails as torch's indexing does."""
    if torch.compiler.is_compiling():
        inside = (position_ids >= 0) & (position_ids < cos.shape[0])
        torch_private.assert_later(inside.all(), "position_ids reaches outside the tables")
    elif position_ids.is_cpu and not (
        torch_private.transforms_active() or torch_private.dispatch_modes()
    ):
        least, most = (bound.item() for bound in position_ids.aminmax())
        if least < 0 or most >= cos.shape[0]:
            raise ParametersInvalid(
                f"position_ids runs from {least} to {most}; cos has {cos.shape[0]} rows"
            )
    else:
        torch.empty(cos.shape[0], device=position_ids.device).index_select(
            0, position_ids.flatten()
        )


def _head_norm(name: str, weight: Tensor | None, norm: Norm) -> HeadNorm:
    if weight is None:
        return HeadNorm(Norm())
    check_float(name, weight)
    return HeadNorm(norm, weight.contiguous())


def _share_tokens(q: Tensor, k: Tensor, head_axis: int) -> bool:
    """Whether one launch can take both: they differ in their heads at most."""
    if q.dtype != k.dtype or q.dim() != k.dim():
        return False
    if q.shape == k.shape:
        return True
    differing = [axis for axis in range(-q.dim(), -1) if q.shape[axis] != k.shape[axis]]
    return len(differing) <= 1 and -q.dim() not in differing and head_axis in (0, *differing)


def _along_sequence(name: str, table: Tensor, x: Tensor, head_first: bool) -> Tensor:
    if table.dim() == x.dim():
        return table
    if table.dim() == 4 and table.shape[0] == 1:  # x is that one sample.
        return table[0]
    if table.dim() != 2:
        raise ParametersInvalid(
            f"{name} has shape {list(table.shape)}; it must be [S,D] or have x's {x.dim()} axes"
        )
    axis = x.dim() - (2 if head_first else 3)
    if table.shape[0] != x.shape[axis]:
        raise ParametersInvalid(
            f"{name} has {table.shape[0]} rows, but with head_first={head_first} a 2-D table "
            f"follows axis {axis} of x, {list(x.shape)}; for an SBND x, pass [S,1,1,D] tables"
        )
    return table if head_first else table.unsqueeze(1)
