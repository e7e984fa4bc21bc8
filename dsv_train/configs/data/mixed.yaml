# Square, wide and tall clips, and images. Small enough for a CPU.
buckets: [16x64x64, 8x48x96, 8x96x48, 1x64x64]
