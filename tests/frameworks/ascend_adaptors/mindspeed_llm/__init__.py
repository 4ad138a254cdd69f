"""A stand-in for MindSpeed-LLM 26.1, which owns the scaling flags, frequencies and scale."""

import mindspeed

from mindspeed_llm.core.models.common.embeddings import rotary_pos_embedding as rope


def declare(group):
    group.add_argument("--rope-scaling-type", choices=["llama3", "yarn", "longrope", "plm"])
    group.add_argument("--rope-scaling-original-max-position-embeddings", type=int)
    group.add_argument("--rope-scaling-beta-fast", type=int, dest="deprecated_beta_fast")
    group.add_argument("--longrope-freqs-type", default="mul")
    group.add_argument("--use-glm-rope", action="store_true")
    for name, default in {
        "--beta-fast": 32,
        "--beta-slow": 1,
        "--rope-scaling-mscale": 1.0,
        "--rope-scaling-mscale-all-dim": 0.0,
        "--long-mscale": None,
        "--short-mscale": None,
    }.items():
        group.add_argument(name, type=float, default=default)


mindspeed.install(declare, rope.apply_rotary_pos_emb_bshd)
embeddings = "megatron.core.models.common.embeddings.rotary_pos_embedding"
mindspeed.patch(embeddings, "RotaryEmbedding.__init__", rope.init_wrapper)
mindspeed.patch(embeddings, "RotaryEmbedding.forward", rope.forward)
