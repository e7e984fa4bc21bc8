"""Where a token is, and how far the noise has gone."""

import math

import torch
from torch import Tensor, nn


class LearnedPositions(nn.Module):
    """One table for each of time, height and width; a token gets the sum of its three rows."""

    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__()
        self.tables = nn.Parameter(torch.empty(3, max_positions, width))

    def forward(self, positions: Tensor) -> Tensor:
        """[S, 3] -> [S, width]."""
        t, h, w = (nn.functional.embedding(positions[:, a], self.tables[a]) for a in range(3))
        return t + h + w


def random_waves(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Initial position tables [3, positions, width] in which near rows are alike."""
    axes, positions, width = shape
    device = generator.device
    frequency = 0.5 * torch.randn(axes, 1, width, generator=generator, device=device)
    phase = 2 * math.pi * torch.rand(axes, 1, width, generator=generator, device=device)
    return 0.1 * torch.cos(torch.arange(positions, device=device)[:, None] * frequency + phase)


def rope_table(positions: Tensor, head_size: int) -> Tensor:
    """Cosines and sines [2, S, 1, head_size / 2], a third of the angles for each axis."""
    spatial = head_size // 6
    counts = (head_size // 2 - 2 * spatial, spatial, spatial)
    angles = torch.cat(
        [_angles(positions[:, axis], count) for axis, count in enumerate(counts)], dim=1
    )
    return torch.stack([angles.cos(), angles.sin()]).unsqueeze(2)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Apply RoPE to [B, S, H, D]. Channel i pairs with channel i + D/2."""
    cos, sin = table
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


def time_features(time: Tensor, size: int) -> Tensor:
    """[B] in [0, 1] -> [B, size]."""
    angles = _angles(1000 * time, size // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _angles(values: Tensor, count: int) -> Tensor:
    exponents = torch.arange(count, device=values.device) / count
    return values.float()[:, None] * 10_000**-exponents
