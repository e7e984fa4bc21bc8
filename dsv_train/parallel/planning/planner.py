"""Each block's plan for each clip length, as sparsity drifts. Numbers only, alike on all ranks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from dsv_train.errors import UserError
from dsv_train.parallel.parallel_config import ParallelConfig
from dsv_train.parallel.planning.cost import Demand, Job, plan_seconds
from dsv_train.parallel.planning.solver import least_memory, plan_memory, revise, solve
from dsv_train.parallel.rank_plan import Plan

_NEWEST_WEIGHT = 0.25  # In the moving average of the remote shares.
# Solving takes the host's time while the GPUs idle, and a smaller change cannot gain enough.
_LEAST_DRIFT = 0.03

Counts = tuple[int, ...] | None


class Planner:
    def __init__(self, config: ParallelConfig, job: Callable[[int], Job], memory: float) -> None:
        """job: from a clip length. memory: the bytes that a block's attention may take."""
        self.config, self.job, self.memory = config, cache(job), memory
        # By length, then by sequence ranks: [L, H].
        self.remote: dict[int, dict[int, np.ndarray]] = {}
        # By block and length, each with the demand that it was last judged on.
        self._sparse: dict[tuple[int, int], tuple[Plan, Demand]] = {}
        self._dense = cache(lambda tokens: self._solve(tokens, Demand()))
        self._gains: dict[tuple[int, int, Counts], float] = {}  # Until the remote shares change.

    def check_memory(self, tokens: int) -> None:
        """Refuse a cap of the user's that no plan can keep."""
        least = least_memory(self.job(tokens), Demand(), self.config.head_ranks)
        if self.config.attention_memory_gb is not None and least > self.memory:
            raise UserError(
                f"parallel.attention_memory_gb={self.config.attention_memory_gb} is too little for "
                f"clips of {tokens:,} tokens on {self.config.context} context ranks. Set it to "
                f"{1.01 * least / 1e9:.3g} or more, or to null, or raise parallel.context."
            )

    def demand(self, block: int, tokens: int, counts: Counts) -> Demand:
        remote = self.remote.get(tokens, {}).items()
        return Demand(counts, {cells: tuple(shares[block].tolist()) for cells, shares in remote})

    def plan(self, block: int, tokens: int, counts: Counts) -> Plan:
        """The standing plan. It changes nothing, so ranks need not ask alike."""
        if counts is None:
            return self._dense(tokens)
        if (block, tokens) in self._sparse:
            return self._sparse[block, tokens][0]
        return self._solve(tokens, self.demand(block, tokens, counts))

    def gain(self, block: int, tokens: int, counts: Counts) -> float:
        """The block's speed-up over dense attention, with each one's best plan and exchanges."""
        if (block, tokens, counts) not in self._gains:
            job, demand = self.job(tokens), self.demand(block, tokens, counts)
            dense = plan_seconds(job, Demand(), self._dense(tokens))
            sparse = plan_seconds(job, demand, self._solve(tokens, demand))
            self._gains[block, tokens, counts] = dense / sparse
        return self._gains[block, tokens, counts]

    def review(self, block: int, tokens: int, counts: Counts) -> Plan:
        """Plan again if the demand has drifted and the gain is worth it."""
        if counts is None:
            return self._dense(tokens)
        demand = self.demand(block, tokens, counts)
        if (block, tokens) not in self._sparse:
            self._sparse[block, tokens] = self._solve(tokens, demand), demand
        plan, judged = self._sparse[block, tokens]
        if _has_drifted(judged, demand):
            plan = revise(plan, self.job(tokens), demand, self.memory, self.config.head_ranks)
            self._sparse[block, tokens] = plan, demand
        return plan

    def absorb(self, tokens: int, shares: dict[int, np.ndarray]) -> None:
        old, self._gains = self.remote.get(tokens, shares), {}
        self.remote[tokens] = {n: old[n] + _NEWEST_WEIGHT * (shares[n] - old[n]) for n in shares}

    def to_json(self) -> dict[str, Any]:
        return {
            "remote": {
                str(tokens): {str(cells): shares.tolist() for cells, shares in splits.items()}
                for tokens, splits in self.remote.items()
            },
            "plans": [
                {
                    "block": block,
                    "tokens": tokens,
                    "plan": plan.to_json(),
                    "counts": list(demand.counts or ()),
                    "remote": {str(cells): list(row) for cells, row in demand.remote.items()},
                }
                for (block, tokens), (plan, demand) in self._sparse.items()
            ],
        }

    def load_json(self, saved: dict[str, Any]) -> None:
        """Plans that need more memory than this planner has are left out."""
        self.remote, self._sparse, self._gains = read_remote_shares(saved), {}, {}
        for entry in saved["plans"]:
            plan = Plan.from_json(entry["plan"])
            remote = {int(cells): tuple(row) for cells, row in entry["remote"].items()}
            demand = Demand(tuple(entry["counts"]), remote)
            job = self.job(entry["tokens"])
            least = least_memory(job, demand, self.config.head_ranks)
            if plan_memory(job, demand, plan) <= max(self.memory, least):
                self._sparse[entry["block"], entry["tokens"]] = plan, demand

    def _solve(self, tokens: int, demand: Demand) -> Plan:
        return solve(self.job(tokens), demand, self.memory, self.config.head_ranks)


def read_remote_shares(saved: dict[str, Any]) -> dict[int, dict[int, np.ndarray]]:
    """`Planner.remote`, from `Planner.to_json()`."""
    return {
        int(tokens): {int(cells): np.array(shares) for cells, shares in splits.items()}
        for tokens, splits in saved["remote"].items()
    }


def _has_drifted(old: Demand, new: Demand) -> bool:
    if old == new:
        return False
    if old.remote.keys() != new.remote.keys():
        return True
    before = np.array([old.counts, *(old.remote[cells] for cells in new.remote)])
    after = np.array([new.counts, *new.remote.values()])
    return bool((abs(after - before) > _LEAST_DRIFT * before).any())
