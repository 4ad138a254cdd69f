"""The rotation, forward and adjoint, and the gradients of its tables.

Lower-case parameters are run-time values; `TILE` and `FORM` are described in `tiles`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .access import load_pairs, load_run, locate, store_pairs, store_run, view
from .launcher import narrow, widen
from .sincos import cos_sin


@triton.jit
def move_pieces(
    x0: tensor,
    out0: tensor,
    x1: tensor,
    out1: tensor,
    x2: tensor,
    out2: tensor,
    rows: tensor,
    cos: tensor,
    sin: tensor,
    scales: tl.tuple,
    turns: tl.tuple,
    pieces: tl.tuple,
    TILE0: constexpr,
    TILE1: constexpr,
    TILE2: constexpr,
    FORM: constexpr,
) -> None:
    """Rotate or copy one to three pieces. Without `sin`, `cos` holds the angles.

    Pieces take turns, so that those which share rows of memory pass over them together. In each
    round, piece i has the programs from `turns[i]` to `turns[i + 1]`.
    """
    program = tl.program_id(0)
    if x1 is None:
        _move(program, x0, out0, rows, cos, sin, scales, pieces[0], TILE0, FORM)
    else:
        length = turns[len(pieces)].to(tl.int32)
        lap, slot = program // length, program % length
        if slot < turns[1]:
            own = _own(lap, slot, turns[0], turns[1])
            _move(own, x0, out0, rows, cos, sin, scales, pieces[0], TILE0, FORM)
        elif slot < turns[2]:
            own = _own(lap, slot, turns[1], turns[2])
            _move(own, x1, out1, rows, cos, sin, scales, pieces[1], TILE1, FORM)
        elif x2 is not None:
            own = _own(lap, slot, turns[2], turns[3])
            _move(own, x2, out2, rows, cos, sin, scales, pieces[2], TILE2, FORM)


@triton.jit
def _own(lap: tensor, slot: tensor, first: tensor, end: tensor) -> tensor:
    """A program's number within its piece. Beyond the piece's last, every token is masked."""
    return (lap * (end - first) + slot - first).to(tl.int32)


@triton.jit
def _move(
    program: tensor,
    x: tensor,
    out: tensor,
    rows: tensor,
    cos: tensor,
    sin: tensor,
    scales: tl.tuple,
    numbers: tl.tuple,
    TILE: constexpr,
    FORM: constexpr,
) -> None:
    HEADS: constexpr = TILE.heads
    END: constexpr = TILE.start + 2 * TILE.pairs
    index, heads = locate(program, numbers[0], TILE)
    live = heads > 0
    source, target = view(x, numbers[1], index, TILE), view(out, numbers[2], index, TILE)
    if TILE.pairs and rows is not None:
        index = tl.load(rows + index[0], live, 0), index[1], index[2]

    # The compiler moves no load above a store, so all heads are loaded before any is stored.
    leads, parts, tails = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for h in tl.static_range(HEADS):
        mask = heads > h
        if TILE.start:
            leads += (load_run(source, h, mask, 0, TILE.start),)
        if TILE.pairs:
            parts += (load_pairs(source, h, mask, TILE.start, TILE.pairs, FORM.source),)
        if TILE.tail:
            tails += (load_run(source, h, mask, END, TILE.tail),)

    if TILE.pairs:
        # Without this, ptxas saves registers by asking for x only after it has taken cos and sin.
        tl.debug_barrier()
        cosines, sines = _factors(cos, sin, scales, numbers, index, live, TILE, FORM)

    for h in tl.static_range(HEADS):
        mask = heads > h
        if TILE.start:
            store_run(target, h, mask, 0, TILE.start, leads[h])
        if TILE.pairs:
            a = _mix(parts[h][0], cosines[0], parts[h][1], sines[0], FORM)
            b = _mix(parts[h][1], cosines[1], parts[h][0], sines[1], FORM)
            store_pairs(target, h, mask, TILE.start, TILE.pairs, FORM.target, a, b)
        if TILE.tail:
            store_run(target, h, mask, END, TILE.tail, _summed(tails[h], FORM))


@triton.jit
def _factors(
    cos: tensor,
    sin: tensor,
    scales: tl.tuple,
    numbers: tl.tuple,
    index: tl.tuple,
    live: tensor,
    TILE: constexpr,
    FORM: constexpr,
) -> tl.tuple:
    """For both channels of each pair, the fp32 factors of the channel and of its partner."""
    a, b = load_pairs(view(cos, numbers[3], index, TILE), 0, live, 0, TILE.pairs, FORM.table)
    if sin is None:
        cos_a, sin_a = cos_sin(a)
        cos_b, sin_b = cos_sin(b)
    else:
        cos_a, cos_b = widen(a), widen(b)
        a, b = load_pairs(view(sin, numbers[4], index, TILE), 0, live, 0, TILE.pairs, FORM.table)
        sin_a, sin_b = widen(a), widen(b)
    # Triton's unary minus subtracts from 0, and so loses the sign of a zero.
    plus, minus = scales[1], scales[1] * -1.0
    # The transpose takes the partner's entry of sin, with the partner's sign.
    sines = (sin_b * plus, sin_a * minus) if FORM.adjoint else (sin_a * minus, sin_b * plus)
    return (cos_a * scales[0], cos_b * scales[0]), sines


@triton.jit
def _mix(own: tensor, cos: tensor, partner: tensor, sin: tensor, FORM: constexpr) -> tensor:
    left, right = widen(own) * cos, widen(partner) * sin
    if FORM.eager:
        left = widen(narrow(left, own.dtype))
        right = widen(narrow(right, own.dtype))
    return _summed(left + right, FORM)


@triton.jit
def _summed(value: tensor, FORM: constexpr) -> tensor:
    """Unfused autograd adds up the gradients of the rotary slice and the tail: -0 becomes +0."""
    if FORM.eager and FORM.adjoint:
        value = narrow(widen(value) + 0.0, value.dtype)
    return value


@triton.jit
def sum_table_grads(
    x: tensor,
    grad: tensor,
    dcos: tensor,
    dsin: tensor,
    numbers: tl.tuple,
    TILE: constexpr,
    FORM: constexpr,
) -> None:
    """Sum `grad·x` and `grad·R(x)` over each program's heads, in order, into fp32 partial sums."""
    index, heads = locate(tl.program_id(0), numbers[0], TILE)
    live = heads > 0
    inputs, grads = view(x, numbers[1], index, TILE), view(grad, numbers[2], index, TILE)
    sums = _products(inputs, grads, 0, live, TILE, FORM)
    for h in tl.range(1, TILE.heads, loop_unroll_factor=4):
        # Masked lanes hold anything, so a head that does not exist must not be added.
        exists = heads > h
        more = _products(inputs, grads, h, exists, TILE, FORM)
        sums = [tl.where(exists, sums[i] + more[i], sums[i]) for i in (0, 1, 2, 3)]
    index = index[0], index[1], index[2] // TILE.heads
    if dcos is not None:
        at = view(dcos, numbers[3], index, TILE)
        store_pairs(at, 0, live, 0, TILE.pairs, FORM.table, sums[0], sums[1])
    if dsin is not None:
        at = view(dsin, numbers[3], index, TILE)
        store_pairs(at, 0, live, 0, TILE.pairs, FORM.table, sums[2] * -1.0, sums[3])


@triton.jit
def _products(
    inputs: tl.tuple, grads: tl.tuple, head: tensor, live: tensor, TILE: constexpr, FORM: constexpr
) -> tl.tuple:
    a, b = load_pairs(inputs, head, live, 0, TILE.pairs, FORM.source)
    grad_a, grad_b = load_pairs(grads, head, live, 0, TILE.pairs, FORM.target)
    a, b, grad_a, grad_b = widen(a), widen(b), widen(grad_a), widen(grad_b)
    return grad_a * a, grad_b * b, grad_a * b, grad_b * a
