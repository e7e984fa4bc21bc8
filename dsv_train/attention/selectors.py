"""The ways of choosing each group's keys: by the predictor, by pooled scores, or by distance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from dsv_train.kernels.select import select_tiles
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.models.layout import TokenLayout
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import near_count
from dsv_train.sparsity.groups import (
    Geometry,
    centre_probes,
    group_centres,
    nearest_tiles,
    own_tiles,
    pooled_probes,
    split_runs,
)

_ROOM = 2  # Budgets by harm move, and recording a CUDA graph takes a second.


@dataclass(frozen=True)
class Share:
    """The part of a block's attention that this rank computes. By default, all of it."""

    heads: Tensor | None = None
    first_token: int = 0
    gather_keys: Callable[[Tensor], Tensor] | None = None

    def of_heads(self, x: Tensor, dim: int = 0) -> Tensor:
        return x if self.heads is None else x.index_select(dim, self.heads)


class Selector(Protocol):
    """Chooses the tiles that a block computes exactly."""

    @property
    def knees(self) -> Tensor | None:
        """float32 [H], for the summaries of the other tiles. None drops those tiles."""

    def __call__(self, q: Tensor, k: Tensor, share: Share) -> Selection: ...


@lru_cache(maxsize=256)
def clip_geometry(whole: TokenLayout, config: AttentionConfig) -> Geometry:
    return geometry_of(whole.positions, config)


def geometry_of(positions: Tensor, config: AttentionConfig) -> Geometry:
    """positions: [S, 3], of a whole clip's tokens in their compact order."""
    group_size, tile_size = config.group_size, config.tile_size
    near = near_count(config, len(positions))
    return Geometry(
        None if config.probes else group_centres(positions, group_size),
        nearest_tiles(positions, near, group_size, tile_size) if near else None,
    )


def knees_on(device: torch.device, config: AttentionConfig, knees: np.ndarray) -> Tensor | None:
    return torch.from_numpy(knees).to(device, non_blocking=True) if config.summarises else None


@dataclass
class PredictedSelector:
    """Keeps the tiles with the most predicted attention mass."""

    config: AttentionConfig
    projection: Tensor | None  # [2, H, D, R]. None scores with the full Q and K.
    counts: Tensor  # int32 [H]
    max_count: int
    knees: Tensor | None
    geometry: Geometry

    @classmethod
    def from_host(
        cls,
        config: AttentionConfig,
        projection: Tensor,
        counts: np.ndarray,
        knees: np.ndarray,
        geometry: Geometry,
    ) -> "PredictedSelector":
        device = projection.device
        return cls(
            config,
            projection,
            torch.from_numpy(counts).to(device, non_blocking=True),
            # A plain int would be compiled into the block, anew for every budget.
            DynamicInt(int(counts.max())),
            knees_on(device, config, knees),
            geometry,
        )

    def with_room(self, tokens: int) -> "PredictedSelector":
        """A copy that can `take_over` other weights and larger budgets."""
        tiles = count_runs(tokens, self.config.tile_size)
        roomy = replace(self, max_count=DynamicInt(min(tiles, _ROOM * int(self.max_count))))
        vars(roomy).update({name: x.clone() for name, x in self._tensors().items()})
        return roomy

    def take_over(self, other: "PredictedSelector") -> None:
        """Select as the other does, in place, as a CUDA graph needs it."""
        for name, x in self._tensors().items():
            x.copy_(getattr(other, name))

    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def __call__(self, q: Tensor, k: Tensor, share: Share) -> Selection:
        config = self.config
        first_group = share.first_token // config.group_size

        groups = split_runs(q.detach(), config.group_size)
        centres, near = self.geometry.narrow(first_group, groups.shape[2])
        if centres is None:
            probes = pooled_probes(groups, config.probes) * config.probe_gain
        else:
            probes = centre_probes(groups, centres)
        if self.projection is None:
            probes, keys = probes * q.shape[3] ** -0.5, k.detach()
        else:
            query_weight, key_weight = share.of_heads(self.projection, dim=1).to(q.dtype)
            probes = (probes.flatten(2, 3) @ query_weight).unflatten(2, probes.shape[2:4])
            keys = k.detach() @ key_weight
        return select_tiles(
            probes,
            keys if share.gather_keys is None else share.gather_keys(keys),
            share.of_heads(self.counts),
            max_count=self.max_count,
            group_size=config.group_size,
            tile_size=config.tile_size,
            first_group=first_group,
            keep_own=config.keep_own,
            favoured=near,
            # A summary's error grows with its weight, and the loss with that error's square.
            squared=config.summarises,
        )


@dataclass
class WindowSelector:
    """Keeps the same nearest tiles for every clip and head."""

    config: AttentionConfig
    nearest: Tensor  # [G, K]
    knees: Tensor | None

    def __call__(self, q: Tensor, k: Tensor, share: Share) -> Selection:
        size = self.config.group_size
        tiles = self.nearest.narrow(0, share.first_token // size, count_runs(q.shape[2], size))
        tiles = tiles.expand(*q.shape[:2], -1, -1)
        counts = tiles.new_full(tiles.shape[:3], tiles.shape[3])
        return Selection(tiles, counts, size, self.config.tile_size)


@dataclass
class PooledSelector:
    """Keeps the tiles whose mean key scores highest against the group's mean query."""

    config: AttentionConfig
    count: int
    knees: Tensor | None

    def __call__(self, q: Tensor, k: Tensor, share: Share) -> Selection:
        group_size, tile_size = self.config.group_size, self.config.tile_size
        k = k.detach() if share.gather_keys is None else share.gather_keys(k.detach())
        queries = split_runs(q.detach(), group_size).mean(-2, dtype=torch.float32)
        keys = split_runs(k, tile_size).mean(-2, dtype=torch.float32)
        with torch.autocast(q.device.type, enabled=False):
            scores = queries @ keys.mT
        if self.config.keep_own:
            groups = share.first_token // group_size + torch.arange(
                scores.shape[2], device=q.device
            )
            own = own_tiles(groups, k.shape[2], group_size, tile_size)
            scores = scores.masked_fill(own, torch.inf)
        tiles = scores.topk(self.count, sorted=False).indices.sort().values.int()
        return Selection(tiles, tiles.new_full(tiles.shape[:3], self.count), group_size, tile_size)
