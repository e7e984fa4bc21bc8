defaults:
  - /large_model

blocks: 32
heads: 16
head_size: 128
mlp_size: 8192
