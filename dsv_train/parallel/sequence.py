"""Sequence-wise context parallelism: fetch only the remote keys that were selected."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.parallel.exchange import Arrival, Link
from dsv_train.parallel.plan import Plan, count_parts
from dsv_train.parallel.rows import place_rows, take_rows

T = TypeVar("T")
Fetched = tuple[Tensor, Tensor, Selection]


class SequenceExchange:
    """Among the ranks that hold the same heads for different tokens.

    Keys and values come in parts of a few heads. One part travels while the part before it is
    computed, and only one part's messages take memory at a time.
    """

    def __init__(self, link: Link, plan: Plan, bounds: list[int], device: torch.device) -> None:
        self.link, self.tokens = link, bounds[-1]
        head_rank, sequence_rank = plan.cell_of(link.ranks.rank)
        edges = bounds[:: plan.head_ranks]
        self._peers = [plan.rank_at(head_rank, index) for index in range(plan.sequence_ranks)]
        self._lengths = [stop - start for start, stop in pairwise(edges)]
        self._stops = torch.tensor(edges[1:]).to(device, non_blocking=True)
        self.first_token, self._own = edges[sequence_rank], self._lengths[sequence_rank]

        heads = len(plan.heads_of(head_rank))
        parts = count_parts(plan.most_heads, max(self._lengths))
        cuts = [heads * part // parts for part in range(parts + 1)]
        self._parts = [slice(*cut) for cut in pairwise(cuts)]

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """[B, H, S, D], as the heads of each part."""
        if len(self._parts) == 1:
            return (x,)
        return x.split([part.stop - part.start for part in self._parts], dim=1)

    def gather(self, x: Tensor) -> Tensor:
        """[B, H, our tokens, D] -> [B, H, all tokens, D]."""
        return self._start_gather(x)()

    def gather_parts(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each part's keys and values for all tokens."""

        def start(k: Tensor, v: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
            keys, values = self._start_gather(k), self._start_gather(v)
            return lambda: (keys(), values())

        return _one_ahead(map(start, self.split(k), self.split(v)))

    def fetch_parts(self, k: Tensor, v: Tensor, selection: Selection) -> Iterator[Fetched]:
        """Yield each part's selected keys and values, and the selection in those.

        Gradients of the fetched tiles go back to the ranks that own them.
        """
        size = selection.tile_size
        needed = self._needed(selection)
        wanted = self._exchange_requests(needed, size)
        starts = torch.arange(0, self.tokens, size, device=needed.device)
        keys = needed * (self.tokens - starts).clamp(max=size)[:, None, None]
        incoming = keys.new_zeros(len(self._peers), *keys.shape[1:])
        incoming.index_add_(0, torch.bucketize(starts, self._stops, right=True), keys)
        # The host's only wait: an all-to-all must know its sizes.
        sizes = torch.stack([self._count_own_keys(wanted, size), incoming]).cpu().numpy()

        def start(heads: slice, k: Tensor, v: Tensor) -> Callable[[], Fetched]:
            send, receive = sizes[..., heads]
            arrivals = self._send_keys((k, v), wanted[..., heads], send, receive, size)
            tiles, counts = selection.tiles[:, heads], selection.counts[:, heads]
            part = replace(selection, tiles=tiles, counts=counts)
            return lambda: _pack(arrivals, needed[..., heads], receive.sum(0), part, self.tokens)

        return _one_ahead(map(start, self._parts, self.split(k), self.split(v)))

    def count_remote_keys(self, selection: Selection, splits: list[int]) -> Tensor:
        """[splits, H]: the keys that we would send, were the peers joined into that many cells."""
        wanted = self._exchange_requests(self._needed(selection), selection.tile_size)
        place, counts = self._peers.index(self.link.ranks.rank), []
        for cells in splits:
            by_cell = wanted.unflatten(0, (cells, -1)).any(1)
            keys = self._count_own_keys(by_cell, selection.tile_size).sum(1)
            counts.append(keys.sum(0) - keys[place * cells // len(self._peers)])
        return torch.stack(counts)

    def _by_peer(self, counts: list[int]) -> dict[int, int]:
        return dict(zip(self._peers, counts, strict=True))

    def _start_gather(self, x: Tensor) -> Arrival:
        # In the backward pass, `expand` adds the gradients of the peers in fp32; `cat` would not.
        copies = x.permute(2, 0, 1, 3).expand(len(self._peers), -1, -1, -1, -1).flatten(0, 1)
        send = dict.fromkeys(self._peers, self._own)
        arrival = self.link.start(copies, send, self._by_peer(self._lengths))
        return lambda: arrival().permute(1, 2, 0, 3)

    def _needed(self, selection: Selection) -> Tensor:
        """Bool [T, B, H]: the tiles that any of our groups keeps."""
        count = count_runs(self.tokens, selection.tile_size)
        columns = torch.where(selection.in_use(), selection.tiles, count).flatten(2).long()
        needed = columns.new_zeros((*columns.shape[:2], count + 1), dtype=torch.bool)
        needed = needed.scatter(2, columns, True)[..., :count]
        if self.tokens % selection.tile_size:
            # The kernels mask only the end of the keys, so every head must end on the partial tile.
            needed[..., -1].fill_(True)
        return needed.permute(2, 0, 1)

    def _exchange_requests(self, needed: Tensor, size: int) -> Tensor:
        """Bool [T, B, H] -> [peers, our tiles, B, H]: what each peer wants of us."""
        send = self._by_peer([count_runs(length, size) for length in self._lengths])
        ours = count_runs(self._own, size)
        requests = self.link.start(needed.to(torch.uint8), send, dict.fromkeys(send, ours))()
        return requests.unflatten(0, (len(send), ours)).bool()

    def _count_own_keys(self, wanted: Tensor, size: int) -> Tensor:
        """Bool [n, our tiles, B, H] -> [n, B, H]."""
        return wanted.sum(1) * size - wanted[:, -1] * (-self._own % size)

    def _send_keys(
        self,
        tensors: tuple[Tensor, Tensor],
        wanted: Tensor,
        send: np.ndarray,
        receive: np.ndarray,
        size: int,
    ) -> list[Arrival]:
        """Rows travel by peer, token, clip and head. send, receive: [peers, B, H] rows."""
        rows = [x.permute(2, 0, 1, 3).flatten(0, 2) for x in tensors]
        by_token = wanted.repeat_interleave(size, dim=1)[:, : self._own]
        index = _true_places(by_token, int(send.sum())) % max(1, len(rows[0]))
        runs, arriving = send.sum((1, 2)).tolist(), self._by_peer(receive.sum((1, 2)).tolist())
        return [
            self.link.start(take_rows(x, index, runs), self._by_peer(runs), arriving) for x in rows
        ]


def _one_ahead(transfers: Iterator[Callable[[], T]]) -> Iterator[T]:
    """Start each transfer just before the caller gets the result of the one before."""
    finish: Callable[[], T] | None = next(transfers)
    while finish is not None:
        result = finish()
        finish = next(transfers, None)
        yield result


def _true_places(mask: Tensor, count: int) -> Tensor:
    """Flat indices. Unlike `nonzero`, it does not make the host wait to learn their count."""
    if not count:
        return mask.new_empty(0, dtype=torch.int64)
    return torch.nonzero_static(mask.flatten(), size=count).flatten()


def _pack(
    arrivals: list[Arrival], needed: Tensor, totals: np.ndarray, selection: Selection, tokens: int
) -> Fetched:
    """Lay each head's fetched keys in order, all heads ending together. totals: [B, H] keys."""
    count, batch, heads = needed.shape
    size, device = selection.tile_size, needed.device
    length = int(totals.max(initial=1))
    ordinals = needed.permute(1, 2, 0).cumsum(2)
    slots = ordinals + (count_runs(length, size) - 1 - ordinals[..., -1:])  # [B, H, T]

    within_tile = torch.arange(size * batch * heads, device=device).view(size, batch, heads)
    places = slots.permute(2, 0, 1)[:, None] * within_tile.numel() + within_tile
    arrived = _true_places(needed.repeat_interleave(size, dim=0)[:tokens], int(totals.sum()))
    places = places.flatten().index_select(0, arrived)
    k, v = (
        place_rows(arrival(), places, length * batch * heads)
        .unflatten(0, (length, batch, heads))
        .permute(1, 2, 0, 3)
        for arrival in arrivals
    )
    chosen = selection.tiles.clamp(0, count - 1).flatten(2).long()
    moved = slots.int().gather(2, chosen).view(selection.tiles.shape)
    return k, v, replace(selection, tiles=moved)
