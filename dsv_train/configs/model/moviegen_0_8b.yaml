defaults:
  - /large_model

blocks: 28
heads: 12
head_size: 96
mlp_size: 5120
