# Llama-style: grouped-query attention, RMSNorm, SwiGLU and no biases.
num-layers: 2
hidden-size: 128
num-attention-heads: 8
group-query-attention: true
num-query-groups: 2
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
untie-embeddings-and-output-weights: true
rotary-base: 500000
