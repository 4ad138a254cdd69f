"""Fused rotary position embedding for Megatron."""
