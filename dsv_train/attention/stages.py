"""Each block's stage and budget as training goes on, and the log of their changes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dsv_train.kernels.selection import count_runs
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import (
    best_knees,
    head_densities,
    kept_mass,
    near_count,
    normalise_harms,
    tile_count,
    tile_counts,
)
from dsv_train.sparsity.schedule import (
    BlockState,
    DensityLimit,
    Hindrance,
    absorb,
    hindrance,
    in_warm_up,
)
from dsv_train.sparsity.steering import DENSE, GuardState, steered

logger = logging.getLogger(__name__)

_EXCHANGES = Hindrance(
    "exchanges",
    "dense attention is faster once the exchanges between ranks are counted "
    "(attention.dispatch=always overrules this)",
)


class Budget(NamedTuple):
    """What a block keeps of a clip of some length."""

    counts: np.ndarray  # [H]: tiles.
    knees: np.ndarray  # [H]
    density: float  # The share of the tiles, as a mean over the heads.
    mass: float  # Likewise, of the attention.


class Stages:
    """Host-side numbers only, the same on every rank.

    A block's stage is judged on the longest clips. Shorter ones share its densities, and run
    dense where that is faster for them.
    """

    def __init__(
        self,
        config: AttentionConfig,
        blocks: int,
        heads: int,
        limits: dict[int, DensityLimit],
        pays_across_ranks: Callable[[int, int, np.ndarray], bool] | None = None,
    ) -> None:
        """limits: for each clip length, in tokens.

        pays_across_ranks: whether a block's tile counts at a length beat dense attention when the
            exchanges of context parallelism are counted.
        """
        self._pays_across_ranks = pays_across_ranks
        self._asked, self.limits, self.longest = config, limits, max(limits)
        self.config = config  # As in force: with the guard's density, if it steers.
        self.guard = GuardState()
        self._hindrances: list[Hindrance | None] = [None] * blocks
        self.states = [BlockState.unobserved(heads)] * blocks
        # Kept until the next observation: the GPU is idle while the host works these out.
        self._allocated: tuple[np.ndarray, np.ndarray] | None = None
        self._budgets: dict[tuple[int, int], Budget] = {}
        self._set_states(self.states)
        if config.is_steered:
            config = replace(config, density=config.guard_min_density)
        least = config.mean_density or config.mass_bounds[0 if config.mass != 1 else 1]
        least = tile_count(config, least, self.longest) / count_runs(self.longest, config.tile_size)
        # Whatever the predictors may learn, the dispatcher would keep every block dense.
        self.futile = least > limits[self.longest].density

    def absorb(
        self,
        losses: list[float],
        profiles: np.ndarray,
        tokens: int,
        harms: np.ndarray | None = None,
    ) -> None:
        """Add the observer's findings on a clip of this length."""
        # A short clip, such as an image, says little about the long ones that cost the time.
        weight = tokens / self.longest
        scaled = np.zeros_like(self.harms()) if harms is None else normalise_harms(harms)
        seen = zip(self.states, losses, profiles, list(scaled), strict=True)
        self._set_states([absorb(*block, weight) for block in seen])

    def is_resting(self, step: int) -> bool:
        """Whether the predictors have stopped, so that the run costs no more than a dense one."""
        return self.futile and not in_warm_up(self.config, step)

    def advance(self, step: int) -> None:
        """Settle every block's stage for this step."""
        if self.config.kind == "dense":
            return
        if self.is_resting(step) and self.states[0].predictor_loss is not None:
            # The model moves on, and whoever loads it must not trust what was measured.
            unobserved = BlockState.unobserved(len(self.states[0].profiles))
            self._set_states([replace(unobserved, sparse=state.sparse) for state in self.states])
        news: dict[str, list[int]] = {}
        for block, state in enumerate(self.states):
            why = self._hindrance(step, block)
            before, self._hindrances[block] = self._hindrances[block], why
            self.states[block] = replace(state, sparse=why is None)
            if why is None and not state.sparse:
                news.setdefault(self._describe_sparse(block), []).append(block)
            elif why is not None and (before is None or before.kind != why.kind):
                change = "back to dense" if state.sparse else "dense"
                news.setdefault(f"{change}, because {why.text}", []).append(block)
        for text, blocks in news.items():
            logger.info("Step %d, %s: %s.", step, _name_blocks(blocks), text)

    def restore(self, step: int, saved: list[dict[str, Any]]) -> None:
        """Settle the stages for sampling after this step: what trained dense stays dense."""
        if self.config.kind == "dense":
            return
        # A run that ended with its warm-up has given no block its chance.
        untried = in_warm_up(self.config, step)
        for block, state in enumerate(self.states):
            may = untried or saved[block]["sparse"]
            self.states[block] = replace(state, sparse=may and not self._hindrance(step + 1, block))

    def set_guard(self, guard: GuardState) -> None:
        self.guard = guard
        self._set_states(self.states)

    @contextmanager
    def supposing(self, step: int, density: float | None) -> Iterator[None]:
        """For a while, the stages that this step would have if the guard chose this density.

        `DENSE` makes every block dense, whether or not the guard steers.
        """
        before = dict(vars(self))
        try:
            self.set_guard(replace(self.guard, density=density))
            self.states = [
                replace(state, sparse=density != DENSE and self._hindrance(step, block) is None)
                for block, state in enumerate(self.states)
            ]
            yield
        finally:
            vars(self).update(before)

    def mean_density(self, tokens: int) -> float:
        """Over all blocks, in a clip of this length."""
        return 1 - fmean(self._sparsity(block, tokens) for block in range(len(self.states)))

    def log_summary(self) -> None:
        sparse = sum(state.sparse for state in self.states)
        logger.info("%d of %d blocks are sparse.", sparse, len(self.states))
        reasons: dict[str, list[int]] = {}
        for block, why in enumerate(self._hindrances):
            if why is not None:
                reasons.setdefault(why.text, []).append(block)
        for text, blocks in reasons.items():
            logger.info("Still dense, %s: %s.", _name_blocks(blocks), text)

    def densities(self) -> np.ndarray:
        """[L, H]: the share of the keys that each head keeps when its block is sparse."""
        return self._allocation()[0]

    def knees(self) -> np.ndarray:
        return self._allocation()[1]

    def harms(self) -> np.ndarray:
        return np.stack([state.harms for state in self.states])

    def budget(self, block: int, tokens: int) -> Budget:
        """What the block keeps when it is sparse."""
        if (block, tokens) not in self._budgets:
            counts = tile_counts(self.config, self.densities()[block], tokens)
            shares = counts / count_runs(tokens, self.config.tile_size)
            mass = kept_mass(self.states[block].profiles, shares)
            budget = Budget(counts, self.knees()[block], float(shares.mean()), mass)
            self._budgets[block, tokens] = budget
        return self._budgets[block, tokens]

    def counts(self, block: int, tokens: int) -> np.ndarray | None:
        """The tiles that each head keeps in a clip of this length; None if it runs dense."""
        kept = self.budget(block, tokens)
        pays = self.states[block].sparse and kept.density <= self.limits[tokens].density
        return kept.counts if pays and not self._lost_to_exchanges(block, tokens, kept) else None

    def metrics(self, lengths: list[int]) -> dict[str, float]:
        """For a step whose passes had clips of these lengths."""
        row: dict[str, float] = {}
        sparsities = []
        for block, state in enumerate(self.states):
            sparsities.append(fmean(self._sparsity(block, tokens) for tokens in lengths))
            row[f"block_{block}/sparse"] = int(state.sparse)
            row[f"block_{block}/sparsity"] = sparsities[-1]
            if state.predictor_loss is not None:
                row[f"block_{block}/predictor_loss"] = state.predictor_loss
                row[f"block_{block}/kept_mass"] = self.budget(block, self.longest).mass
        return {
            "sparsity": fmean(sparsities),
            "sparse_blocks": sum(state.sparse for state in self.states),
            "predictor_loss": fmean(state.predictor_loss or 0 for state in self.states),
            **row,
        }

    def head_metrics(self) -> dict[str, float]:
        """The share of the longest clips' keys that each head skips."""
        tiles = count_runs(self.longest, self.config.tile_size)
        row = {}
        for block, state in enumerate(self.states):
            counts = self.counts(block, self.longest)
            for head in range(len(state.profiles)):
                skipped = 0 if counts is None else 1 - int(counts[head]) / tiles
                row[f"block_{block}/head_{head}/sparsity"] = round(skipped, 4)
        return row

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "sparse": s.sparse,
                "predictor_loss": s.predictor_loss,
                "profiles": s.profiles.tolist(),
                "harms": s.harms.tolist(),
            }
            for s in self.states
        ]

    def load_json(self, saved: list[dict[str, Any]], guard: dict[str, Any] | None = None) -> None:
        self.guard = GuardState(**guard or {})
        unobserved = BlockState.unobserved(len(self.states[0].profiles))
        self._set_states(
            [
                BlockState(
                    s["sparse"],
                    s["predictor_loss"],
                    np.array(s["profiles"]),
                    np.array(s.get("harms", unobserved.harms)),  # Format 1 has none.
                )
                for s in saved
            ]
        )

    def _allocation(self) -> tuple[np.ndarray, np.ndarray]:
        if self._allocated is None:
            profiles, harms = np.stack([state.profiles for state in self.states]), self.harms()
            densities = head_densities(self.config, profiles, harms, self.longest)
            self._allocated = densities, best_knees(harms, densities)
        return self._allocated

    def _set_states(self, states: list[BlockState]) -> None:
        self.states, self._allocated, self._budgets = states, None, {}
        if self._asked.is_steered:
            profiles = np.concatenate([state.profiles for state in states])
            self.config = steered(self._asked, self.guard.density or DENSE, profiles)

    def _hindrance(self, step: int, block: int) -> Hindrance | None:
        limit, state = self.limits[self.longest], self.states[block]
        if self.futile:
            state = replace(state, predictor_loss=0.0)  # It is not the predictor that hinders.
        if not self._asked.is_steered or self.guard.density not in (None, DENSE):
            kept = self.budget(block, self.longest)
            why = hindrance(self.config, step, state, kept.density, limit)
            if why is None and self._lost_to_exchanges(block, self.longest, kept):
                return _EXCHANGES
            return why
        least = self._asked.guard_min_density
        return hindrance(self.config, step, state, least, limit) or Hindrance(
            "guard",
            "the loss guard has found no density that holds "
            f"attention.tolerance={self._asked.tolerance} and is faster than dense attention",
        )

    def _lost_to_exchanges(self, block: int, tokens: int, kept: Budget) -> bool:
        pays = self._pays_across_ranks
        return bool(pays and self.limits[tokens].timed and not pays(block, tokens, kept.counts))

    def _sparsity(self, block: int, tokens: int) -> float:
        runs_dense = self.counts(block, tokens) is None
        return 0.0 if runs_dense else 1 - self.budget(block, tokens).density

    def _describe_sparse(self, block: int) -> str:
        kept, loss = self.budget(block, self.longest), self.states[block].predictor_loss
        text = f"now sparse, keeping {kept.density:.0%} of the keys"
        if loss is None:
            return text
        config = self.config
        text += f" and {kept.mass:.0%} of the attention mass (predictor loss {loss:.3g})"
        if kept.counts.max() <= near_count(config, self.longest):
            near = config.near_density
            text += f". These are only the nearest tiles (attention.near_density={near})"
        elif config.mean_density is None and self.densities()[block].min() >= config.mass_bounds[1]:
            most = config.mass_bounds[1]
            text += f". Every head is at attention.max_density={most}, rounded up to whole tiles"
        return text


def _name_blocks(blocks: list[int]) -> str:
    if len(blocks) == 1:
        return f"block {blocks[0]}"
    if len(blocks) > 2 and blocks == list(range(blocks[0], blocks[-1] + 1)):
        return f"blocks {blocks[0]}-{blocks[-1]}"
    return f"blocks {', '.join(map(str, blocks))}"
