"""Head-parallel (Ulysses) attention: trade a share of the tokens for a share of the heads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from dsv_train.parallel.exchange import Arrival, Convoy, Link
from dsv_train.parallel.rank_plan import Plan, Slice, count_rounds
from dsv_train.parallel.rows import place_rows, restore_rows


class _Traffic(NamedTuple):
    """One tensor's way from the tokens to the heads, in rows of one clip."""

    sent: dict[int, int]
    received: dict[int, int]
    length: int  # The tokens that arrive.

    def rows(self, batch: int) -> tuple[dict[int, int], dict[int, int]]:
        return (
            {rank: batch * rows for rank, rows in self.sent.items()},
            {rank: batch * rows for rank, rows in self.received.items()},
        )


class Round(NamedTuple):
    """The heads that a rank computes in one call."""

    heads: Tensor
    first_query: int  # In the clip.
    of_queries: _Traffic  # The output returns the same way.
    of_keys: _Traffic  # And of the values.


class HeadExchange:
    """Between [B, all heads, this rank's tokens, D] and [B, its heads, its cell's tokens, D].

    A rank's heads travel in a few rounds, so that the other rounds' transfers overlap the
    computation of one. Rows are ordered by round, owner, token, clip and head. What arrives from
    several ranks is then already one sequence.

    The shared heads make up the last round. Each rank of such a head gets its own slice of the
    queries, and a copy of the keys and values.

    Under a sequence split, the rounds travel together. Their transfers could overlap nothing, since
    a round's fetches queue behind them, and no slice could start before the slowest head returned.
    """

    def __init__(self, link: Link, plan: Plan, bounds: list[int], device: torch.device) -> None:
        self.link = link
        rank, width, count = link.ranks.rank, plan.head_ranks, count_rounds(plan, bounds[-1])
        head_rank, sequence_rank = plan.cell_of(rank)
        self._tokens = bounds[rank + 1] - bounds[rank]
        # The ranks that take our tokens, and those that give our cell its tokens.
        takers = [plan.rank_at(owner, rank // width) for owner in range(width)]
        givers = range(sequence_rank * width, (sequence_rank + 1) * width)
        first, last = bounds[givers.start], bounds[givers.stop]

        def whole(heads: Sequence[int]) -> _Traffic:
            """heads: how many each head rank takes."""
            sent = {taker: n * self._tokens for taker, n in zip(takers, heads, strict=True)}
            received = {r: heads[head_rank] * (bounds[r + 1] - bounds[r]) for r in givers}
            return _Traffic(sent, received, last - first)

        self.rounds: list[Round] = []
        messages: list[list[int]] = []
        owned = [plan.heads_of(owner) for owner in range(width)]
        for n in range(count):
            share = [each[len(each) * n // count : len(each) * (n + 1) // count] for each in owned]
            traffic = whole([len(heads) for heads in share])
            self.rounds.append(Round(_to_device(share[head_rank], device), first, traffic, traffic))
            messages += share

        self._copies = Counter(each.head for each in plan.slices)
        if plan.slices:
            keys = whole([owner < len(plan.slices) for owner in range(width)])
            start, heads, queries = _slice_queries(plan, bounds, rank, keys)
            self.rounds.append(Round(_to_device(heads, device), first + start, queries, keys))
            # A head's slices go to ascending ranks, so its rows are in order as one message.
            messages += [[head] for head in self._copies]

        self._together = plan.sequence_ranks > 1 and len(self.rounds) > 1

        # For each head: the heads of earlier messages, those of its own, and its place among them.
        earlier = accumulate(map(len, messages), initial=0)
        seats = {
            head: (before, len(heads), place)
            for heads, before in zip(messages, earlier, strict=False)
            for place, head in enumerate(heads)
        }
        self._seats = _to_device([seats[head] for head in sorted(seats)], device).T

    def carrier(self) -> Link | Convoy:
        """For all rounds of one tensor."""
        return Convoy(self.link, len(self.rounds)) if self._together else self.link

    def to_heads(self, q: Tensor, *others: Tensor) -> list[Iterator[Tensor]]:
        """Send all rounds of q, k and v at once. Each is waited for when the caller takes it."""
        batch, _, _, size = q.shape
        places = self._places(batch)
        sizes = [batch * sum(each.of_queries.sent.values()) for each in self.rounds]
        ordered = [place_rows(_token_major(x), places, len(places)) for x in (q, *others)]
        queries, *keys = (x.split(sizes) if len(sizes) > 1 else (x,) for x in ordered)
        if self._copies:
            keys = [(*pieces[:-1], self._copy_shared(pieces[-1])) for pieces in keys]

        def start(by: Link | Convoy, rows: Tensor, traffic: _Traffic, heads: Tensor) -> Arrival:
            arrival = by.start(rows, *traffic.rows(batch))
            shape = (traffic.length, batch, len(heads), size)
            return lambda: arrival().view(shape).permute(1, 2, 0, 3)

        rounds: list[Iterator[Tensor]] = []
        for_queries, *for_keys = (self.carrier() for _ in ordered)
        for n, (heads, _, of_queries, of_keys) in enumerate(self.rounds):
            arrivals = [start(for_queries, queries[n], of_queries, heads)]
            for by, pieces in zip(for_keys, keys, strict=True):
                arrivals.append(start(by, pieces[n], of_keys, heads))
            rounds.append(arrival() for arrival in arrivals)
        return rounds

    def start_return(self, by: Link | Convoy, ours: Round, x: Tensor) -> Arrival:
        """Send one round's output back to the ranks that hold its tokens."""
        received, sent = ours.of_queries.rows(len(x))
        return by.start(x.permute(2, 0, 1, 3).flatten(0, 2), sent, received)

    def to_tokens(self, returns: Sequence[Arrival], batch: int) -> Tensor:
        pieces = [arrival() for arrival in returns]
        rows = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        rows = restore_rows(rows, self._places(batch))
        return rows.view(batch, self._tokens, -1, rows.shape[1]).transpose(1, 2)

    def _places(self, batch: int) -> Tensor:
        """Where each row of [B, tokens, H] lies in a message. Too large to keep for every block."""
        earlier, siblings, place = self._seats
        count = self._tokens * batch
        turns = torch.arange(count, device=place.device).view(self._tokens, batch, 1)
        return (earlier * count + place + turns.transpose(0, 1) * siblings).flatten()

    def _copy_shared(self, rows: Tensor) -> Tensor:
        """Each shared head's rows, once for each of its slices."""
        by_head = zip(rows.chunk(len(self._copies)), self._copies.values(), strict=True)
        # In the backward pass, `expand` adds the gradients of the copies in fp32.
        return torch.cat([x.expand(copies, -1, -1) for x, copies in by_head]).flatten(0, 1)


def _slice_queries(
    plan: Plan, bounds: list[int], rank: int, keys: _Traffic
) -> tuple[int, list[int], _Traffic]:
    """The start of this rank's slice in its cell, its head if it has one, and the queries' way."""

    def rows(part: Slice | None, giver: int) -> int:
        first = bounds[giver - giver % plan.head_ranks]
        return part.overlap(bounds[giver] - first, bounds[giver + 1] - first) if part else 0

    ours = plan.slice_of(plan.cell_of(rank)[0])
    sent = {taker: rows(plan.slice_of(owner), rank) for owner, taker in enumerate(keys.sent)}
    received = {giver: rows(ours, giver) for giver in keys.received}
    if ours is None:
        return 0, [], _Traffic(sent, received, keys.length)
    return ours.start, [ours.head], _Traffic(sent, received, sum(received.values()))


def _token_major(x: Tensor) -> Tensor:
    """The rows of [B, H, S, D] in the order in which the model stores them."""
    return x.transpose(1, 2).flatten(0, 2)


def _to_device(values: object, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64).to(device, non_blocking=True)
