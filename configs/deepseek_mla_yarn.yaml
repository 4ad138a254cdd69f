# DeepSeek-style: multi-latent attention with YaRN. Of each head's 48 channels, 16 are rotated.
multi-latent-attention: true
q-lora-rank: 64
kv-lora-rank: 32
qk-head-dim: 32
qk-pos-emb-head-dim: 16
v-head-dim: 32
qk-layernorm: true
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
untie-embeddings-and-output-weights: true
rope-scaling-type: yarn
yarn-scaling-factor: 4
rope-scaling-original-max-position-embeddings: 32
rope-scaling-mscale: 1
rope-scaling-mscale-all-dim: 1
