"""Dealing heads to ranks when some heads' queries are shared out among a team of ranks."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise, product

from dsv_train.parallel.planning.balance import longest_first, rank_loads
from dsv_train.parallel.planning.cost import Costs
from dsv_train.parallel.rank_plan import ALIGNMENT, Slice

Teams = dict[int, list[int]]  # The ranks of each shared head.


def share_heads(
    costs: Costs, shared: tuple[int, ...], weights: list[float], most: int, fitting: int
) -> Iterator[tuple[list[int], dict[int, Slice]]]:
    """Yield a few good deals: the rank of each whole head, and the slice of each rank that has one.

    weights: the seconds of the whole heads, of which a rank takes at most `most`.
    fitting: the heads that a rank has the memory for, its slice included.
    """
    ranks = range(costs.head_ranks)
    # A team of one shares nothing, but it moves a head out of the round of the whole heads.
    for smallest in (1, 2):
        reserved, limits = [0.0] * len(ranks), [most] * len(ranks)
        # The second deal knows the teams of the first, and leaves their ranks time for the slices.
        for _ in range(2):
            owners = longest_first(weights, reserved, limits)
            loads = rank_loads(weights, owners, len(ranks))
            free = [rank for rank in ranks if owners.count(rank) < fitting]
            if len(free) < smallest * len(shared):
                break
            teams = _form_teams(costs, shared, loads, free, smallest)
            _swap_members(costs, teams, loads)
            yield owners, _cut_slices(costs, teams, loads)
            # Equal slices travel fastest, which on a slow network matters more than equal loads.
            yield owners, _cut_slices(costs, teams, [0.0] * len(ranks))
            for head, team in teams.items():
                for rank in team:
                    reserved[rank] = costs.of_keys[head] + costs.of_queries[head] / len(team)
                    limits[rank] = min(most, fitting - 1)


def _level(costs: Costs, head: int, team: list[int], loads: list[float]) -> float:
    """When the ranks of a team finish, if they finish together."""
    load = sum(loads[rank] for rank in team)
    return costs.of_keys[head] + (costs.of_queries[head] + load) / len(team)


def _form_teams(
    costs: Costs, shared: tuple[int, ...], loads: list[float], free: list[int], smallest: int
) -> Teams:
    """Each free rank, from the least loaded, joins the slowest team for as long as that helps."""
    teams: Teams = {head: [] for head in shared}
    levels = dict.fromkeys(shared, math.inf)
    for rank in sorted(free, key=loads.__getitem__):
        head = max(shared, key=levels.__getitem__)
        if loads[rank] + costs.of_keys[head] >= levels[head]:
            break
        teams[head].append(rank)
        if len(teams[head]) >= smallest:
            levels[head] = _level(costs, head, teams[head], loads)
    return teams


def _swap_members(costs: Costs, teams: Teams, loads: list[float]) -> None:
    """Swap a rank of the slowest team for a less loaded rank of another, until no swap helps."""
    while True:
        levels = {head: _level(costs, head, team, loads) for head, team in teams.items()}
        slowest = max(levels, key=levels.__getitem__)
        best, swap, ours = levels[slowest] * (1 - 1e-3), None, teams[slowest]
        for head, theirs in teams.items():
            for (i, given), (j, taken) in product(enumerate(ours), enumerate(theirs)):
                moved = loads[given] - loads[taken]
                after = max(levels[slowest] - moved / len(ours), levels[head] + moved / len(theirs))
                if after < best:
                    best, swap = after, (theirs, i, j)
        if swap is None:
            return
        theirs, i, j = swap
        ours[i], theirs[j] = theirs[j], ours[i]


def _cut_slices(costs: Costs, teams: Teams, loads: list[float]) -> dict[int, Slice]:
    """By rank, in the order of the heads and their queries. No slice is empty in any cell."""
    slices: dict[int, Slice] = {}
    last = (costs.fewest_queries - 1) // ALIGNMENT
    for head, team in sorted(teams.items()):
        level = _level(costs, head, team, loads) - costs.of_keys[head]
        *ends, total = accumulate(max(1e-12, level - loads[rank]) for rank in team)
        cuts = (min(last, round(end / total * costs.queries / ALIGNMENT)) for end in ends)
        spans = pairwise((0, *(ALIGNMENT * cut for cut in cuts), costs.queries))
        slices |= {r: Slice(head, a, b) for r, (a, b) in zip(team, spans, strict=True) if a < b}
    return slices
