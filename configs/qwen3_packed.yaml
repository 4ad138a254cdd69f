# Qwen3-style: RMSNorm on each query and key head, grouped queries, and packed documents.
num-attention-heads: 8
kv-channels: 32
group-query-attention: true
num-query-groups: 4
qk-layernorm: true
normalization: RMSNorm
norm-epsilon: 0.000001
swiglu: true
disable-bias-linear: true
rotary-base: 1000000
dataloader-inter-document-masking: true
seq-length: 256
micro-batch-size: 4
