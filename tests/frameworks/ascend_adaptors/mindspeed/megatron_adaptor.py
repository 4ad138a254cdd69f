import sys

import mindspeed

# The real one now fakes Transformer Engine, which Megatron looks for as it is imported.
came_before_megatron = "megatron.core" not in sys.modules

from mindspeed.core.fusions.fused_rope import apply_rotary_pos_emb_bshd  # noqa: E402

mindspeed.install(lambda group: None, apply_rotary_pos_emb_bshd)
