"""RoPE and AdaLayerNorm as people write them, and formulas that only look like them.

Every rotation takes x [B,S,N,D] and tables [1,S,1,D]. Those that need one entry a pair cut it out.
"""

import torch
import torch.nn.functional as F


def turn_halves(x):
    a, b = x.chunk(2, dim=-1)
    return torch.cat((-b, a), dim=-1)


def turn_pairs(x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-b, a], dim=-1).flatten(-2)


def narrow(*tables):
    return [table[..., : table.shape[-1] // 2] for table in tables]


def half_chunk(x, cos, sin):
    return x * cos + turn_halves(x) * sin


def half_slices(x, cos, sin):
    half = x.shape[-1] // 2
    return sin * torch.concat([x[..., half:].neg(), x[:, :, :, :half]], 3) + cos * x


def half_unbind(x, cos, sin):
    a, b = x.view(*x.shape[:-1], 2, -1).unbind(-2)
    return torch.add(x.mul(cos), torch.mul(torch.cat(tensors=[-b, a], axis=-1), sin))


def half_stack(x, cos, sin):
    a, b = x.split(x.shape[-1] // 2, -1)
    return x * cos + torch.stack((-b, a), -2).view_as(x) * sin


def half_head_first(x, cos, sin):
    return half_chunk(*(t.transpose(1, 2) for t in (x, cos, sin)))


def half_in_fp32(x, cos, sin):
    return half_chunk(x.float(), cos.float(), sin.float()).to(x.dtype)


def half_partial(x, cos, sin):
    cos, sin = narrow(cos, sin)
    width = cos.shape[-1]
    return torch.cat((half_chunk(x[..., :width], cos, sin).type_as(x), x[..., width:]), -1)


def half_of_last_channels(x, cos, sin):
    plain, rotary = x.chunk(2, -1)
    return torch.cat((plain, half_chunk(rotary, *narrow(cos, sin))), -1)


def half_two_parts(x, cos, sin):
    (a, b), (cos, sin) = x.chunk(2, -1), narrow(cos, sin)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def half_three_parts(x, cos, sin):
    cos, sin = narrow(*narrow(cos, sin))
    n = cos.shape[-1]
    a, b = x[..., :n], x[..., n : 2 * n]
    return torch.cat((cos * a - sin * b, sin * a + cos * b, x[..., 2 * n :]), -1)


def interleaved_unbind(x, cos, sin):
    return x * cos + turn_pairs(x) * sin


def interleaved_in_fp32(x, cos, sin):
    return (x.float() * cos + turn_pairs(x).float() * sin).to(x.dtype)


def interleaved_slices(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), 4).reshape(x.shape) * sin


def interleaved_two_parts(x, cos, sin):
    pairs, (cos, sin) = x.float().unflatten(-1, (-1, 2)), narrow(cos, sin)
    first = pairs[..., 0] * cos - pairs[..., 1] * sin
    second = pairs[..., 1] * cos + pairs[..., 0] * sin
    return torch.stack((first, second), -1).flatten(2).type_as(x)


def complex_product(x, cos, sin):
    freqs = torch.complex(*narrow(cos.float(), sin.float()))
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * freqs).flatten(3).type_as(x)


def complex_conjugate_in_fp64(x, cos, sin):
    freqs = torch.complex(*narrow(cos.double(), sin.double())).conj()
    pairs = torch.view_as_complex(x.double().unflatten(3, (-1, 2)))
    return torch.view_as_real(freqs * pairs).flatten(3, 4).to(x.dtype)


def complex_partial(x, cos, sin):
    rotary, plain = x.chunk(2, -1)
    return torch.cat((complex_product(rotary, *narrow(cos, sin)), plain), -1)


def strided_writes(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(x)


def strided_writes_of_halves(x, cos, sin):
    (a, b), (cos, sin), out = x.chunk(2, -1), narrow(cos, sin), x.new_zeros(x.shape)
    out[..., a.shape[-1] :] = a * sin + b * cos
    out[..., : a.shape[-1]] = a * cos - b * sin
    return out


def pairs_to_halves(x, cos, sin):
    a, b, (cos, sin) = x[..., 0::2], x[..., 1::2], narrow(cos, sin)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def added_to_halves(x, cos, sin, first=0, sign=-1, between=lambda out: None):
    """The defaults make it a rotation."""
    halves, (cos, sin) = x.unflatten(-1, (2, -1)), narrow(cos[..., None, :], sin[..., None, :])
    a, b = halves.chunk(2, -2)
    out = halves * cos
    out.narrow(-2, 1 - first, 1).addcmul_(a, sin)
    seen = between(out)
    out.narrow(-2, first, 1).addcmul_(-sin if sign < 0 else sin, b)
    return (out if seen is None else out + seen).flatten(-2)


def matrices(cos, sin):
    """Four different entries for each pair, so not rotations."""
    return torch.stack((cos, sin), -1).unflatten(-2, (-1, 2))


def matrix_product(x, cos, sin):
    pairs, both = x.reshape(*x.shape[:-1], -1, 1, 2), matrices(cos, sin)
    return (pairs[..., 1] * both[..., 1] + both[..., 0] * pairs[..., 0]).flatten(-2)


ROTATIONS = {
    "half": [
        half_chunk,
        half_slices,
        half_unbind,
        half_stack,
        half_head_first,
        half_in_fp32,
        half_partial,
        half_of_last_channels,
        half_two_parts,
        half_three_parts,
    ],
    "interleaved": [
        interleaved_unbind,
        interleaved_in_fp32,
        interleaved_slices,
        interleaved_two_parts,
        pairs_to_halves,
    ],
    "complex": [complex_product, complex_conjugate_in_fp64, complex_partial],
    "strided_writes": [strided_writes, strided_writes_of_halves, added_to_halves],
    "matrix": [matrix_product],
}


# These take x [B,S,H], and scale and shift [B,H].


def norm(x, *affine):
    return F.layer_norm(x, x.shape[-1:], *affine, eps=1e-3)


def norm_plain(x, scale, shift):
    return norm(x) * (1 + scale[:, None]) + shift[:, None]


def norm_affine(x, scale, shift):
    return shift.unsqueeze(1) + (scale + 1.0)[:, None, :] * norm(x, shift[0], scale[-1])


def norm_in_fp32(x, scale, shift):
    return norm_plain(x.float(), scale.float(), shift.float()).type_as(x)


def norm_per_token(x, scale, shift):
    return norm(x) * (1 + scale[:, None] * x) + shift[:, None] * x


def norm_shared_by_batch(x, scale, shift):
    return norm(x) * (1 + scale[0]) + shift[:1, None]


def norm_sequence_first(x, scale, shift):
    return norm(x.transpose(0, 1)) * (1 + scale) + shift


def norm_four_axes(x, scale, shift):
    x = x.unflatten(1, (-1, 2))
    return torch.addcmul(shift[:, None, None], norm(x), 1 + scale[:, None, None])


def norm_two_axes(x, scale, shift):
    return norm(x[:, 0]) * (1 + scale) + shift


NORMS = [
    norm_plain,
    norm_affine,
    norm_in_fp32,
    norm_per_token,
    norm_shared_by_batch,
    norm_sequence_first,
    norm_four_axes,
    norm_two_axes,
]


def rms(x, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rms_builtin(x, scale, shift):
    return F.rms_norm(x, x.shape[-1:], shift[0]) * (1 + scale[:, None]) + shift[:, None]


def rms_by_hand(x, scale, shift):
    unit = (1e-3 + torch.mean(x * x, dim=[2], keepdim=True)) ** -0.5 * x
    return torch.addcmul(shift[:, None], 1 + scale[:, None], unit)


def rms_without_shift(x, scale, shift):
    return shift[0] * (x * x.square().mean(-1, True).add(1e-3).rsqrt()) * (1 + scale[:, None])


RMS_NORMS = [rms_builtin, rms_by_hand, rms_without_shift]
