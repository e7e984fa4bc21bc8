"""The video diffusion transformers. They know nothing of sparsity or ranks."""
