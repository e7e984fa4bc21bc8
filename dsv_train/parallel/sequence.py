"""Sequence-wise context parallelism: fetch only the remote keys that were selected."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.parallel.exchange import Link, Transfer
from dsv_train.parallel.plan import Plan

# One part's tiles travel while the part before it is computed.
_PARTS = 2


class SequenceExchange:
    """Among the ranks that hold the same heads for different tokens."""

    def __init__(self, link: Link, plan: Plan, bounds: list[int]) -> None:
        self.link = link
        head_rank, sequence_rank = plan.cell_of(link.ranks.rank)
        spans = list(pairwise(bounds[:: plan.head_ranks]))
        self._spans = {plan.rank_at(head_rank, index): span for index, span in enumerate(spans)}
        self.first_token = spans[sequence_rank][0]
        self.tokens = bounds[-1]

    def gather(self, x: Tensor) -> Tensor:
        """[B, H, our tokens, D] -> [B, H, all tokens, D]."""
        if len(self._spans) == 1:
            return x
        rows = torch.cat([x.permute(2, 0, 1, 3)] * len(self._spans))
        send = dict.fromkeys(self._spans, x.shape[2])
        receive = {peer: stop - start for peer, (start, stop) in self._spans.items()}
        return self.link.start(rows, send, receive).wait().permute(1, 2, 0, 3)

    def fetch(
        self, k: Tensor, v: Tensor, selection: Selection
    ) -> Iterator[tuple[slice, Tensor, Tensor, Selection]]:
        """Yield some heads at a time: their selected keys and values, and the selection in those.

        Gradients of the fetched tiles go back to the ranks that own them.
        """
        if len(self._spans) == 1:
            yield slice(None), k, v, selection
            return
        size = selection.tile_size
        needed = needed_tiles(selection, self.tokens)
        wanted = self._exchange_requests(needed, size)
        tiles = F.pad(torch.cat([k, v], dim=-1), (0, 0, 0, -k.shape[2] % size))
        tiles = tiles.unflatten(2, (count_runs(k.shape[2], size), size)).permute(2, 0, 1, 3, 4)

        edges = [k.shape[1] * part // _PARTS for part in range(_PARTS + 1)]
        parts = [slice(*edge) for edge in pairwise(edges)]
        transfers = [
            self._send_tiles(tiles[:, :, heads], wanted[..., heads], needed[..., heads], size)
            for heads in parts
        ]
        for heads, transfer in zip(parts, transfers, strict=True):
            part = replace(
                selection, tiles=selection.tiles[:, heads], counts=selection.counts[:, heads]
            )
            yield heads, *_pack(transfer.wait(), needed[..., heads], part, self.tokens)

    def _tiles_by_peer(self, size: int) -> dict[int, int]:
        return {peer: count_runs(stop - start, size) for peer, (start, stop) in self._spans.items()}

    def _exchange_requests(self, needed: Tensor, size: int) -> Tensor:
        """Bool [T, B, H] -> [peers, our tiles, B, H]: what each peer wants of us."""
        send = self._tiles_by_peer(size)
        ours = send[self.link.ranks.rank]
        requests = self.link.start(needed.to(torch.uint8), send, dict.fromkeys(send, ours)).wait()
        return requests.unflatten(0, (len(send), ours)).bool()

    def _send_tiles(self, tiles: Tensor, wanted: Tensor, needed: Tensor, size: int) -> Transfer:
        owned = self._tiles_by_peer(size)
        incoming = torch.stack([some.sum() for some in needed.split(list(owned.values()))])
        # The host waits here: an all-to-all must know its sizes.
        send, receive = torch.stack([wanted.sum((1, 2, 3)), incoming]).tolist()
        _, tile, clip, head = wanted.nonzero(as_tuple=True)
        return self.link.start(
            tiles[tile, clip, head],
            dict(zip(owned, send, strict=True)),
            dict(zip(owned, receive, strict=True)),
        )


def needed_tiles(selection: Selection, tokens: int) -> Tensor:
    """Bool [T, B, H]: the tiles that any group keeps."""
    count = count_runs(tokens, selection.tile_size)
    columns = torch.where(selection.in_use(), selection.tiles.long(), count).flatten(2)
    needed = columns.new_zeros((*columns.shape[:2], count + 1), dtype=torch.bool)
    needed = needed.scatter(2, columns, True)[..., :count]
    if tokens % selection.tile_size:
        # The kernels mask only the end of the keys, so every head must end on the partial tile.
        needed[..., -1] = True
    return needed.permute(2, 0, 1)


def _pack(
    fetched: Tensor, needed: Tensor, selection: Selection, tokens: int
) -> tuple[Tensor, Tensor, Selection]:
    """Lay each head's fetched tiles [n, tile size, 2D] in order, all heads ending together."""
    count, batch, heads = needed.shape
    totals = needed.sum(0)
    width = int(totals.max()) if heads else 1
    slots = needed.cumsum(0) + (width - totals - 1)  # [T, B, H]
    tile, clip, head = needed.nonzero(as_tuple=True)
    packed = fetched.new_zeros(batch, heads, width, *fetched.shape[1:])
    packed = packed.index_put((clip, head, slots[tile, clip, head]), fetched).flatten(2, 3)
    k, v = packed[:, :, : packed.shape[2] - (-tokens % selection.tile_size)].chunk(2, dim=-1)

    chosen = selection.tiles.long().clamp(0, count - 1).flatten(2)
    moved = slots.permute(1, 2, 0).gather(2, chosen).view(selection.tiles.shape).int()
    return k, v, replace(selection, tiles=moved)
