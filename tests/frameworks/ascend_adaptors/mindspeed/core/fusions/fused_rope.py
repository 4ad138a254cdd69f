import math

import torch
from megatron.core.models.common.embeddings import rope_utils
from mindspeed.args_utils import get_full_args
from mindspeed.ops.npu_rotary_position_embedding import formula, npu_rotary_position_embedding


def yarn_scale(factor, args):
    weights = args.rope_scaling_mscale, args.rope_scaling_mscale_all_dim
    above, below = (1 + 0.1 * weight * math.log(factor) for weight in weights)
    return above / below


def rotate(t, freqs, interleaved, scale):
    width = freqs.shape[-1]
    kernel = npu_rotary_position_embedding if get_full_args().use_fused_rotary_pos_emb else formula
    rotated = kernel(t[..., :width], freqs.cos() * scale, freqs.sin() * scale, int(interleaved))
    return torch.cat((rotated, t[..., width:]), -1)


def apply_rotary_pos_emb_bshd(
    t, freqs, rotary_interleaved=False, multi_latent_attention=False, mscale=1.0
):
    """Its scale replaces the caller's, and MLA's order spans the whole head."""
    args = get_full_args()
    if getattr(args, "rope_scaling_type", None) == "yarn":
        mscale = yarn_scale(args.yarn_scaling_factor, args)
    if multi_latent_attention:
        t = torch.cat((t[..., ::2], t[..., 1::2]), -1)
    return rotate(t, freqs, rotary_interleaved, mscale)


def apply_rotary_pos_emb(t, freqs, config, cu_seqlens=None, mscale=1.0, cp_group=None, **newer):
    """Without apex it clears the config's flag. `newer` lets it run on the installed Megatron."""
    config.apply_rope_fusion = False
    options = config.rotary_interleaved, config.multi_latent_attention, mscale
    parts = [t] if cu_seqlens is None else t.unsqueeze(1).split(cu_seqlens.diff().tolist())
    y = torch.cat(
        [rope_utils._apply_rotary_pos_emb_bshd(x, freqs[: len(x)], *options) for x in parts]
    )
    return y.view(t.shape)
