"""Sparse attention as a function, with gradients: python examples/attention_function.py"""

import torch
import torch.nn.functional as F

from dsv_train import sparse_attention

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
grid = (6, 15, 20)  # Tokens along time, height and width.

# Features that change smoothly over the clip, so that a query attends to the keys around it.
places = torch.cartesian_prod(*(torch.arange(float(n)) for n in grid))
angles = places @ torch.randn(1, 2, 3, 32) / 3
q = 2 * torch.cat([angles.cos(), angles.sin()], dim=-1).to(device)  # [batch, heads, tokens, size]
k, v = q.clone(), torch.randn_like(q)
q.requires_grad_()

out = sparse_attention(q, k, v, density=0.4, grid=grid)
out.square().mean().backward()

dense = F.scaled_dot_product_attention(q, k, v)
print(f"Relative difference from dense attention: {(out - dense).norm() / dense.norm():.3f}")
