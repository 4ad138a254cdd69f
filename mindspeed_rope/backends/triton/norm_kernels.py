"""The norm family's Triton kernels. `CONFIG` is a `norm.Config`.

A row stays in registers as a few equal chunks, since one power of two would leave up to half of
them idle. LayerNorm's mean is taken twice, the second time of what the first left over, so that its
rounding to fp32 costs no accuracy. A `place` is (inputs, strides, sample, token).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .launcher import narrow, widen

X, BRANCH, GATE, WEIGHT, BIAS, SCALE, SHIFT, GRAD_RESIDUAL, GRAD_Y = map(constexpr, range(9))


@triton.jit
def _channels(CHUNK: constexpr, CONFIG: constexpr) -> tensor:
    return CHUNK * CONFIG.width + tl.arange(0, CONFIG.width)


@triton.jit
def _full(WIDTH: constexpr, VALUE: constexpr) -> tensor:
    """Triton 3.6 takes no attribute of a constant inside a shape."""
    return tl.full((WIDTH,), VALUE, tl.float32)


@triton.jit
def _load(place: tl.tuple, INPUT: constexpr, CHUNK: constexpr, CONFIG: constexpr) -> tensor:
    """A chunk of an input's row as fp32, with 0 beyond the last channel."""
    inputs, strides, sample, token = place
    if inputs[INPUT] is None:
        values = _full(CONFIG.width, 1.0 if INPUT == GATE or INPUT == WEIGHT else 0.0)  # noqa: SIM109
    else:
        sample_stride, token_stride, channel_stride = strides[INPUT]
        channels, offset = _channels(CHUNK, CONFIG), sample * sample_stride + token * token_stride
        if CONFIG.stride_units[INPUT]:  # Multiplying last shows how far a row is aligned.
            pointers = inputs[INPUT] + offset * CONFIG.stride_units[INPUT] + channels
        else:
            pointers = inputs[INPUT] + offset + channels.to(tl.int64) * channel_stride
        values = widen(tl.load(pointers, channels < CONFIG.hidden, 0.0))
    return values


@triton.jit
def _store(
    pointer: tensor, row: tensor, CHUNK: constexpr, values: tensor, CONFIG: constexpr
) -> None:
    channels, values = _channels(CHUNK, CONFIG), narrow(values, pointer.dtype.element_ty)
    tl.store(pointer + row * CONFIG.hidden + channels, values, channels < CONFIG.hidden)


@triton.jit
def _load_row(place: tl.tuple, INPUT: constexpr, CONFIG: constexpr) -> tl.tuple:
    CHUNKS: constexpr = CONFIG.chunks
    chunks = ()  # type: tl.tuple
    for i in tl.static_range(CHUNKS):
        chunks += (_load(place, INPUT, i, CONFIG),)
    return chunks


@triton.jit
def _residual(place: tl.tuple, gate: tl.tuple, CONFIG: constexpr) -> tl.tuple:
    """The chunks of x, or of `x + gate * branch` rounded to x's dtype."""
    CHUNKS: constexpr = CONFIG.chunks
    inputs, chunks = place[0], ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(CHUNKS):
        values = _load(place, X, i, CONFIG)
        if inputs[BRANCH] is not None:
            values += gate[i] * _load(place, BRANCH, i, CONFIG)
            values = widen(narrow(values, inputs[X].dtype.element_ty))
        chunks += (values,)
    return chunks


@triton.jit
def _centered(chunks: tl.tuple, CONFIG: constexpr) -> tl.tuple:
    """The chunks, for LayerNorm less their rounded mean, and their sums and squares by lane."""
    CHUNKS: constexpr = CONFIG.chunks
    total, centered = _full(CONFIG.width, 0.0), ()  # type: tensor, tl.tuple
    sums, squares = total, total
    if CONFIG.centers:
        for i in tl.static_range(CHUNKS):
            total += chunks[i]
        pivot = tl.sum(total, 0) * (1.0 / CONFIG.hidden)
    for i in tl.static_range(CHUNKS):
        values = chunks[i]
        if CONFIG.centers:
            values = tl.where(_channels(i, CONFIG) < CONFIG.hidden, values - pivot, 0.0)
            sums += values
        centered += (values,)
        squares += values * values
    return centered, tl.join(sums, squares)


@triton.jit
def _statistics(means: tensor, eps: tensor) -> tl.tuple:
    """The mean and the inverse deviation, from the means of the values and of their squares."""
    mean, square = tl.split(means)
    return mean, tl.rsqrt(tl.maximum(square - mean * mean, 0.0, tl.PropagateNan.ALL) + eps)


@triton.jit
def norm_forward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    strides: tl.tuple,
    eps: tensor,
    tokens: tensor,
    CONFIG: constexpr,
) -> None:
    """A program takes one token."""
    CHUNKS: constexpr = CONFIG.chunks
    program, tokens = tl.program_id(0), tl.cast(tokens, tl.int32)
    place = inputs, strides, (program // tokens).to(tl.int64), (program % tokens).to(tl.int64)
    residual = _residual(place, _load_row(place, GATE, CONFIG), CONFIG)
    # The compiler moves no load above a store, so every chunk is ready before any is stored.
    if CONFIG.normalizes:
        centered, sums = _centered(residual, CONFIG)
        mean, rstd = _statistics(tl.sum(sums, 0) * (1.0 / CONFIG.hidden), eps)
        y = ()  # type: tl.tuple
        for i in tl.static_range(CHUNKS):
            values = (centered[i] - mean) * rstd * _load(place, WEIGHT, i, CONFIG)
            if inputs[BIAS] is not None:
                values += _load(place, BIAS, i, CONFIG)
            y += (values * (1.0 + _load(place, SCALE, i, CONFIG)) + _load(place, SHIFT, i, CONFIG),)
    for i in tl.static_range(CHUNKS):
        if inputs[BRANCH] is not None:
            _store(outputs[0], program.to(tl.int64), i, residual[i], CONFIG)
        if CONFIG.normalizes:
            _store(outputs[len(outputs) - 1], program.to(tl.int64), i, y[i], CONFIG)


@triton.jit
def _store_grad(
    outputs: tl.tuple, INPUT: constexpr, row: tensor, chunks: tl.tuple, CONFIG: constexpr
) -> None:
    """Store a token's row of an input's gradient, if it has such rows and is wanted."""
    CHUNKS: constexpr = CONFIG.chunks
    OUTPUT: constexpr = CONFIG.grad_outputs[INPUT]
    if OUTPUT >= 0:
        for i in tl.static_range(CHUNKS):
            _store(outputs[OUTPUT], row, i, chunks[i], CONFIG)


@triton.jit
def _added(sums: tl.tuple, terms: tl.tuple) -> tl.tuple:
    result = ()  # type: tl.tuple
    for i in tl.static_range(len(sums)):
        result += (sums[i] + terms[i],)
    return result


@triton.jit
def norm_backward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    strides: tl.tuple,
    eps: tensor,
    counts: tl.tuple,
    CONFIG: constexpr,
    STAGES: constexpr,
) -> None:
    """A program takes a block of one sample's tokens. The last output gets its partial sums.

    The compiler drops every sum and load that no wanted gradient needs.
    """
    CHUNKS: constexpr = CONFIG.chunks
    program = tl.program_id(0).to(tl.int64)
    tokens, block, blocks = counts
    sample, first = program // blocks, program % blocks * block
    start = inputs, strides, sample, first
    sample_gate = _load_row(start, GATE, CONFIG)
    gains, zeros = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(CHUNKS):
        gain = _load(start, WEIGHT, i, CONFIG)
        if not CONFIG.scale_per_token:
            gain *= 1.0 + _load(start, SCALE, i, CONFIG)
        gains += (gain,)
        zeros += (_full(CONFIG.width, 0.0),)
    # With a scale per sample, `scaled` is grad_y itself, and 1 + scale comes in after the loop.
    grad_sums, scaled_sums, product_sums, gate_sums = zeros, zeros, zeros, zeros

    # Few programs fit a multiprocessor, so each fetches its next rows while it works on one.
    for index in tl.range(tl.minimum(block, tokens - first).to(tl.int32), num_stages=STAGES):
        place, row = (inputs, strides, sample, first + index), sample * tokens + first + index
        gate = sample_gate
        if CONFIG.gate_per_token:
            gate = _load_row(place, GATE, CONFIG)
        dx, dbranch, dgate = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
        if CONFIG.normalizes:
            centered, own_sums = _centered(_residual(place, gate, CONFIG), CONFIG)
            grads, scaled, products, dscale = (), (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple, tl.tuple
            sums, moments = zeros[0], zeros[0]
            for i in tl.static_range(CHUNKS):
                grad = _load(place, GRAD_Y, i, CONFIG)
                grads += (grad,)
                if CONFIG.scale_per_token:
                    grad *= 1.0 + _load(place, SCALE, i, CONFIG)
                scaled += (grad,)
                if CONFIG.centers:
                    sums += grad * gains[i]
                moments += grad * gains[i] * centered[i]
            # Joined, four sums cross the warps in one exchange.
            means = tl.sum(tl.join(own_sums, tl.join(sums, moments)), 0) * (1.0 / CONFIG.hidden)
            own_means, grad_means = tl.split(means)
            mean, rstd = _statistics(own_means, eps)
            grad_mean, moment = tl.split(grad_means)
            slope = rstd * (moment - mean * grad_mean)
        for i in tl.static_range(CHUNKS):
            values = _load(place, GRAD_RESIDUAL, i, CONFIG)
            if CONFIG.normalizes:
                x_hat = (centered[i] - mean) * rstd
                values += (scaled[i] * gains[i] - grad_mean - x_hat * slope) * rstd
                products += (scaled[i] * x_hat,)
                dscale += (grads[i] * (x_hat * gains[i] + _load(place, BIAS, i, CONFIG)),)
            dx += (values,)
            dbranch += (values * gate[i],)
            dgate += (values * _load(place, BRANCH, i, CONFIG),)
        _store_grad(outputs, X, row, dx, CONFIG)
        _store_grad(outputs, BRANCH, row, dbranch, CONFIG)
        _store_grad(outputs, GATE, row, dgate, CONFIG)
        gate_sums = _added(gate_sums, dgate)
        if CONFIG.normalizes:
            _store_grad(outputs, SCALE, row, dscale, CONFIG)
            grad_sums, scaled_sums = _added(grad_sums, grads), _added(scaled_sums, scaled)
            product_sums = _added(product_sums, products)

    for i in tl.static_range(CHUNKS):
        dweight, dbias = product_sums[i], scaled_sums[i]
        summed_dscale = dweight * _load(start, WEIGHT, i, CONFIG)
        if inputs[BIAS] is not None:
            summed_dscale += grad_sums[i] * _load(start, BIAS, i, CONFIG)
        if not CONFIG.scale_per_token:
            gain = 1.0 + _load(start, SCALE, i, CONFIG)
            dweight, dbias = dweight * gain, grad_sums[i] * gain
        partials = gate_sums[i], dweight, dbias, summed_dscale, grad_sums[i]
        for j in tl.static_range(len(CONFIG.summed)):
            partial_row = program * len(CONFIG.summed) + j
            values = partials[CONFIG.summed[j] - GATE]
            _store(outputs[len(outputs) - 1], partial_row, i, values, CONFIG)


@triton.jit
def norm_sums(
    inputs: tl.tuple,
    outputs: tl.tuple,
    batch: tensor,
    blocks: tensor,
    CONFIG: constexpr,
    SAMPLES: constexpr,
    BLOCKS: constexpr,
    CHANNELS: constexpr,
) -> None:
    """A program adds up some channels of one gradient's partial sums, in a fixed order."""
    COUNT: constexpr = len(outputs)
    which = tl.program_id(0) % COUNT
    columns = tl.program_id(0) // COUNT * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((SAMPLES, CHANNELS), tl.float32)
    for first in range(0, batch, SAMPLES):
        sample = (first + tl.arange(0, SAMPLES)).to(tl.int64)[:, None]
        live = (sample < batch) & (columns < CONFIG.hidden)[None, :]
        sums = tl.zeros((BLOCKS, SAMPLES, CHANNELS), tl.float32)
        for start in range(0, blocks, BLOCKS):
            block = (start + tl.arange(0, BLOCKS))[:, None, None]
            row = (sample[None, :, :] * blocks + block) * COUNT + which
            pointers = inputs[0] + row * CONFIG.hidden + columns[None, None, :]
            sums += tl.load(pointers, live[None] & (block < blocks), 0.0)
        by_sample = tl.sum(sums, 0)
        total += by_sample
        for i in tl.static_range(COUNT):
            if CONFIG.summed[i] != WEIGHT and CONFIG.summed[i] != BIAS:
                rows = outputs[i] + sample * CONFIG.hidden + columns[None, :]
                tl.store(rows, narrow(by_sample, rows.dtype.element_ty), live & (which == i))
    overall = tl.sum(total, 0)
    for i in tl.static_range(COUNT):
        if CONFIG.summed[i] == WEIGHT or CONFIG.summed[i] == BIAS:
            mask = (columns < CONFIG.hidden) & (which == i)
            tl.store(outputs[i] + columns, narrow(overall, outputs[i].dtype.element_ty), mask)
