"""The video diffusion transformer. It knows nothing of sparsity or ranks."""
