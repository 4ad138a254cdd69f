import functools
import math

import torch
from mindspeed.args_utils import get_full_args
from mindspeed.core.fusions.fused_rope import rotate, yarn_scale
from mindspeed.ops.npu_rotary_position_embedding import formula


def init_wrapper(init):
    @functools.wraps(init)
    def __init__(embedding, *args, **kwargs):
        embedding.dim = kwargs["kv_channels"]
        init(embedding, *args, **kwargs)
        args = get_full_args()
        if args.rope_scaling_type == "yarn":
            length = args.rope_scaling_original_max_position_embeddings
            args.rope_scaling_factor = args.max_position_embeddings / length
            embedding.inv_freq[1:] /= args.rope_scaling_factor  # YaRN, for so short a length.

    return __init__


def forward(embedding, length, offset=0, packed_seq=False, cp_group=None):
    angles = torch.outer(torch.arange(length) + float(offset), embedding.inv_freq)[:, None, None]
    if get_full_args().use_glm_rope:
        return torch.stack((angles.cos(), angles.sin()), -1)
    return angles.tile(2)


def apply_rotary_pos_emb_bshd(
    t, freqs, rotary_interleaved=False, multi_latent_attention=False, mscale=1.0
):
    args = get_full_args()
    if args.use_glm_rope:
        return formula(t, *freqs.repeat_interleave(2, -2).unbind(-1), 1)
    if args.rope_scaling_type == "yarn":
        mscale = yarn_scale(args.rope_scaling_factor, args)
    if args.rope_scaling_type == "longrope":
        length = args.rope_scaling_original_max_position_embeddings
        by_length = math.sqrt(math.log(args.max_position_embeddings) / math.log(length))
        mscale = (args.long_mscale if args.seq_length > length else args.short_mscale) or by_length
    return rotate(t, freqs, rotary_interleaved, mscale)
