defaults:
  - /large_model

blocks: 42
heads: 24
head_size: 256
mlp_size: 21504
