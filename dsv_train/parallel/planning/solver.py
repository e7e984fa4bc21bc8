"""Chooses one block's plan: the split, each head's rank, and what stays inside a node."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import combinations, islice
from operator import add
from typing import NamedTuple

from dsv_train.kernels.selection import count_runs
from dsv_train.parallel.parallel_config import divisors
from dsv_train.parallel.planning.balance import (
    CLOSE_ENOUGH,
    assign_heads,
    heaviest_first,
    least_load,
)
from dsv_train.parallel.planning.cost import (
    Costs,
    Demand,
    Job,
    plan_seconds,
    rank_memory,
    split_costs,
)
from dsv_train.parallel.planning.sharing import share_heads
from dsv_train.parallel.rank_plan import Plan, Slice, splits_by_sequence

# A smaller gain is within the cost model's error, and not worth a change in the order of sums.
_LEAST_GAIN = 1.03
# The heaviest heads are shared. The most promising options also try lighter ones in their place.
_CHOICES_OF_SHARED_HEADS, _THOROUGH_OPTIONS = 5, 3
# Between plans of nearly equal time, this prefers even loads. Those are bought with transfers, for
# which the cost model credits no overlap and charges each slice all of its head's fetches.
_WAITING = 0.1


class _Option(NamedTuple):
    bound: float  # No plan of this kind is faster.
    costs: Costs
    heads_inside: bool
    fitting: int  # The heads that a rank has the memory for. A slice counts as one.
    most: int  # Whole heads on a rank.
    shared: int  # The number of shared heads.


def solve(
    job: Job,
    demand: Demand,
    memory: float = math.inf,
    head_ranks: int | None = None,
    sharing: bool = True,
) -> Plan:
    """The fastest plan, but for near ties, that takes at most `memory` bytes on every rank.

    If none does, the fastest of those that take least. head_ranks: a split that the user fixed.
    sharing: whether several head ranks may share a head.
    """
    memory = max(memory, least_memory(job, demand, head_ranks))
    options = []
    for ranks in _splits(job, head_ranks):
        fitting = _heads_that_fit(job, demand, ranks, memory)
        has_choice = 1 < ranks < job.ranks and job.ranks > job.network.node_size
        for inside in (True, False) if has_choice else (True,):
            costs = split_costs(job, demand, ranks, inside)
            for shared in range(1 + sharing * min(job.heads, ranks // 2)):
                options.append(_options(costs, inside, shared, fitting))

    best, fastest, tried = None, math.inf, 0
    for option in merge(*options, key=lambda option: option.bound):
        if option.bound * CLOSE_ENOUGH >= fastest:
            break
        tried += option.shared > 0
        choices = _CHOICES_OF_SHARED_HEADS if tried <= _THOROUGH_OPTIONS else 1
        for plan in _plans(job, option, choices):
            if (seconds := option.costs.seconds(plan, _WAITING)) < fastest:
                best, fastest = plan, seconds
    assert best is not None
    return best


def revise(plan: Plan, job: Job, demand: Demand, memory: float, head_ranks: int | None) -> Plan:
    """`plan` itself, unless another is clearly faster or it no longer fits."""
    best = solve(job, demand, memory, head_ranks)
    if plan_memory(job, demand, plan) > max(memory, plan_memory(job, demand, best)):
        return best
    gain = plan_seconds(job, demand, plan) / plan_seconds(job, demand, best)
    return best if gain > _LEAST_GAIN else plan


def plan_memory(job: Job, demand: Demand, plan: Plan) -> int:
    return _memory(job, demand, plan.head_ranks, plan.most_heads)


def least_memory(job: Job, demand: Demand, head_ranks: int | None) -> int:
    return min(_memory(job, demand, n, count_runs(job.heads, n)) for n in _splits(job, head_ranks))


def _options(costs: Costs, inside: bool, shared: int, fitting: int) -> Iterator[_Option]:
    """One for each limit on a rank's whole heads. Their bounds ascend."""
    ranks, weights = costs.head_ranks, sorted(map(add, costs.of_queries, costs.of_keys))
    whole = weights[: len(weights) - shared]
    load = least_load(whole, ranks) if whole else 0
    # A shared head has at least two slices.
    load = max(load, (sum(weights) + shared * min(costs.of_keys)) / ranks)
    for most in range(count_runs(len(whole), ranks), min(fitting, len(whole)) + 1):
        # If the slices outnumber the other ranks, one joins a rank that has the most whole heads.
        joined = 2 * shared > ranks * most - len(whole)
        taken = max(costs.taken(most, joined / costs.queries), costs.taken(0, shared / ranks))
        bound = costs.finish(load, most, shared, 2 * shared, shared / ranks, taken)
        yield _Option(bound, costs, inside, fitting, most, shared)


def _plans(job: Job, option: _Option, choices: int) -> Iterator[Plan]:
    _, costs, inside, fitting, most, count = option
    ranks, candidates = costs.head_ranks, combinations(heaviest_first(costs.of_queries), count)
    for shared in islice(candidates, choices):
        whole = [head for head in range(job.heads) if head not in shared]
        weights = [costs.of_queries[head] + costs.of_keys[head] for head in whole]
        deals: Iterable[tuple[list[int], dict[int, Slice]]]
        if shared:
            deals = share_heads(costs, shared, weights, most, fitting)
        else:
            deals = [(assign_heads(weights, ranks, most), {})]
        for dealt, slices in deals:
            # Ranks are numbered by slice and then by head, so that equal deals are equal plans.
            numbers = {rank: n for n, rank in enumerate(dict.fromkeys([*slices, *dealt]))}
            owners = dict(zip(whole, map(numbers.get, dealt), strict=True))
            by_head = tuple(map(owners.get, range(job.heads)))
            yield Plan(ranks, job.ranks // ranks, by_head, inside, tuple(slices.values()))


def _splits(job: Job, head_ranks: int | None) -> list[int]:
    if not splits_by_sequence(job.tokens, job.ranks):
        return [job.ranks]
    return [head_ranks] if head_ranks else divisors(job.ranks)[::-1]


def _memory(job: Job, demand: Demand, head_ranks: int, heads: int) -> int:
    return sum(rank_memory(job, demand, head_ranks, heads))


def _heads_that_fit(job: Job, demand: Demand, head_ranks: int, memory: float) -> int:
    counts = range(1, job.heads + 1)
    return bisect_right(counts, memory, key=lambda heads: _memory(job, demand, head_ranks, heads))
