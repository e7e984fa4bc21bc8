"""Query groups and key tiles: runs of tokens in an order that keeps neighbours together.

Shapes here and in the rest of the package: B clips, H heads, S tokens, D head size,
G groups, P probes, T tiles, R the predictor's rank, L blocks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsv_train.kernels.selection import count_runs


class Geometry(NamedTuple):
    """What selection needs to know of where a clip's tokens are."""

    centres: Tensor | None = None  # [G], where a group's centre query is its probe.
    near: Tensor | None = None  # Int32 [G, N], nearest first: the tiles that it always keeps.

    def of(self, groups: Tensor) -> "Geometry":
        return Geometry(*(None if x is None else x[groups] for x in self))

    def narrow(self, first: int, count: int) -> "Geometry":
        return Geometry(*(None if x is None else x.narrow(0, first, count) for x in self))


def split_runs(x: Tensor, size: int) -> Tensor:
    """[..., S, D] -> [..., runs, size, D]. The last token stands in for those past the end."""
    missing = -x.shape[-2] % size
    if missing:
        x = torch.cat([x, x[..., -1:, :].expand(*x.shape[:-2], missing, -1)], dim=-2)
    return x.unflatten(-2, (-1, size))


def pooled_probes(groups: Tensor, probes: int) -> Tensor:
    """[..., G, group size, D] -> [..., G, P, D]: the means of equal parts of each group."""
    return groups.unflatten(-2, (probes, -1)).mean(-2)


def centre_probes(groups: Tensor, centres: Tensor) -> Tensor:
    """[..., G, group size, D] -> [..., G, 1, D]: the paper's centre query."""
    return groups[..., torch.arange(len(centres), device=centres.device), centres, :].unsqueeze(-2)


def group_centres(positions: Tensor, group_size: int) -> Tensor:
    """[S, 3] -> [G]: the place in each group of the token nearest to its middle."""
    groups = split_runs(positions, group_size)
    return (group_size * groups - groups.sum(1, keepdim=True)).square().sum(2).argmin(1)


def own_tiles(groups: Tensor, tokens: int, group_size: int, tile_size: int) -> Tensor:
    """Bool [len(groups), T]: the tiles that overlap each of these groups."""
    tile_starts = torch.arange(count_runs(tokens, tile_size), device=groups.device) * tile_size
    starts = groups[:, None] * group_size
    return (tile_starts < starts + group_size) & (tile_starts + tile_size > starts)


def nearest_tiles(positions: Tensor, count: int, group_size: int, tile_size: int) -> Tensor:
    """Int32 [G, count]: each group's own tiles, then the others from the nearest on."""
    group_middles = split_runs(positions, group_size).float().mean(1)
    tile_middles = split_runs(positions, tile_size).float().mean(1)
    rows = []
    at_once = max(1, 2**24 // len(tile_middles))
    for groups in torch.arange(len(group_middles), device=positions.device).split(at_once):
        distance = (group_middles[groups, None] - tile_middles).square().sum(2)
        distance.masked_fill_(own_tiles(groups, len(positions), group_size, tile_size), -1)
        rows.append(distance.argsort(dim=1, stable=True)[:, :count].int())
    return torch.cat(rows)
