# @package _global_
# The paper's 2.7B model on 64x64x64 tokens, for 64 GPUs of 80 GB.
defaults:
  - override /model: moviegen_2_7b
  - override /data: wan_480p

data:
  buckets: []
  frames: 253
  height: 1024
  width: 1024
  vae_tiling: true
parallel:
  context: 8
plan:
  gpus: 64
