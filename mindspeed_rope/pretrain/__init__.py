"""The `pretrain` and `run` commands, and what they hand Megatron's trainer."""
