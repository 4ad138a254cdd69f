"""Count a region's GPU launches and bytes on a CPU, with Megatron's real layer.

Torch's operations and everyone's Triton launches are those that really happen; no Triton kernel
runs. Transformer Engine (TE) needs a GPU, so its kernels are booked as its source launches them.
Each tensor that a launch is handed counts once, in full.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import samples
from ..errors import ParametersInvalid
from ..megatron import releases
from ..runtime import backends, plans
from . import stock
from .case import OURS
from .regions import DEEPSEEK_HEADS, Mla, Qkv, Region

SHAPES: dict[str, Qkv | Mla] = {
    "QK norm": Qkv(8192, 1, 8, 4, norm=True),
    "QK norm, packed": Qkv(8192, 1, 8, 4, norm=True, sequences=8),
    "MLA": Mla(4096, 1, 128),
}

_NOTE = (
    "Each MLA row has one `zeros` and one `cat` of under 1 MB, which join the shared key's "
    "gradient to the latent's. On CUDA, our default for MLA runs the kernels of stock with TE."
)
_CPU = torch.device("cpu")
_MULTIPROCESSORS = 132
"""An H100's or H200's. It sets the number of partial sums in TE."""
_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view")


class Launch(NamedTuple):
    name: str
    nbytes: int


class _Ledger(TorchDispatchMode):
    """Books each torch operation that makes or changes a tensor's elements as one launch."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def book(self, name: str, *tensors: Any) -> None:
        self.launches.append(Launch(name, sum(map(_nbytes, tree_leaves(tensors)))))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        idle = (
            op.is_view
            or name.startswith(_ALLOCATIONS)
            or not any(map(_nbytes, tree_leaves(result)))
        )
        if op.namespace == "aten" and not idle:
            self.book(name, args, result)
        return result


def _nbytes(value: Any) -> int:
    return value.nbytes if isinstance(value, Tensor) else 0


def table() -> str:
    """Markdown: forward plus backward in bf16, and the bytes as a multiple of two clones'."""
    rows = []
    for title, shape in SHAPES.items():
        counts, cloned = count(shape)
        for name, launches in counts.items():
            total, names = sum(n for _, n in launches), collections.Counter(n for n, _ in launches)
            listed = ", ".join(f"{n} {kernel}" for kernel, n in names.items())
            rows.append(
                [f"{title}: {shape}", name, len(launches), total / 1e6, total / cloned, listed]
            )
    headers = ["region", "", "launches", "MB", "of two clones", "which"]
    formats = ["", "", "", ".0f", ".2f", ""]
    return f"{tabulate(rows, headers, tablefmt='github', floatfmt=formats)}\n\n{_NOTE}"


def count(shape: Qkv | Mla) -> tuple[dict[str, list[Launch]], int]:
    """Each contender's launches, and the bytes that cloning the inputs and gradients moves."""
    if isinstance(triton_backend := backends.load("triton"), str):
        raise ParametersInvalid(f"--count needs the triton back end, and {triton_backend}")
    counts, mla = {}, isinstance(shape, Mla)
    with samples.model_support():
        for name, scope in ((OURS, "layer"), (stock.ROTATION, "rotation")):
            with stock.patched(backend="triton", scope=scope)():
                region = Region(shape, _CPU, fused=True, te=False)
                counts[name], cloned = _run(region, shape, te_norms=scope == "rotation")
        if not mla or releases.has_mla_hooks(1):
            region = Region(shape, _CPU, fused=False, te=False, switch="apply_rope_fusion")
            counts[stock.WITH_TE], _ = _run(region, shape, te_norms=True, te_rope=True)
    return counts, cloned


def _run(
    region: Region, shape: Qkv | Mla, te_norms: bool, te_rope: bool = False
) -> tuple[list[Launch], int]:
    """The launches of a second step, since the first fills the caches of tables."""
    ledger = _Ledger()
    if te_norms and isinstance(shape, Qkv) and shape.norm:
        layer = region.layer
        layer.q_layernorm = _TeNorm(layer.q_layernorm.weight, ledger)
        layer.k_layernorm = _TeNorm(layer.k_layernorm.weight, ledger)
    inputs = [torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in shape.inputs]
    with _booking_triton(ledger), _booking_te_rope(ledger) if te_rope else contextlib.nullcontext():
        grads = [torch.empty_like(output) for output in region(*inputs)]
        ledger.launches.clear()
        with ledger:
            torch.autograd.grad(region(*inputs), [*inputs, *region.parameters()], grads)
    return ledger.launches, 2 * sum(tensor.nbytes for tensor in (*inputs, *grads))


@contextlib.contextmanager
def _booking_triton(ledger: _Ledger) -> Iterator[None]:
    """`kernel[grid](...)` books a launch, and our back end takes CPU tensors down that path."""
    from triton.runtime import KernelInterface

    from ..backends.triton import launcher

    def with_grid(kernel: Any, _: Any) -> Callable[..., None]:
        name = getattr(kernel, "base_fn", kernel).__name__.strip("_")

        def launch(first: Any, *others: Any, **_: Any) -> None:
            if "inplace" in name:  # Megatron's for MLA's query: its rotary channels, in and out.
                first = [first[..., -DEEPSEEK_HEADS["qk_pos_emb_head_dim"] :]] * 2
            ledger.book(name, first, others)

        return launch

    plans.forget()
    try:
        with (
            mock.patch.object(KernelInterface, "__getitem__", with_grid),
            mock.patch.object(launcher.INTERPRETED, "value", True),
        ):
            yield
    finally:
        plans.forget()


def _booking_te_rope(ledger: _Ledger) -> contextlib.AbstractContextManager[Any]:
    def rotate(x: Tensor, *tables: Tensor, **_: Any) -> Tensor:
        return _TeRope.apply(ledger, x, tables)

    return mock.patch.multiple(
        importlib.import_module(releases.ROPE_UTILS),
        fused_apply_rotary_pos_emb=rotate,
        fused_apply_rotary_pos_emb_thd=rotate,
    )


class _TeRope(torch.autograd.Function):
    """TE's `FusedRoPEFunc`: one kernel each way, from any strides to a new tensor."""

    @staticmethod
    def forward(ctx: Any, ledger: _Ledger, x: Tensor, tables: Any) -> Tensor:
        ctx.ledger, ctx.tables, y = ledger, tables, x.new_empty(x.shape)
        ledger.book("TE rope", x, tables, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, _TeRope.forward(ctx, ctx.ledger, grads[0], ctx.tables), None


class _TeNorm(nn.Module):
    """TE's `ops.RMSNorm`, which first makes its input, and its gradient, contiguous."""

    def __init__(self, weight: Tensor, ledger: _Ledger) -> None:
        super().__init__()
        self.weight, self.ledger = weight, ledger

    def forward(self, x: Tensor) -> Tensor:
        return _TeNormKernels.apply(self.ledger, x.contiguous(), self.weight)


class _TeNormKernels(torch.autograd.Function):
    """One kernel forward and two backward. The second sums fp32 rows of the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, ledger: _Ledger, x: Tensor, weight: Tensor) -> Tensor:
        y, rstd = torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
        ledger.book("TE rmsnorm_fwd", x, weight, y, rstd)
        ctx.ledger = ledger
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, weight, rstd = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), torch.empty_like(weight)
        # A row for each resident block. One block a multiprocessor is the least that TE runs.
        partial = rstd.new_empty(_MULTIPROCESSORS, len(weight))
        ctx.ledger.book("TE rmsnorm_bwd", grads[0].contiguous(), x, weight, rstd, dx, partial)
        ctx.ledger.book("TE rmsnorm_bwd_finalize", partial, dweight)
        return None, dx, dweight
