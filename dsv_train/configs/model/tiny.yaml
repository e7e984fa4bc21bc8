# @package _global_
# Trains in about a minute on a CPU.
model:
  blocks: 4
  heads: 4
  head_size: 32
  mlp_size: 256
  # With RoPE, so small a model takes far longer to learn where in the picture it is.
  positions: learned
objective:
  # The built-in codec gives pixels, whose layout is settled only at very high noise.
  shift: 12.0
