"""Fuse one transformers or diffusers model. Neither library is imported here.

`patch` gives a module instance a `forward` that is compiled from the library's own source, in which
`rewrite` has replaced the rotations, norms and gated residuals by calls to `rotations`, `norms` and
`regions`. Those run a kernel where a probe has shown that it computes the same, and otherwise the
library's code.
"""

from .patch import patch_model, unpatch_model
from .report import PatchReport

__all__ = ["PatchReport", "patch_model", "unpatch_model"]
