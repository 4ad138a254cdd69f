#!/usr/bin/env python3
"""Pretrain a GPT with Megatron's trainer and fused RoPE, as `mindspeed-rope pretrain` does.

python scripts/pretrain_gpt.py --preset configs/llama_gqa.yaml
torchrun --nproc-per-node 2 scripts/pretrain_gpt.py --tensor-model-parallel-size 2
"""

import sys

try:
    from mindspeed_rope import patch_all
    from mindspeed_rope.cli import exit_status
    from mindspeed_rope.pretrain.command import prepared
except KeyboardInterrupt:  # Importing torch takes seconds.
    print("pretrain_gpt.py: interrupted", file=sys.stderr)
    sys.exit(130)


def main() -> None:
    with prepared(sys.argv[1:]) as train:
        patch_all()
        train()


if __name__ == "__main__":
    sys.exit(exit_status("pretrain_gpt.py", main))
