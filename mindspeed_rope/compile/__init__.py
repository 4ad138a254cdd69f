"""The torch.compile back end: find hand-written RoPE and AdaLayerNorm, fuse them, then compile."""

from .entry import backend, match_counts

__all__ = ["backend", "match_counts"]
