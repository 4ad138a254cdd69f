"""The Triton kernels of AdaLayerNorm.

A row stays in registers as a few equal chunks, since one power of two would leave up to half of
them idle. The mean is taken twice, the second time of what the first left over, so that its
rounding to fp32 costs no accuracy. `FORM` is a `norm.Form`; `steps` follows its `units`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .launcher import narrow

_X, _WEIGHT, _BIAS, _SCALE, _SHIFT, _GRAD = (constexpr(operand) for operand in range(6))


@triton.jit
def _load(
    pointer: tensor,
    WHICH: constexpr,
    steps: tl.tuple,
    place: tl.tuple,
    channel: tensor,
    FORM: constexpr,
) -> tensor:
    """Channels of the row at `place`, a sample and a token, as fp32 and 0 beyond the last."""
    if pointer is None:
        values = tl.full(channel.shape, 1.0 if WHICH == _WEIGHT else 0.0, tl.float32)
    else:
        step = steps[WHICH]
        offset = place[0] * step[0] + place[1] * step[1]
        if FORM.units[WHICH]:  # Multiplying last shows the compiler how far a row is aligned.
            pointers = pointer + offset * FORM.units[WHICH] + channel
        else:
            pointers = pointer + offset + channel.to(tl.int64) * step[2]
        values = tl.load(pointers, channel < FORM.hidden, 0.0).to(tl.float32)
    return values


@triton.jit
def _store(pointer: tensor, row: tensor, channel: tensor, values: tensor, FORM: constexpr) -> None:
    if pointer is not None:
        values = narrow(values, pointer.dtype.element_ty)
        tl.store(pointer + row * FORM.hidden + channel, values, channel < FORM.hidden)


@triton.jit
def _chunk(INDEX: constexpr, FORM: constexpr) -> tensor:
    return INDEX * FORM.width + tl.arange(0, FORM.width)


@triton.jit
def _zeros(WIDTH: constexpr) -> tensor:
    """Triton 3.6 takes no attribute of a constant inside a shape."""
    return tl.zeros((WIDTH,), tl.float32)


@triton.jit
def _centered(x: tensor, steps: tl.tuple, place: tl.tuple, FORM: constexpr) -> tl.tuple:
    """A row's chunks less its rounded mean, and their sums and sums of squares by lane."""
    CHUNKS: constexpr = FORM.chunks
    chunks, centered = (), ()  # type: tl.tuple, tl.tuple
    total = _zeros(FORM.width)
    sums, squares = total, total
    for i in tl.static_range(CHUNKS):
        chunks += (_load(x, _X, steps, place, _chunk(i, FORM), FORM),)
        total += chunks[i]
    pivot = tl.sum(total, 0) * (1.0 / FORM.hidden)
    for i in tl.static_range(CHUNKS):
        centered += (tl.where(_chunk(i, FORM) < FORM.hidden, chunks[i] - pivot, 0.0),)
        sums += centered[i]
        squares += centered[i] * centered[i]
    return centered, tl.join(sums, squares)


@triton.jit
def _statistics(means: tensor, eps: tensor) -> tl.tuple:
    """The mean and the inverse deviation, from the means of the values and of their squares."""
    mean, square = tl.split(means)
    return mean, tl.rsqrt(tl.maximum(square - mean * mean, 0.0, tl.PropagateNan.ALL) + eps)


@triton.jit
def normalize(
    x: tensor,
    weight: tensor,
    bias: tensor,
    scale: tensor,
    shift: tensor,
    y: tensor,
    eps: tensor,
    tokens: tensor,
    steps: tl.tuple,
    FORM: constexpr,
) -> None:
    """A program takes one token."""
    CHUNKS: constexpr = FORM.chunks
    row, tokens = tl.program_id(0), tokens.to(tl.int32)
    place = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    centered, sums = _centered(x, steps, place, FORM)
    mean, inverse = _statistics(tl.sum(sums, 0) * (1.0 / FORM.hidden), eps)
    # The compiler moves no load above a store, so every chunk is ready before any is stored.
    results = ()  # type: tl.tuple
    for i in tl.static_range(CHUNKS):
        channel = _chunk(i, FORM)
        value = _affine((centered[i] - mean) * inverse, weight, bias, steps, channel, FORM)
        gain = 1.0 + _load(scale, _SCALE, steps, place, channel, FORM)
        results += (value * gain + _load(shift, _SHIFT, steps, place, channel, FORM),)
    for i in tl.static_range(CHUNKS):
        _store(y, row.to(tl.int64), _chunk(i, FORM), results[i], FORM)


@triton.jit
def _affine(
    unit: tensor, weight: tensor, bias: tensor, steps: tl.tuple, channel: tensor, FORM: constexpr
) -> tensor:
    unit *= _load(weight, _WEIGHT, steps, (0, 0), channel, FORM)
    if bias is not None:
        unit += _load(bias, _BIAS, steps, (0, 0), channel, FORM)
    return unit


@triton.jit
def norm_grads(
    x: tensor,
    weight: tensor,
    bias: tensor,
    scale: tensor,
    grad: tensor,
    dx: tensor,
    dscale: tensor,
    sums: tensor,
    eps: tensor,
    counts: tl.tuple,
    steps: tl.tuple,
    FORM: constexpr,
    STAGES: constexpr,
) -> None:
    """A program takes a block of one sample's tokens, and leaves its rows of partial `sums`.

    These are Σg and Σg·x̂, or for a scale per token Σg, Σg·(1 + scale)·x̂ and Σg·(1 + scale). Only
    such a scale has its `dscale` written here.
    """
    CHUNKS: constexpr = FORM.chunks
    program = tl.program_id(0).to(tl.int64)
    tokens, block, blocks = counts
    sample, first = program // blocks, program % blocks * block
    gains, plain = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(CHUNKS):
        gain = _load(weight, _WEIGHT, steps, (0, 0), _chunk(i, FORM), FORM)
        if not FORM.varies:
            gain *= 1.0 + _load(scale, _SCALE, steps, (sample, 0), _chunk(i, FORM), FORM)
        gains += (gain,)
        plain += (_zeros(FORM.width),)
    weighted, scaled = plain, plain

    # Few programs fit a multiprocessor, so each fetches its next rows while it works on one.
    for index in tl.range(tl.minimum(block, tokens - first).to(tl.int32), num_stages=STAGES):
        token = first + index
        place, row = (sample, token), sample * tokens + token
        centered, own_sums = _centered(x, steps, place, FORM)
        grads, pulls = (), ()  # type: tl.tuple, tl.tuple
        pull_sums = _zeros(FORM.width)
        moments = pull_sums
        for i in tl.static_range(CHUNKS):
            g = _load(grad, _GRAD, steps, place, _chunk(i, FORM), FORM)
            grads += (g,)
            if FORM.varies:
                g *= 1.0 + _load(scale, _SCALE, steps, place, _chunk(i, FORM), FORM)
            pulls += (g,)
            pull_sums += g * gains[i]
            moments += g * gains[i] * centered[i]
        # Joined, four sums cross the warps in one exchange.
        means = tl.sum(tl.join(own_sums, tl.join(pull_sums, moments)), 0) * (1.0 / FORM.hidden)
        own_means, pull_means = tl.split(means)
        mean, inverse = _statistics(own_means, eps)
        mean_pull, moment = tl.split(pull_means)
        along = inverse * (moment - mean * mean_pull)
        products = ()  # type: tl.tuple
        for i in tl.static_range(CHUNKS):
            channel, unit = _chunk(i, FORM), (centered[i] - mean) * inverse
            _store(
                dx, row, channel, (pulls[i] * gains[i] - mean_pull - unit * along) * inverse, FORM
            )
            if FORM.varies:
                value = _affine(unit * gains[i], None, bias, steps, channel, FORM)
                _store(dscale, row, channel, grads[i] * value, FORM)
            products += (pulls[i] * unit,)
        plain, weighted = _added(plain, grads, FORM), _added(weighted, products, FORM)
        scaled = _added(scaled, pulls, FORM)

    row = program * (2 + FORM.varies)
    for i in tl.static_range(CHUNKS):
        _store(sums, row, _chunk(i, FORM), plain[i], FORM)
        _store(sums, row + 1, _chunk(i, FORM), weighted[i], FORM)
        if FORM.varies:
            _store(sums, row + 2, _chunk(i, FORM), scaled[i], FORM)


@triton.jit
def _added(sums: tl.tuple, terms: tl.tuple, FORM: constexpr) -> tl.tuple:
    CHUNKS: constexpr = FORM.chunks
    result = ()  # type: tl.tuple
    for i in tl.static_range(CHUNKS):
        result += (sums[i] + terms[i],)
    return result


@triton.jit
def norm_sums(
    sums: tensor,
    weight: tensor,
    bias: tensor,
    scale: tensor,
    dweight: tensor,
    dbias: tensor,
    dscale: tensor,
    dshift: tensor,
    batch: tensor,
    blocks: tensor,
    steps: tl.tuple,
    FORM: constexpr,
    SAMPLES: constexpr,
    BLOCKS: constexpr,
    CHANNELS: constexpr,
) -> None:
    """A program adds up the partial sums of its channels in a fixed order, with no atomics."""
    columns = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    weights = tl.zeros((SAMPLES, CHANNELS), tl.float32)
    biases = weights
    for first in range(0, batch, SAMPLES):
        sample = (first + tl.arange(0, SAMPLES)).to(tl.int64)[:, None]
        # Rows beyond the batch are masked as channels beyond the last are.
        live = (sample < batch) & (columns < FORM.hidden)[None, :]
        plain = tl.zeros((BLOCKS, SAMPLES, CHANNELS), tl.float32)
        weighted, scaled = plain, plain
        for start in range(0, blocks, BLOCKS):
            block = (start + tl.arange(0, BLOCKS))[:, None, None]
            row = (sample[None, :, :] * blocks + block) * (2 + FORM.varies)
            at, mask = (
                sums + row * FORM.hidden + columns[None, None, :],
                live[None] & (block < blocks),
            )
            plain += tl.load(at, mask, 0.0)
            weighted += tl.load(at + FORM.hidden, mask, 0.0)
            if FORM.varies:
                scaled += tl.load(at + 2 * FORM.hidden, mask, 0.0)
        of_grad, of_product = tl.sum(plain, 0), tl.sum(weighted, 0)
        channel = tl.where(live, columns[None, :], FORM.hidden)
        _store(dshift, sample, channel, of_grad, FORM)
        if FORM.varies:
            weights += of_product
            biases += tl.sum(scaled, 0)
        else:
            total = of_product * _load(weight, _WEIGHT, steps, (0, 0), channel, FORM)
            if bias is not None:
                total += of_grad * _load(bias, _BIAS, steps, (0, 0), channel, FORM)
            _store(dscale, sample, channel, total, FORM)
            gain = 1.0 + _load(scale, _SCALE, steps, (sample, 0), channel, FORM)
            weights += of_product * gain
            biases += of_grad * gain
    _store(dweight, 0, columns, tl.sum(weights, 0), FORM)
    _store(dbias, 0, columns, tl.sum(biases, 0), FORM)
