"""The RoPE kernels: every region in either direction, and the gradients of a rotation's tables.

Upper-case parameters are the constants of `rope_tiles`. The others are the numbers of `rope`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from . import rope_norm
from .launcher import narrow, widen
from .rope_access import (
    Tokens,
    load_pairs,
    load_parts,
    load_run,
    locate,
    rows,
    store_parts,
    table_row,
)
from .rope_norm import add, load_parameter, multiply, store_partial_sums
from .sincos import cos_sin


@triton.constexpr_function
def _const(value: object) -> object:
    """Triton 3.6 passes a member of a constant to a function only once it is a constant again."""
    return value


@triton.jit
def move_pieces(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    rotary: tl.tuple,
    pieces: tl.tuple,
    CFG: constexpr,
) -> None:
    """Normalize, rotate or copy each piece, or in a backward pass its gradient."""
    PROGRAMS: constexpr = CFG.tasks[len(CFG.tasks) - 1].end
    run, slot = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    for i in tl.static_range(len(CFG.tasks)):
        if (slot >= CFG.tasks[i].first) & (slot < CFG.tasks[i].end):
            own = slot - CFG.tasks[i].first
            if CFG.backward and CFG.tasks[i].tile.piece.shared:
                _sum_shared(
                    inputs, outputs, sizes, rotary, pieces[i], run, own, _const(CFG.tasks[i]), CFG
                )
            else:
                _move(
                    inputs, outputs, sizes, rotary, pieces[i], run, own, _const(CFG.tasks[i]), CFG
                )


@triton.jit
def _move(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    rotary: tl.tuple,
    piece: tl.tuple,
    run: tensor,
    slot: tensor,
    TASK: constexpr,
    CFG: constexpr,
) -> None:
    TILE: constexpr = TASK.tile
    NORM: constexpr = TILE.piece.norm is not None
    READ_ORDER: constexpr = CFG.target_order if CFG.backward else CFG.source_order
    WRITE_ORDER: constexpr = CFG.source_order if CFG.backward else CFG.target_order
    first, first_head = locate(run, slot, sizes, TILE, CFG)
    weight, dweight, dbias = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    if TILE.piece.weight is not None:
        weight = load_parameter(inputs[TILE.piece.weight.tensor], first_head, TILE, CFG)
    if NORM and CFG.backward:
        dweight, dbias = _zeros(TILE), _zeros(TILE)

    # A loop of one step costs nothing, and most launches have two of them.
    for step in tl.range(sizes.steps if CFG.token_loop else 1, num_stages=TILE.stages):
        at = Tokens(first.token + step * CFG.run_tokens, first.outer, first.inner)
        if TILE.pairs and TILE.head_steps > 1:
            factors = _factors(inputs, rotary, at, at.token < sizes.tokens, TILE, CFG)
        for block in tl.range(TILE.head_steps, num_stages=TILE.stages):
            head = first_head + block * TILE.block_heads
            live = (at.token < sizes.tokens) & (head < TILE.heads)
            parts = load_parts(
                rows(inputs, piece.read, at, head, live, _const(TASK.read)), TILE, READ_ORDER
            )
            if NORM and CFG.backward:
                saved = rows(inputs, piece.saved, at, head, live, _const(TASK.saved))
                x = load_parts(saved, TILE, CFG.source_order)
            if TILE.pairs and TILE.head_steps == 1:
                if TILE.stages == 1:
                    # Without this, ptxas asks for the heads only after it has taken cos and sin.
                    tl.debug_barrier()
                factors = _factors(inputs, rotary, at, at.token < sizes.tokens, TILE, CFG)

            if NORM and not CFG.backward:
                parts = rope_norm.normalize(parts, weight, live, piece.eps, TILE)
                if TILE.piece.bias is not None:
                    parts = add(
                        parts, load_parameter(inputs[TILE.piece.bias.tensor], head, TILE, CFG)
                    )
            if TILE.pairs:
                parts = _rotate(parts, factors, TILE, CFG)
            if NORM and CFG.backward:
                grad = [widen(part) for part in parts]
                parts, terms = rope_norm.normalize_backward(grad, x, weight, live, piece.eps, TILE)
                dweight, dbias = add(dweight, terms), add(dbias, grad)
            target = rows(outputs, piece.write, at, head, live, _const(TASK.write))
            store_parts(target, parts, TILE, WRITE_ORDER)

    row = run * (TASK.end - TASK.first) + slot
    if CFG.backward and TILE.piece.weight is not None:
        store_partial_sums(outputs[TILE.piece.weight.grad], row, first_head, dweight, TILE, CFG)
    if CFG.backward and TILE.piece.bias is not None:
        store_partial_sums(outputs[TILE.piece.bias.grad], row, first_head, dbias, TILE, CFG)


@triton.jit
def _zeros(TILE: constexpr) -> tl.tuple:
    HEADS: constexpr = TILE.block_heads
    TOKENS: constexpr = TILE.block_tokens
    parts: tl.tuple = ()
    for i in tl.static_range(len(TILE.blocks)):
        parts += (tl.zeros((HEADS, TOKENS, _const(TILE.blocks[i])), tl.float32),)
    return parts


@triton.jit
def _sum_shared(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    rotary: tl.tuple,
    piece: tl.tuple,
    run: tensor,
    slot: tensor,
    TASK: constexpr,
    CFG: constexpr,
) -> None:
    """The gradient of one head that all heads got: their sum, rotated back."""
    TILE: constexpr = TASK.tile
    at, first_head = locate(run, slot, sizes, TILE, CFG)
    live, sums = at.token < sizes.tokens, _zeros(TILE)
    for block in tl.range(TILE.head_steps, loop_unroll_factor=2):
        head = first_head + block * TILE.block_heads
        grads = rows(inputs, piece.read, at, head, live & (head < TILE.heads), _const(TASK.read))
        sums = add(sums, [widen(part) for part in load_parts(grads, TILE, CFG.target_order)])
    total = [tl.sum(part, 0, keep_dims=True) for part in sums]
    total = _rotate(total, _factors(inputs, rotary, at, live, TILE, CFG), TILE, CFG)
    store_parts(
        rows(outputs, piece.write, at, 0, live, _const(TASK.write)), total, TILE, CFG.source_order
    )


@triton.jit
def _load_table(at: tl.tuple, TILE: constexpr, CFG: constexpr) -> tl.tuple:
    if CFG.per_pair:
        a = load_run(at, 0, TILE.pairs)
        b = a
    else:
        a, b = load_pairs(at, 0, TILE.pairs, CFG.table_order)
    return a, b


@triton.jit
def _factors(
    inputs: tl.tuple, rotary: tl.tuple, at: tl.tuple, live: tensor, TILE: constexpr, CFG: constexpr
) -> tl.tuple:
    """For both channels of each pair, the fp32 factors of the channel and of its partner."""
    if CFG.positions != "broadcast":
        at = Tokens(table_row(inputs, rotary, at, live, CFG), at.outer, at.inner)
    a, b = _load_table(
        rows(inputs, rotary.cos_strides, at, 0, live, _const(CFG.tables[0])), TILE, CFG
    )
    if len(CFG.tables) == 1:
        cos_a, sin_a = cos_sin(a, CFG.fast_sine)
        cos_b, sin_b = cos_sin(b, CFG.fast_sine)
    else:
        cos_a, cos_b = widen(a), widen(b)
        a, b = _load_table(
            rows(inputs, rotary.sin_strides, at, 0, live, _const(CFG.tables[1])), TILE, CFG
        )
        sin_a, sin_b = widen(a), widen(b)
    # Triton's unary minus subtracts from 0, and so loses the sign of a zero.
    plus, minus = rotary.sin_scale, rotary.sin_scale * -1.0
    # The transpose takes the partner's entry of sin, with the partner's sign.
    sines = (sin_b * plus, sin_a * minus) if CFG.backward else (sin_a * minus, sin_b * plus)
    return (cos_a * rotary.cos_scale, cos_b * rotary.cos_scale), sines


@triton.jit
def _rotate(parts: tl.tuple, factors: tl.tuple, TILE: constexpr, CFG: constexpr) -> tl.tuple:
    cosines, sines = factors
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        part = parts[i]
        if i < 2:
            own, partner = widen(part) * cosines[i], widen(parts[1 - i]) * sines[i]
            if CFG.eager:
                own, partner = widen(narrow(own, part.dtype)), widen(narrow(partner, part.dtype))
            part = own + partner
        if CFG.eager and CFG.backward and (i < 2 or TILE.piece.rotary_start == 0):
            part = widen(part) + 0.0  # As in autograd's sum of two slices, -0 becomes +0.
        result += (part,)
    return result


@triton.jit
def sum_table_grads(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    piece: tl.tuple,
    CFG: constexpr,
    COS: constexpr,
    SIN: constexpr,
) -> None:
    """Sum `grad·x` and `grad·R(x)` over each token's heads, in a fixed order and in fp32."""
    TASK: constexpr = CFG.tasks[0]
    TILE: constexpr = TASK.tile
    at, first_head = locate(tl.program_id(0), 0, sizes, TILE, CFG)
    live, dcos, dsin = at.token < sizes.tokens, _zeros(TILE), _zeros(TILE)
    for block in range(TILE.head_steps):
        head = first_head + block * TILE.block_heads
        mask = live & (head < TILE.heads)
        x = load_parts(
            rows(inputs, piece.saved, at, head, mask, _const(TASK.saved)), TILE, CFG.source_order
        )
        grad = load_parts(
            rows(inputs, piece.read, at, head, mask, _const(TASK.read)), TILE, CFG.target_order
        )
        a, b, grad = widen(x[0]), widen(x[1]), [widen(part) for part in grad]
        dcos, dsin = add(dcos, multiply(grad, (a, b))), add(dsin, multiply(grad, (b * -1.0, a)))
    sums = (dcos, dsin) if COS and SIN else (dcos,) if COS else (dsin,)
    for i in tl.static_range(len(sums)):
        target = rows((outputs[i],), piece.write, at, 0, live, _const(TASK.write))
        total = [tl.sum(part, 0, keep_dims=True) for part in sums[i]]
        store_parts(target, total, TILE, CFG.table_order)
