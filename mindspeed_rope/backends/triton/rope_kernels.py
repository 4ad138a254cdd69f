"""The RoPE kernels: every region in either direction, and the gradients of a rotation's tables.

Upper-case parameters are the constants of `rope_tiles`. The others are the numbers of `rope`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .launcher import narrow, widen
from .rope_access import (
    Program,
    Tokens,
    load_pairs,
    load_parts,
    load_run,
    locate,
    rows,
    store_parts,
    table_row,
)
from .rope_norm import add, load_parameter, multiply, normalize, normalize_backward, store_sums
from .sincos import cos_sin


@triton.constexpr_function
def _const(value: object) -> object:
    """Triton 3.6 passes a member of a constant to a function only once it is a constant again."""
    return value


@triton.jit
def move_pieces(
    inputs: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, pieces: tl.tuple, CFG: constexpr
) -> None:
    """Normalize, rotate or copy each piece, or in a backward pass its gradient."""
    PROGRAMS: constexpr = CFG.tasks[len(CFG.tasks) - 1].end
    run, slot = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    for i in tl.static_range(len(CFG.tasks)):
        if (slot >= CFG.tasks[i].first) & (slot < CFG.tasks[i].end):
            program = Program(inputs, outputs, sizes, pieces[i], run, slot - CFG.tasks[i].first)
            if CFG.backward and CFG.tasks[i].tile.piece.norm is not None:
                _norm_backward(program, _const(CFG.tasks[i]), CFG)
            elif CFG.backward and CFG.tasks[i].tile.piece.shared:
                _sum_shared(program, _const(CFG.tasks[i]), CFG)
            else:
                _move(program, _const(CFG.tasks[i]), CFG)


@triton.jit
def _read(
    program: tl.tuple, at: tl.tuple, head: tensor, TASK: constexpr, CFG: constexpr
) -> tl.tuple:
    source = rows(program.inputs, program.piece.read, at, head, TASK, _const(TASK.read))
    ORDER: constexpr = CFG.target_order if CFG.backward else CFG.source_order
    return load_parts(source, _const(TASK.tile), ORDER)


@triton.jit
def _read_saved(
    program: tl.tuple, at: tl.tuple, head: tensor, TASK: constexpr, CFG: constexpr
) -> tl.tuple:
    source = rows(program.inputs, program.piece.saved, at, head, TASK, _const(TASK.saved))
    return load_parts(source, _const(TASK.tile), CFG.source_order)


@triton.jit
def _write(
    program: tl.tuple, at: tl.tuple, head: tensor, parts: tl.tuple, TASK: constexpr, CFG: constexpr
) -> None:
    target = rows(program.outputs, program.piece.write, at, head, TASK, _const(TASK.write))
    ORDER: constexpr = CFG.source_order if CFG.backward else CFG.target_order
    store_parts(target, parts, _const(TASK.tile), ORDER)


@triton.jit
def _move(program: tl.tuple, TASK: constexpr, CFG: constexpr) -> None:
    TILE: constexpr = TASK.tile
    at, head = locate(program, TILE, CFG)
    # The compiler moves no load above a store, so all heads are loaded before any is stored.
    loaded: tl.tuple = ()
    for step in tl.static_range(_const(TILE.head_steps)):
        loaded += (_read(program, at, head + step, TASK, CFG),)
    if TILE.pairs:
        # Without this, ptxas saves registers by asking for x only after it has taken cos and sin.
        tl.debug_barrier()
        factors = _factors(program, at, TASK, CFG)
    weight = load_parameter(program.inputs, head, TILE.weight, TILE, CFG)
    bias = load_parameter(program.inputs, head, TILE.bias, TILE, CFG)
    for step in tl.static_range(_const(TILE.head_steps)):
        parts = loaded[step]
        if TILE.piece.norm is not None:
            live = at.live & (head + step < TILE.heads)
            parts = normalize(parts, weight, bias, live, TILE)
        if TILE.pairs:
            parts = _rotate(parts, factors, TILE, CFG)
        _write(program, at, head + step, parts, TASK, CFG)


@triton.jit
def _norm_backward(program: tl.tuple, TASK: constexpr, CFG: constexpr) -> None:
    """Sum the parameters' gradients in a loop over heads, or over tokens if a tile has all."""
    TILE: constexpr = TASK.tile
    first, first_head = locate(program, TILE, CFG)
    weight = load_parameter(program.inputs, first_head, TILE.weight, TILE, CFG)
    dweight, dbias, steps = _zeros(TILE), _zeros(TILE), TILE.head_steps
    if TILE.token_steps > 1:
        left = tl.cdiv(program.sizes.tokens - tl.min(first.token), TILE.block_tokens)
        steps = tl.minimum(left, TILE.token_steps).to(tl.int32)
    elif TILE.pairs:
        factors = _factors(program, first, TASK, CFG)
    for step in tl.range(steps, num_stages=TILE.stages):
        if TILE.token_steps > 1:
            token, head = first.token + step * TILE.block_tokens, first_head
            at = Tokens(token, first.outer, first.inner, token < program.sizes.tokens)
        else:
            at, head = first, first_head + step
        grad, x = _read(program, at, head, TASK, CFG), _read_saved(program, at, head, TASK, CFG)
        if TILE.pairs:
            if TILE.token_steps > 1:
                factors = _factors(program, at, TASK, CFG)
            grad = _rotate(grad, factors, TILE, CFG)
        live = at.live & (head < TILE.heads)
        dx, terms = normalize_backward(grad, x, weight, live, TILE)
        dweight, dbias = add(dweight, terms), add(dbias, grad)
        _write(program, at, head, dx, TASK, CFG)
    row = program.run * (TASK.end - TASK.first) + program.slot
    if TILE.piece.weight is not None:
        store_sums(program.outputs[TILE.piece.weight.grad], row, first_head, dweight, TILE, CFG)
    if TILE.piece.bias is not None:
        store_sums(program.outputs[TILE.piece.bias.grad], row, first_head, dbias, TILE, CFG)


@triton.jit
def _zeros(TILE: constexpr) -> tl.tuple:
    HEADS: constexpr = TILE.block_heads
    TOKENS: constexpr = TILE.block_tokens
    parts: tl.tuple = ()
    for i in tl.static_range(len(TILE.blocks)):
        parts += (tl.zeros((HEADS, TOKENS, _const(TILE.blocks[i])), tl.float32),)
    return parts


@triton.jit
def _sum_shared(program: tl.tuple, TASK: constexpr, CFG: constexpr) -> None:
    """The gradient of one head that all heads got: their sum, rotated back."""
    TILE: constexpr = TASK.tile
    at, head = locate(program, TILE, CFG)
    sums = _zeros(TILE)
    for step in tl.range(TILE.head_steps, loop_unroll_factor=4):
        sums = add(sums, _read(program, at, head + step * TILE.block_heads, TASK, CFG))
    total = [tl.sum(part, 0, keep_dims=True) for part in sums]
    _write(program, at, 0, _rotate(total, _factors(program, at, TASK, CFG), TILE, CFG), TASK, CFG)


@triton.jit
def _load_table(at: tl.tuple, TASK: constexpr, CFG: constexpr) -> tl.tuple:
    if CFG.per_pair:
        a = load_run(at, 0, TASK.tile.pairs)
        b = a
    else:
        a, b = load_pairs(at, 0, TASK.tile.pairs, CFG.table_order)
    return a, b


@triton.jit
def _factors(program: tl.tuple, at: tl.tuple, TASK: constexpr, CFG: constexpr) -> tl.tuple:
    """For both channels of each pair, the fp32 factors of the channel and of its partner."""
    inputs, rotary = program.inputs, program.sizes.rotary
    if CFG.positions != "broadcast":
        at = Tokens(table_row(inputs, rotary, at, CFG), at.outer, at.inner, at.live)
    a, b = _load_table(rows(inputs, rotary.cos, at, 0, TASK, _const(CFG.tables[0])), TASK, CFG)
    if len(CFG.tables) == 1:
        cos_a, sin_a = cos_sin(a, CFG.fast_sine)
        cos_b, sin_b = cos_sin(b, CFG.fast_sine)
    else:
        cos_a, cos_b = widen(a), widen(b)
        a, b = _load_table(rows(inputs, rotary.sin, at, 0, TASK, _const(CFG.tables[1])), TASK, CFG)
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
    """Sum `grad·x` and `grad·R(x)` over each program's heads, in order, into fp32 partial sums."""
    TASK: constexpr = CFG.tasks[0]
    TILE: constexpr = TASK.tile
    run, slot = tl.program_id(0) // TASK.end, tl.program_id(0) % TASK.end
    program = Program(inputs, outputs, sizes, piece, run, slot)
    at, head = locate(program, TILE, CFG)
    dcos, dsin = _zeros(TILE), _zeros(TILE)
    for step in tl.range(TILE.head_steps, loop_unroll_factor=4):
        grad = [widen(part) for part in _read(program, at, head + step, TASK, CFG)]
        a, b = [widen(part) for part in _read_saved(program, at, head + step, TASK, CFG)]
        dcos, dsin = add(dcos, multiply(grad, (a, b))), add(dsin, multiply(grad, (b * -1.0, a)))
    sums = (dcos, dsin) if COS and SIN else (dcos,) if COS else (dsin,)
    for i in tl.static_range(len(sums)):
        target = rows((outputs[i],), piece.write, at, slot, TASK, _const(TASK.write))
        store_parts(target, sums[i], TILE, CFG.table_order)
