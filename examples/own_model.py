"""DSV attention in a model and a training loop of your own: python examples/own_model.py"""

import torch
import torch.nn.functional as F
from torch import nn

from dsv_train import DSVAttention, update_predictors

GRID, CHANNELS, HEADS, HEAD_SIZE = (4, 12, 12), 8, 2, 32
WIDTH = HEADS * HEAD_SIZE


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention = DSVAttention(HEADS, HEAD_SIZE, density=0.3, warmup_steps=10)  # 1
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(F.layer_norm(x, (WIDTH,))).unflatten(2, (3, HEADS, HEAD_SIZE))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = self.attention(q, k, v, GRID)  # 2, in place of scaled_dot_product_attention
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(CHANNELS + 1, WIDTH), Block(), Block(), nn.Linear(WIDTH, CHANNELS))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 31):
    # Flow matching, on clips of one flat colour.
    clean = torch.randn(2, 1, CHANNELS, device=device)
    noise = torch.randn(2, GRID[0] * GRID[1] * GRID[2], CHANNELS, device=device)
    time = torch.rand(2, 1, 1, device=device).expand(-1, noise.shape[1], -1)
    velocity = model(torch.cat([(1 - time) * clean + time * noise, time], dim=2))
    loss = F.mse_loss(velocity, noise - clean)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    figures = update_predictors(model)  # 3
    if step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f}, {figures['sparse_blocks']} sparse blocks")
