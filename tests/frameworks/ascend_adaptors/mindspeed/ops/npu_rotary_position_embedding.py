import torch

launches = []


def formula(x, cos, sin, mode):
    if mode:
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def npu_rotary_position_embedding(x, cos, sin, mode=0):
    launches.append(mode)
    return formula(x, cos, sin, mode)
