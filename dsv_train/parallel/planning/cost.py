"""What one block's attention costs under a plan: time, memory and bytes. Pure functions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summaries import SUMMARIES_PER_TILE
from dsv_train.parallel.planning.network import Network
from dsv_train.parallel.planning.rates import Launches, Rates, Work
from dsv_train.parallel.rank_plan import Plan, count_parts, token_bounds

_EXCHANGE_SECONDS = 30e-6  # The latency of an all-to-all. Assumed, not measured.
# The work that a slice of the queries divides. trainer.recompute=keep_attention does not repeat it.
_PER_QUERY = np.array(Work(dense_flops=1, sparse_flops=1, scores=1), dtype=bool)


@dataclass(frozen=True)
class Passes:
    """How the trainer runs a block. The defaults are those of the large models."""

    clips: int = 1
    itemsize: int = 2
    recompute: str = "keep_attention"  # If the blocks differ, that of the most.

    @property
    def forwards(self) -> int:
        return 1 if self.recompute == "none" else 2


@dataclass(frozen=True)
class Job:
    """All that the blocks have in common, for clips of one length."""

    tokens: int
    ranks: int
    heads: int
    head_size: int
    network: Network
    rates: Rates
    passes: Passes = Passes()
    group_size: int = 128
    tile_size: int = 64
    probes: int = 8  # Both are 0 where no predictor selects.
    predictor_rank: int = 32
    summaries: bool = True


@dataclass(frozen=True)
class Demand:
    """What one block asks for.

    counts: the tiles that each head keeps; None if the block is dense.
    remote: for each number of sequence ranks, the share of the other cells' keys that each head
        fetches. A split that was not measured is taken to fetch them all.
    """

    counts: tuple[int, ...] | None = None
    remote: Mapping[int, tuple[float, ...]] = field(default_factory=dict)

    def shares(self, sequence_ranks: int, heads: int) -> np.ndarray:
        measured = self.counts is not None and sequence_ranks in self.remote
        return np.array(self.remote[sequence_ranks]) if measured else np.ones(heads)


@dataclass(frozen=True)
class Costs:
    """The seconds of one split in all passes, for the longest cell on the worst-placed rank.

    No overlap is counted on. Every rank sends to every head rank, so a head exchange lasts as long
    as its busiest rank needs, for all ranks alike.
    """

    head_ranks: int
    queries: int  # Of the longest cell,
    fewest_queries: int  # and of the shortest.
    of_queries: list[float]  # For each head. Its slices divide this among them.
    of_keys: list[float]  # For each head. Each of its slices costs this again.
    taking: float  # The transfers of q, k, v and the output for the rank that takes a head,
    giving: float  # for each rank that gives its tokens of a head,
    farthest: float  # and for the rank that takes a head, if all of it came by the slowest link.
    # The GPU's seconds, then the host's. Whole heads are one call, and slices are another.
    per_call: tuple[float, float]
    per_part: tuple[float, float]
    together: bool  # Whether whole heads and slices travel in one exchange.

    def taken(self, heads: Any, shares: Any) -> Any:
        """The transfers for the ranks that take these whole heads, and slices of these shares."""
        # A slice takes all of k and v. Its queries come from few ranks, perhaps all far away.
        sliced = self.taking + np.minimum(self.taking, shares * self.farthest)
        return heads * self.taking + (shares > 0) * sliced / 2

    def finish(
        self, load: float, most: int, shared: int, slices: int, widest: float, taken: float
    ) -> float:
        """The block's seconds, if its busiest rank spends `load` on its heads.

        most: the most whole heads on a rank. shared: the number of shared heads.
        widest: the largest slice's share of its head's queries. taken: the most for any rank.
        """
        calls = (most > 0) + (slices > 0)
        parts = count_parts(most, self.queries) * (most > 0) + (slices > 0)
        given = (len(self.of_keys) - shared) * self.giving
        given_sliced = (slices * self.giving + shared * self.farthest / self.head_ranks) / 2
        if self.together:
            trading = max(taken, given + given_sliced)
        else:
            trading = max(most * self.taking, given) + max(self.taken(0, widest), given_sliced)
        on_gpu = calls * self.per_call[0] + parts * self.per_part[0] + trading + load
        return max(on_gpu, calls * self.per_call[1] + parts * self.per_part[1])

    def seconds(self, plan: Plan, waiting: float = 0) -> float:
        """waiting: adds this share of the time by which the busiest rank's load passes the mean."""
        shares, shared = query_shares(plan), np.array([owner is None for owner in plan.owners])
        loads = (shares * self.of_queries + (shares > 0) * self.of_keys).sum(1)
        heads, sliced = shares[:, ~shared].sum(1), shares[:, shared].sum(1)
        shape = plan.most_whole_heads, plan.owners.count(None), len(plan.slices)
        seconds = self.finish(loads.max(), *shape, sliced.max(), self.taken(heads, sliced).max())
        return float(seconds + waiting * (loads.max() - loads.mean()))


def query_shares(plan: Plan) -> np.ndarray:
    """[head ranks, H]: the share of each head's queries that a head rank computes."""
    shares = np.zeros((plan.head_ranks, len(plan.owners)))
    for head, owner in enumerate(plan.owners):
        if owner is not None:
            shares[owner, head] = 1
    for rank, (head, start, stop) in enumerate(plan.slices):
        shares[rank, head] = (stop - start) / plan.slices[-1].stop
    return shares


def head_work(job: Job, demand: Demand, sequence_ranks: int, queries: int) -> np.ndarray:
    """[H, kinds of `Work`] in one pass over a cell of this many queries, without `_call_work`."""
    clips, row = job.passes.clips, job.head_size * job.passes.itemsize
    sparse, split = demand.counts is not None, sequence_ranks > 1
    flops = 4 * job.head_size * clips * queries * _kept_keys(job, demand)
    keys = queries + demand.shares(sequence_ranks, job.heads) * (job.tokens - queries)
    scores = clips * count_runs(queries, job.group_size) * job.probes * job.tokens
    gathered = 2 * clips * keys * row * split
    amounts = {
        "sparse_flops" if sparse else "dense_flops": flops,
        "scores": scores * sparse,
        "query_bytes": clips * queries * row,
        "gathered_bytes": gathered,
        "picked_bytes": gathered * sparse,
    }
    work = np.zeros((job.heads, len(Work._fields)))
    for kind, amount in amounts.items():
        work[:, Work._fields.index(kind)] = amount
    return work


def rank_work(job: Job, demand: Demand, plan: Plan, rank: int) -> Work:
    head_rank, sequence_rank = plan.cell_of(rank)
    queries = cell_lengths(job.tokens, job.ranks, plan.head_ranks)[sequence_rank]
    shares = query_shares(plan)[head_rank, :, None]
    work = head_work(job, demand, plan.sequence_ranks, queries)
    total = (work * np.where(_PER_QUERY, shares, shares > 0)).sum(0)
    for parts, _ in _calls(job, plan, head_rank):
        total += _call_work(job, demand, plan.head_ranks, parts)
    return Work(*total.tolist())


def rank_launches(job: Job, demand: Demand, plan: Plan, rank: int) -> Launches:
    """In one pass."""
    calls = _calls(job, plan, plan.cell_of(rank)[0])
    launches = [_call_launches(job, demand, plan.head_ranks, *call) for call in calls]
    return Launches(*map(sum, zip(*launches, strict=True)))


def rank_gpu_seconds(job: Job, demand: Demand, plan: Plan, rank: int) -> float:
    """The computation of one forward and one backward pass."""
    rates = np.add(job.rates.forward, job.rates.backward)
    return float(np.dot(rank_work(job, demand, plan, rank), rates))


def rank_seconds(job: Job, demand: Demand, plan: Plan, rank: int) -> float:
    """One forward and one backward pass with no network: what a replay of this rank measures."""
    rates, share = job.rates, (job, demand, plan, rank)
    on_host = np.dot(rank_launches(*share), np.add(rates.host_forward, rates.host_backward))
    return max(rank_gpu_seconds(*share), float(on_host))


def split_costs(job: Job, demand: Demand, head_ranks: int, heads_inside: bool) -> Costs:
    sequence_ranks, passes, rates = job.ranks // head_ranks, job.passes, job.rates
    queries = max(cell_lengths(job.tokens, job.ranks, head_ranks))
    repeats = np.where(_PER_QUERY, 1 + (passes.recompute == "all"), passes.forwards)
    working = np.array(rates.forward) * repeats + rates.backward
    launching = np.array(rates.host_forward) * passes.forwards + rates.host_backward
    seconds = head_work(job, demand, sequence_ranks, queries) * working
    taking, giving, farthest, fetching = _byte_seconds(
        job.network, head_ranks, sequence_ranks, heads_inside
    )
    fetches = _fetched_bytes(job, demand, sequence_ranks) / sequence_ranks * fetching

    def call(parts: int) -> tuple[float, float]:
        on_gpu = np.dot(_call_work(job, demand, head_ranks, parts), working)
        on_host = np.dot(_call_launches(job, demand, head_ranks, parts, parts), launching)
        return float(on_gpu), float(on_host)

    (on_gpu, on_host), with_a_part = call(0), call(1)
    exchanges = (4 * (head_ranks > 1) + 3 * (sequence_ranks > 1)) * (passes.forwards + 1)
    traded = 4 * queries * _row_bytes(job)
    return Costs(
        head_ranks,
        queries,
        min(cell_lengths(job.tokens, job.ranks, head_ranks)),
        of_queries=seconds[:, _PER_QUERY].sum(1).tolist(),
        of_keys=(seconds[:, ~_PER_QUERY].sum(1) + fetches).tolist(),
        taking=traded * taking,
        giving=traded / head_ranks * giving,
        farthest=traded * farthest,
        per_call=(on_gpu + exchanges * _EXCHANGE_SECONDS, on_host),
        per_part=(with_a_part[0] - on_gpu, with_a_part[1] - on_host),
        together=sequence_ranks > 1,
    )


def plan_seconds(job: Job, demand: Demand, plan: Plan) -> float:
    """The slowest rank's computation and communication, forward and backward."""
    return split_costs(job, demand, plan.head_ranks, plan.heads_inside).seconds(plan)


def plan_bytes(job: Job, demand: Demand, plan: Plan) -> int:
    """What all ranks together send to other ranks, forward and backward.

    Each slice is taken to fetch its head's share of the remote keys, which is the most it can.
    """
    copies = (query_shares(plan) > 0).sum(0)
    rows = job.tokens * (job.heads + int(copies.sum()))  # Of q, and of k.
    bounds = token_bounds(job.tokens, job.ranks)
    for rank, (start, stop) in enumerate(pairwise(bounds)):
        head_rank, sequence_rank = plan.cell_of(rank)
        if sequence_rank == rank // plan.head_ranks:
            rows -= 2 * (stop - start) * plan.owners.count(head_rank)
            if ours := plan.slice_of(head_rank):
                first = bounds[sequence_rank * plan.head_ranks]
                rows -= stop - start + ours.overlap(start - first, stop - first)
    fetched = (copies * _fetched_bytes(job, demand, plan.sequence_ranks)).sum()
    return 2 * rows * _row_bytes(job) + round(fetched)  # The output goes as q does, and v as k.


def plan_imbalance(job: Job, demand: Demand, plan: Plan) -> float:
    """The query-key pairs of the busiest rank, over the mean of the ranks."""
    keys = _kept_keys(job, demand)
    queries = max(cell_lengths(job.tokens, job.ranks, plan.head_ranks))
    most = (query_shares(plan) * keys).sum(1).max() * queries
    return float(most * job.ranks / (keys.sum() * job.tokens))


class Memory(NamedTuple):
    """Bytes that attention takes on a rank."""

    results: int  # Output and indices: what trainer.recompute=keep_attention keeps.
    inputs: int  # Also held from a forward pass to its backward pass.
    backward: int  # Gradients and messages.


def rank_memory(job: Job, demand: Demand, head_ranks: int, heads: int) -> Memory:
    """For a rank with this many heads or slices, and a clip that needs every remote key."""
    clips, row = job.passes.clips, job.head_size * job.passes.itemsize
    queries = max(cell_lengths(job.tokens, job.ranks, head_ranks))
    cell, whole = clips * heads * queries * row, clips * job.tokens * row
    width = max(demand.counts or [0])
    indices = 4 * clips * heads * count_runs(queries, job.group_size) * width
    summarised = job.summaries and demand.counts is not None
    # A log-sum-exp for each query, and with summaries its spread and their share.
    results = cell + 4 * (3 if summarised else 1) * clips * heads * queries + indices
    if head_ranks == job.ranks:
        return Memory(results, 3 * cell, (4 + 2 * (job.ranks > 1)) * cell + indices)
    part = _widest_part(heads, queries)
    # dK and dV of one part, then the same as messages that leave and that arrive.
    return Memory(results, cell + 2 * heads * whole + indices, 4 * cell + 5 * part * whole)


@lru_cache(maxsize=4096)
def cell_lengths(tokens: int, ranks: int, head_ranks: int) -> tuple[int, ...]:
    return tuple(b - a for a, b in pairwise(token_bounds(tokens, ranks)[::head_ranks]))


@lru_cache(maxsize=4096)
def _widest_part(heads: int, queries: int) -> int:
    """Of this many heads or fewer, since fewer heads may come in fewer and wider parts."""
    return max((count_runs(n, count_parts(n, queries)) for n in range(1, heads + 1)), default=0)


def _calls(job: Job, plan: Plan, head_rank: int) -> list[tuple[int, int]]:
    """For the whole heads, then the slices: all ranks' parts, and those that this rank fills."""
    calls = []
    if most := plan.most_whole_heads:
        parts = count_parts(most, max(cell_lengths(job.tokens, job.ranks, plan.head_ranks)))
        calls.append((parts, min(parts, plan.owners.count(head_rank))))
    if plan.slices:
        calls.append((1, int(head_rank < len(plan.slices))))
    return calls


def _call_work(job: Job, demand: Demand, head_ranks: int, parts: int) -> Work:
    sparse = demand.counts is not None
    fetches = sparse and head_ranks < job.ranks
    return Work(calls=1, sparse_calls=sparse, fetches=fetches, parts=parts * fetches)


def _call_launches(job: Job, demand: Demand, head_ranks: int, parts: int, filled: int) -> Launches:
    if job.ranks == 1:  # Attention is then part of the block's compiled graph.
        return Launches()
    sparse, split = demand.counts is not None, head_ranks < job.ranks
    fetches = sparse and split
    return Launches(1, sparse, head_ranks > 1, split, fetches, parts * fetches, filled * fetches)


def _kept_keys(job: Job, demand: Demand) -> np.ndarray:
    """[H]: the keys that a query is scored against. Every summary counts as one."""
    if demand.counts is None:
        return np.full(job.heads, float(job.tokens))
    exact = np.minimum(np.array(demand.counts, dtype=float) * job.tile_size, job.tokens)
    return exact + _count_summaries(job)


def _count_summaries(job: Job) -> int:
    return job.summaries * SUMMARIES_PER_TILE * count_runs(job.tokens, job.tile_size)


def _row_bytes(job: Job) -> int:
    """Of one head of one token, in every pass."""
    passes = job.passes
    return (passes.forwards + 1) * passes.clips * job.head_size * passes.itemsize


def _fetched_bytes(job: Job, demand: Demand, sequence_ranks: int) -> np.ndarray:
    """[H]: what the cells of a head send each other in all passes."""
    passes = job.passes
    keys = demand.shares(sequence_ranks, job.heads) * job.tokens
    total = 2 * keys * job.head_size * passes.itemsize * (passes.forwards + 1)
    if demand.counts is not None:
        low_rank = job.tokens * job.predictor_rank * passes.itemsize
        total += (low_rank + count_runs(job.tokens, job.tile_size)) * passes.forwards
        total += _summary_bytes(job, sequence_ranks) * (passes.forwards + 1)
    return total * passes.clips * (sequence_ranks - 1)


def _summary_bytes(job: Job, sequence_ranks: int) -> int:
    """Of one head and clip: every summary, and each cell's share of the moments."""
    rows = _count_summaries(job) + sequence_ranks * job.head_size
    return job.summaries * rows * 2 * job.head_size * job.passes.itemsize


@lru_cache(maxsize=4096)
def _byte_seconds(
    network: Network, head_ranks: int, sequence_ranks: int, heads_inside: bool
) -> tuple[float, float, float, float]:
    """The worst rank's seconds for a byte that is taken as heads, given as heads, taken by the
    slowest link of the head exchange, and fetched from a peer.
    """
    plan = Plan(head_ranks, sequence_ranks, (), heads_inside)
    cells = np.array(
        [[plan.rank_at(h, s) for h in range(head_ranks)] for s in range(sequence_ranks)]
    )
    holders = np.arange(cells.size).reshape(cells.shape)

    def worst(ranks: np.ndarray, peers: np.ndarray) -> float:
        """Each rank of a row deals evenly with that row's peers, over both networks at once."""
        ranks, peers = ranks[:, :, None], peers[:, None, :]
        far = ranks // network.node_size != peers // network.node_size
        near = (~far & (ranks != peers)).mean(2).max() / network.intra_node_gbytes
        return float(max(near, far.mean(2).max() / network.inter_node_gbytes)) / 1e9

    # Fetched bytes are counted without a rank's own, which the mean includes.
    fetching = worst(cells.T, cells.T) * sequence_ranks / max(1, sequence_ranks - 1)
    nodes = np.hstack([cells, holders]) // network.node_size
    slowest = (
        network.inter_node_gbytes if np.ptp(nodes, axis=1).any() else network.intra_node_gbytes
    )
    return worst(cells, holders), worst(holders, cells), 1e-9 / slowest, fetching
