"""The rotation in float64, written from its definition and sharing no code with the package."""

from itertools import pairwise

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# interleaved, MLA order, order restored
ORDERS = {
    "half": (False, False, False),
    "interleaved": (True, False, False),
    "mla": (False, True, False),
    "mla-restored": (False, True, True),
    "mla-interleaved": (True, True, False),
    "mla-interleaved-restored": (True, True, True),
}


def rotate(x, cos, sin, order="half", start=0):
    """Rotate channels from `start` on by matrices: P gathers MLA's order, and R turns each pair."""
    interleaved, mla, restore = ORDERS[order]
    x, cos, sin = (t.cpu().double() for t in (x, cos, sin))
    width = cos.shape[-1]
    turn = torch.zeros(width, width, dtype=torch.float64)
    for pair in range(width // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + width // 2)
        turn[b, a], turn[a, b] = -1, 1
    gather = torch.eye(width, dtype=torch.float64)
    if mla:
        gather = gather[:, [*range(0, width, 2), *range(1, width, 2)]]
    part = x[..., start : start + width] @ gather
    part = part * cos + (part @ turn) * sin
    if restore:
        part = part @ gather.T
    return torch.cat((x[..., :start], part, x[..., start + width :]), -1)


def rotate_by(x, angles, order="half", mscale=1.0, inverse=False, start=0):
    angles = angles.cpu().double() * (-1 if inverse else 1)
    return rotate(x, angles.cos() * mscale, angles.sin() * mscale, order, start)


def normalize(x, norm, weight=None, bias=None):
    """A norm of each head of [..., heads, size], or of all heads together."""
    rows = x.flatten(-2) if norm.across_heads else x
    if norm.kind == "layer":
        rows = rows - rows.mean(-1, keepdim=True)
    rows = rows / ((rows * rows).mean(-1, keepdim=True) + norm.eps).sqrt()
    if weight is not None:
        rows = rows * (weight + norm.zero_centered)
    return (rows if bias is None else rows + bias).reshape(x.shape)


def packed_rows(cu_seqlens, per_token, cp_size=1, cp_rank=0):
    """The table rows of one rank's tokens, by dealing out each sequence's chunks."""
    rows = []
    for start, end in pairwise(cu_seqlens):
        positions = list(range(start, end) if per_token else range(end - start))
        if cp_size > 1:
            size = len(positions) // (2 * cp_size)
            chunks = [positions[i * size : (i + 1) * size] for i in range(2 * cp_size)]
            positions = chunks[cp_rank] + chunks[-1 - cp_rank]
        rows += positions
    return rows


def assert_rounded(actual, expected, roundings=1, terms=1):
    """`actual` is `expected` after fp32 arithmetic on values near 1 and a rounding to its dtype.

    `roundings` above 1 allows for code that also rounds its tables or products. `terms` is the
    length of the sum behind each value.
    """
    assert actual.shape == expected.shape
    half_ulp = torch.finfo(actual.dtype).eps / 2
    noise = 2e-6 if actual.dtype != torch.float64 else 1e-13
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach().cpu().double(),
        rtol=half_ulp * roundings * 1.001,
        atol=(noise + 4 * half_ulp * (roundings - 1)) * terms**0.5,
    )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    whole = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    assert torch.equal(*(t.detach().cpu().contiguous().view(whole) for t in (actual, expected)))
