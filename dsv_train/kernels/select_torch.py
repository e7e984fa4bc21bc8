"""Tile selection in plain PyTorch: the CPU path, and the fused kernels' reference."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsv_train.kernels.selection import Selection, count_runs

_SCORE_ELEMENTS = 1 << 24  # The most probe-key scores held at a time.


@torch.no_grad()
def tile_scores(probes: Tensor, keys: Tensor, tile_size: int, squared: bool = False) -> Tensor:
    """Each tile's predicted share of each group's attention.

    That is the mean over probes of the sum over the tile's keys of softmax(probe . keys).
    squared: each probe's share is squared first, which favours tiles that a few queries need much.
    probes: [B, H, G, P, R]. keys: [B, H, Sk, R]. Returns float32 [B, H, G, T].
    """
    batch, heads, _, num_probes, _ = probes.shape
    num_keys = keys.shape[2]
    dtype = torch.promote_types(probes.dtype, torch.float32)
    keys = keys.to(dtype)
    step = max(1, _SCORE_ELEMENTS // max(1, batch * heads * num_probes * num_keys))
    scores = []
    with torch.autocast(probes.device.type, enabled=False):
        for part in probes.to(dtype).split(step, dim=2):
            weights = (part.flatten(2, 3) @ keys.mT).softmax(-1)
            tiled = pad(weights, (0, -num_keys % tile_size)).unflatten(-1, (-1, tile_size))
            shares = tiled.sum(-1).unflatten(2, part.shape[2:4])
            scores.append((shares.square() if squared else shares).mean(3).float())
    return torch.cat(scores, dim=2)


def favour(scores: Tensor, favoured: Tensor) -> None:
    """Lift these tiles [G, N] above all others in `scores` [..., G, T], the first the highest."""
    tiles = favoured.long().expand(*scores.shape[:-1], -1)
    lifted = torch.arange(favoured.shape[1] + 1, 1, -1, dtype=scores.dtype, device=scores.device)
    scores.scatter_(-1, tiles, lifted.expand_as(tiles))


def select(
    probes: Tensor,
    keys: Tensor,
    selection: Selection,
    first_group: int,
    keep_own: bool,
    favoured: Tensor | None,
    squared: bool = False,
) -> None:
    """Fill `selection.tiles` with each group's best `selection.counts` tiles, then zeros."""
    batch, heads, num_groups, width = selection.tiles.shape
    group_size, tile_size = selection.group_size, selection.tile_size
    num_tiles = count_runs(keys.shape[2], tile_size)
    tile_starts = torch.arange(num_tiles, device=keys.device) * tile_size
    # A matrix product's rounding depends on its shape. Ranking float64 results rounded to
    # float32 keeps a row's choice the same however heads and groups are shared between calls.
    probes, keys = probes.double(), keys.double()
    in_use = selection.in_use()
    step = max(1, _SCORE_ELEMENTS // (batch * heads * num_tiles))
    for start in range(0, num_groups, step):
        groups = slice(start, start + step)
        scores = tile_scores(probes[:, :, groups], keys, tile_size, squared).nan_to_num_(0.0)
        if favoured is not None:
            favour(scores, favoured[groups])
        if keep_own:
            numbers = first_group + start + torch.arange(scores.shape[2], device=keys.device)
            begins = numbers[:, None] * group_size
            own = (tile_starts < begins + group_size) & (tile_starts + tile_size > begins)
            scores.masked_fill_(own, torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :width]
        unused = ~in_use[:, :, groups]
        ascending = best.masked_fill(unused, num_tiles).sort().values
        selection.tiles[:, :, groups] = ascending.masked_fill(unused, 0)
