# YaRN stretches positions made for 128 tokens over sequences four times as long.
seq-length: 512
micro-batch-size: 2
rope-scaling-type: yarn
yarn-scaling-factor: 4
rope-scaling-original-max-position-embeddings: 128
