# Trains in about a minute on a CPU.
blocks: 4
heads: 4
head_size: 32
mlp_size: 256
