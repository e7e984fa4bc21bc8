# @package _global_
# The paper's 2.7B model on 32x64x64 tokens, for 32 GPUs of 80 GB.
defaults:
  - override /model: moviegen_2_7b
  - override /data: wan_480p

data:
  buckets: []
  frames: 125
  height: 1024
  width: 1024
  vae_tiling: true
parallel:
  context: 4
plan:
  gpus: 32
