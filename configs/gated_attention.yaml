# Qwen3-Next-style attention: an output gate, QK RMSNorm, and a quarter of each head rotated.
num-attention-heads: 8
kv-channels: 32
group-query-attention: true
num-query-groups: 2
attention-output-gate: true
qk-layernorm: true
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
rotary-percent: 0.25
rotary-base: 10000000
