# A micro-batch's documents lie in one row (THD). Positions restart and attention stops at each.
dataloader-inter-document-masking: true
seq-length: 256
micro-batch-size: 4
