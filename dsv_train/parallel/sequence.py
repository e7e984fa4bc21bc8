"""Sequence-parallel attention: fetch only the remote keys that were selected."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.summaries import SUMMARIES_PER_TILE, Summaries, summarise
from dsv_train.parallel.exchange import Arrival, Link
from dsv_train.parallel.parts import Parts
from dsv_train.parallel.rank_plan import Plan, count_parts
from dsv_train.parallel.rows import place_rows, take_rows

T = TypeVar("T")
Fetched = tuple[Tensor, Tensor, Selection]


class SequenceExchange:
    """Among the ranks that hold the same heads for different tokens.

    Keys and values come in parts of a few heads. One part travels while the part before it is
    computed, and only one part's messages take memory at a time.
    """

    def __init__(
        self, link: Link, plan: Plan, bounds: list[int], device: torch.device, sliced: bool = False
    ) -> None:
        """sliced: for the round of the shared heads, and not for the whole ones."""
        self.link, self.tokens = link, bounds[-1]
        head_rank, sequence_rank = plan.cell_of(link.ranks.rank)
        edges = bounds[:: plan.head_ranks]
        self._peers = [plan.rank_at(head_rank, index) for index in range(plan.sequence_ranks)]
        self._lengths = [stop - start for start, stop in pairwise(edges)]
        self._stops = torch.tensor(edges[1:]).to(device, non_blocking=True)
        self.first_token, self._own = edges[sequence_rank], self._lengths[sequence_rank]

        if sliced:
            self.parts = Parts(int(head_rank < len(plan.slices)), 1, device)
        else:
            count = count_parts(plan.most_whole_heads, max(self._lengths))
            self.parts = Parts(len(plan.heads_of(head_rank)), count, device)

    def gather(self, x: Tensor) -> Tensor:
        """[B, H, our tokens, D] -> [B, H, all tokens, D]."""
        return self._start_gather(x, self._lengths)()

    def gather_parts(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each part's keys and values for all tokens."""

        def start(k: Tensor, v: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
            keys, values = (self._start_gather(x, self._lengths) for x in (k, v))
            return lambda: (keys(), values())

        return _one_ahead(map(start, self.parts.split(k), self.parts.split(v)))

    def fetch_parts(self, k: Tensor, v: Tensor, selection: Selection) -> Iterator[Fetched]:
        """Yield each part's selected keys and values, and the selection in those.

        Gradients of the fetched tiles go back to the ranks that own them.
        """
        parts, size = self.parts, selection.tile_size
        needed = self._needed(selection)
        wanted = self._exchange_requests(needed, size)
        sources = self._list_sources(wanted, size)
        places, tiles = self._list_places(needed, selection)
        counts = torch.stack([self._count_own_keys(wanted, size), self._count_coming(needed, size)])
        keys, values = parts.split(k), parts.split(v)
        # The host's only wait: an all-to-all must know its sizes. The GPU then idles until the
        # host has caught up, so whatever does not need the sizes is launched above.
        sizes = counts.cpu().numpy()

        def start(part: int) -> Callable[[], Fetched]:
            heads = parts.heads[part]
            send, receive = sizes[..., heads]  # [peers, B, H] rows.
            sent, received = sizes[..., : heads.start].sum((1, 2, 3)).tolist()
            # A row holds a key and its value. Rows travel by peer, token, clip and head.
            rows = torch.cat([x[part].permute(2, 0, 1, 3) for x in (keys, values)], dim=3)
            arrival = self.link.start(
                take_rows(rows.flatten(0, 2), sources[sent : sent + send.sum()]),
                self._by_peer(send.sum((1, 2)).tolist()),
                self._by_peer(receive.sum((1, 2)).tolist()),
            )
            ours = replace(selection, tiles=tiles).of_heads(heads)
            laid = places[received : received + receive.sum()]
            return lambda: (*_unpack(arrival(), laid, receive.sum(0)), ours)

        return _one_ahead(map(start, range(len(parts.heads))))

    def start_summaries(self, k: Tensor, v: Tensor, size: int) -> Callable[[], list[Summaries]]:
        """Send our tiles' summaries and our share of the moments. Each part's arrive."""
        ours, head_size = summarise(k, v, size, self.tokens), k.shape[3]
        rows = [SUMMARIES_PER_TILE * count_runs(length, size) for length in self._lengths]
        message = torch.cat([ours.means, ours.moments], dim=2)
        arrival = self._start_gather(message, [count + head_size for count in rows])

        def wait() -> list[Summaries]:
            pieces = arrival().split([n for count in rows for n in (count, head_size)], dim=2)
            means = torch.cat(pieces[::2], dim=2).to(k.dtype)
            moments = torch.stack(pieces[1::2]).sum(0)
            parts = zip(self.parts.split(means), self.parts.split(moments), strict=True)
            return [Summaries(*part, self.tokens) for part in parts]

        return wait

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

    def _start_gather(self, x: Tensor, lengths: list[int]) -> Arrival:
        """Join the peers' x, which have these lengths along axis 2."""
        # In the backward pass, `expand` adds the gradients of the peers in fp32; `cat` would not.
        copies = x.permute(2, 0, 1, 3).expand(len(self._peers), -1, -1, -1, -1).flatten(0, 1)
        send = dict.fromkeys(self._peers, x.shape[2])
        arrival = self.link.start(copies, send, self._by_peer(lengths))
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

    def _count_coming(self, needed: Tensor, size: int) -> Tensor:
        """Bool [T, B, H] -> [peers, B, H]: the keys that each peer sends us."""
        starts = torch.arange(0, self.tokens, size, device=needed.device)
        keys = needed * (self.tokens - starts).clamp(max=size)[:, None, None]
        coming = keys.new_zeros(len(self._peers), *keys.shape[1:])
        return coming.index_add_(0, torch.bucketize(starts, self._stops, right=True), keys)

    def _list_sources(self, wanted: Tensor, size: int) -> Tensor:
        """Our rows, in the order in which they leave."""
        tokens = torch.arange(self._own, device=wanted.device)[:, None, None]
        return self.parts.list_rows(tokens, wanted.repeat_interleave(size, dim=1)[:, : self._own])

    def _list_places(self, needed: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
        """Where each row that arrives is laid, and the selection's tiles in those keys.

        A head's tiles keep their order, and the heads of a part all end together.
        """
        size, ordinals = selection.tile_size, needed.permute(1, 2, 0).cumsum(2)
        last = ordinals[..., -1]
        slots = ordinals + (self.parts.most(last) - last - 1)[..., None]  # [B, H, T]
        within_tile = torch.arange(size, device=needed.device)[:, None, None]
        tokens = within_tile.add(slots.permute(2, 0, 1)[:, None], alpha=size).flatten(0, 1)
        by_token = needed.repeat_interleave(size, dim=0)
        places = self.parts.list_rows(tokens[: self.tokens], by_token[: self.tokens])
        chosen = selection.tiles.clamp(0, len(needed) - 1).flatten(2).long()
        return places, slots.int().gather(2, chosen).view(selection.tiles.shape)


def _one_ahead(transfers: Iterator[Callable[[], T]]) -> Iterator[T]:
    """Start each transfer just before the caller gets the result of the one before."""
    finish: Callable[[], T] | None = next(transfers)
    while finish is not None:
        result = finish()
        finish = next(transfers, None)
        yield result


def _unpack(rows: Tensor, places: Tensor, totals: np.ndarray) -> tuple[Tensor, Tensor]:
    """One part's keys and values, from the rows that arrived. totals: [B, H] keys."""
    length = int(totals.max(initial=1))
    laid = place_rows(rows, places, length * totals.size).unflatten(0, (length, *totals.shape))
    # Cut before the permutation, so that the gradients are joined in the order of their memory.
    k, v = (x.permute(1, 2, 0, 3) for x in laid.chunk(2, dim=3))
    return k, v
