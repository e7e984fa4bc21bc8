"""Where a token is, and how far the noise has gone."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

from dsv_train.models.layout import TokenLayout

PairRope = tuple[Tensor, Tensor]  # Cosines and signed sines, float32 [S, 1, D] each.


class LearnedPositions(nn.Module):
    """One table for each of time, height and width; a token gets the sum of its three rows."""

    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__()
        self.tables = nn.Parameter(torch.empty(3, max_positions, width))

    def forward(self, layout: TokenLayout) -> Tensor:
        """[S, width]. A matrix product, so that the backward pass needs no scatter."""
        rows = self.tables[:, : max(layout.grid)]
        places = torch.arange(rows.shape[1], device=rows.device)
        chosen = (layout.positions[:, :, None] == places).to(rows.dtype)
        return chosen.flatten(1) @ rows.flatten(0, 1)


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


def pair_rope(layout: TokenLayout, channels: tuple[int, ...], theta: float) -> PairRope:
    """diffusers' rotations of this rank's tokens. channels: for time, height and width."""
    cos, sin, axes = _waves(max(layout.grid), channels, theta, layout.positions.device)
    places = layout.positions[:, axes]
    return cos.gather(0, places).unsqueeze(1), sin.gather(0, places).unsqueeze(1)


def rotate_pairs(x: Tensor, rope: PairRope) -> Tensor:
    """Apply RoPE to [B, S, H, D]. Channel 2i pairs with channel 2i + 1.

    diffusers writes the even and the odd channels in turn. A swap is pointwise in both passes, so
    the compiler can fuse it with the norm.
    """
    cos, sin = rope
    return x * cos + x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * sin


@lru_cache(maxsize=64)
def _waves(
    length: int, channels: tuple[int, ...], theta: float, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines and signed sines [length, D] along an axis, and each channel's axis [D]."""
    # In float64, but only this once, and not on the GPU.
    exponents = torch.cat([torch.arange(0, n, 2, dtype=torch.float64) / n for n in channels])
    angles = torch.arange(length)[:, None] * theta**-exponents
    cos = angles.cos().repeat_interleave(2, dim=1)
    sin = torch.stack([-angles.sin(), angles.sin()], dim=2).flatten(1)
    axes = torch.arange(3).repeat_interleave(torch.tensor(channels))
    return cos.float().to(device), sin.float().to(device), axes.to(device)


def time_features(time: Tensor, size: int) -> Tensor:
    """[B] in [0, 1] -> [B, size]."""
    angles = _angles(1000 * time, size // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _angles(values: Tensor, count: int) -> Tensor:
    exponents = torch.arange(count, device=values.device) / count
    return values.float()[:, None] * 10_000**-exponents
