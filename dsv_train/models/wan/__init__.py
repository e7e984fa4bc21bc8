"""Wan, as diffusers' own `WanTransformer3DModel` behind the two seams of our DiT."""
