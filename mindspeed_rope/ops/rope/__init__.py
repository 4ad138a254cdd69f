"""RoPE, alone and with the splits, norms and concatenations around it."""

from .api import HeadNorm, Packed, apply, mla_key_value, mla_query, rotate, rotate_qk, split_qkv
from .spec import Norm, Region, Rotation

__all__ = [
    "HeadNorm",
    "Norm",
    "Packed",
    "Region",
    "Rotation",
    "apply",
    "mla_key_value",
    "mla_query",
    "rotate",
    "rotate_qk",
    "split_qkv",
]
