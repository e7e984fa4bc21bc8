"""What each block would ask for in the sparse stage, by a trained run's profile or without one."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dsv_train.attention.stages import Stages
from dsv_train.configs.schema import Config, saved_config
from dsv_train.parallel.parallel_config import divisors
from dsv_train.parallel.planning.cost import Demand
from dsv_train.parallel.planning.planner import read_remote_shares
from dsv_train.sparsity.budgets import head_densities, tile_counts
from dsv_train.sparsity.schedule import NO_LIMIT, BlockState
from dsv_train.sparsity.steering import steered


@dataclass(frozen=True)
class Profile:
    masses: np.ndarray  # [L, H, knots]: each head's profile.
    ready: np.ndarray  # Bool [L]: the blocks whose predictors are good enough.
    remote: dict[int, np.ndarray] = field(default_factory=dict)  # [L, H], by sequence ranks.
    density: float | None = None  # That the loss guard chose.
    harms: np.ndarray | None = None  # [L, H, knees, J]. None gives all heads equal budgets.

    @staticmethod
    def unobserved() -> "Profile":
        """Heads are alike, and their attention is spread evenly."""
        return Profile(BlockState.unobserved(1).profiles[None], np.ones(1, dtype=bool))

    @staticmethod
    def of_run(state: dict[str, Any]) -> "Profile":
        """state: a checkpoint's state.json."""
        config = saved_config(state["config"])
        # The clip's length bears on the budgets, which `demands` works out anew.
        stages = Stages(config.attention, config.model.blocks, config.model.heads, {1: NO_LIMIT})
        stages.load_json(state["blocks"], state["guard"])
        # The dispatcher may have kept a block dense on that run's clips, but not on longer ones.
        ready = [
            block.sparse or (block.predictor_loss or math.inf) < config.attention.threshold
            for block in stages.states
        ]
        remote = read_remote_shares(state["plan"]) if state["plan"] else {}
        masses = np.stack([block.profiles for block in stages.states])
        shares = remote[max(remote)] if remote else {}
        return Profile(masses, np.array(ready), shares, stages.guard.density, stages.harms())

    def demands(self, config: Config, tokens: int) -> list[Demand]:
        """A model of another size takes each block from the same depth, and heads from there on."""
        if config.attention.kind == "dense":
            return [Demand()] * config.model.blocks
        blocks, heads = self.masses.shape[:2]
        attention, model = config.attention, config.model
        if attention.is_steered and self.density is not None:
            attention = steered(attention, self.density, np.concatenate(self.masses))
        alike = np.arange(model.blocks) * blocks // model.blocks
        taken = divmod((alike[:, None] * heads + np.arange(model.heads)) % (blocks * heads), heads)
        harms = np.zeros(taken[0].shape) if self.harms is None else self.harms[taken]
        densities = head_densities(attention, self.masses[taken], harms, tokens)
        remote = {
            cells: shares[taken].tolist()
            for cells in divisors(config.parallel.context)
            if (shares := self._shares(cells)) is not None
        }

        def demand(block: int) -> Demand:
            counts = tile_counts(attention, densities[block], tokens).tolist()
            return Demand(tuple(counts), {cells: tuple(x[block]) for cells, x in remote.items()})

        return [demand(n) if self.ready[alike[n]] else Demand() for n in range(model.blocks)]

    def _shares(self, cells: int) -> np.ndarray | None:
        """Those of the finest measured split that is no finer, since larger cells need more."""
        coarser = [measured for measured in self.remote if measured <= cells]
        return self.remote[max(coarser)] if coarser else None
