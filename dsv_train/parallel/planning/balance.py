"""Dealing whole heads to ranks so that the slowest rank finishes soonest."""

from heapq import heappop, heappush

CLOSE_ENOUGH = 1.005
# Enough to try every worthwhile assignment of about ten heads. More heads even out without it.
_SEARCH_STEPS = 1000


def least_load(weights: list[float], ranks: int) -> float:
    """No assignment gives its busiest rank less than this."""
    most = -(-len(weights) // ranks)
    return max(sum(weights) / ranks, *weights, sum(sorted(weights)[:most]))


def rank_loads(weights: list[float], owners: list[int], ranks: int) -> list[float]:
    loads = [0.0] * ranks
    for weight, owner in zip(weights, owners, strict=True):
        loads[owner] += weight
    return loads


def assign_heads(weights: list[float], ranks: int, most_heads: int) -> list[int]:
    """Each head's rank. The paper stops at `longest_first`, which can be a third too slow."""
    ranks = min(ranks, len(weights))
    owners = longest_first(weights, [0.0] * ranks, [most_heads] * ranks)
    while _relieve_slowest(weights, owners, ranks, most_heads):
        pass
    if max(rank_loads(weights, owners, ranks)) > CLOSE_ENOUGH * least_load(weights, ranks):
        owners = _search(weights, owners, ranks, most_heads)
    return owners


def longest_first(weights: list[float], loads: list[float], limits: list[int]) -> list[int]:
    """loads: what each rank starts with. limits: the most heads that each takes."""
    owners = [0] * len(weights)
    free = sorted((loads[rank], rank, room) for rank, room in enumerate(limits) if room)
    for head in heaviest_first(weights):
        load, owners[head], room = heappop(free)
        if room > 1:
            heappush(free, (load + weights[head], owners[head], room - 1))
    return owners


def heaviest_first(weights: list[float]) -> list[int]:
    return sorted(range(len(weights)), key=lambda head: -weights[head])


def _relieve_slowest(weights: list[float], owners: list[int], ranks: int, most_heads: int) -> bool:
    """Make the best move or swap of one of the slowest rank's heads. False if none helps."""
    loads = rank_loads(weights, owners, ranks)
    slowest = loads.index(max(loads))
    free = [rank for rank in range(ranks) if owners.count(rank) < most_heads]
    best, change = loads[slowest] * (1 - 1e-9), {}
    for head in (head for head, owner in enumerate(owners) if owner == slowest):
        for rank in free:
            after = max(loads[slowest] - weights[head], loads[rank] + weights[head])
            if after < best:
                best, change = after, {head: rank}
        for other, rank in enumerate(owners):
            moved = weights[head] - weights[other]
            after = max(loads[slowest] - moved, loads[rank] + moved)
            if after < best:
                best, change = after, {head: rank, other: slowest}
    for head, rank in change.items():
        owners[head] = rank
    return bool(change)


def _search(weights: list[float], start: list[int], ranks: int, most_heads: int) -> list[int]:
    """Branch and bound, for a fixed number of steps so that every rank gets the same answer."""
    best, bar = start, max(rank_loads(weights, start, ranks)) / CLOSE_ENOUGH
    loads, counts, owners = [0.0] * ranks, [0] * ranks, list(start)
    order, steps = heaviest_first(weights), _SEARCH_STEPS

    def deal(dealt: int, slowest: float) -> None:
        nonlocal best, bar, steps
        if dealt == len(order):
            best, bar = list(owners), slowest / CLOSE_ENOUGH
            return
        steps -= 1
        head, tried = order[dealt], set()
        for rank in range(ranks):
            load, count = state = loads[rank], counts[rank]
            after = max(slowest, load + weights[head])
            if after < bar and count < most_heads and steps > 0 and state not in tried:
                tried.add(state)
                owners[head], loads[rank], counts[rank] = rank, load + weights[head], count + 1
                deal(dealt + 1, after)
                loads[rank], counts[rank] = state

    deal(0, 0.0)
    return best
