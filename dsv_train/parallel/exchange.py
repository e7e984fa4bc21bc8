"""An uneven all-to-all that runs beside the computation, in the backward pass too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsv_train.peers import RankGroup

# Waits for a transfer, and gives the rows that arrived.
Arrival = Callable[[], Tensor]


@dataclass
class Link:
    """One block's use of the context group.

    Every exchange spans the whole group and names its peers by their sizes, so a new plan needs
    no new process group. All ranks must start their exchanges in the same order.
    """

    ranks: RankGroup
    bytes_sent: int = 0  # To other ranks.

    def start(self, rows: Tensor, send: dict[int, int], receive: dict[int, int]) -> Arrival:
        """Send `send[r]` of the rows to rank r, and take `receive[r]` from it, in rank order."""
        ranks = range(self.ranks.size)
        route = _Route(self, [send.get(r, 0) for r in ranks], [receive.get(r, 0) for r in ranks])
        token = _Start.apply(rows, route)
        return lambda: _Wait.apply(token, route)

    def launch(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        """The transfer itself, without gradients."""
        rows = rows.contiguous()
        arriving = rows.new_empty(sum(receive), *rows.shape[1:])
        row_bytes = rows.shape[1:].numel() * rows.itemsize
        self.bytes_sent += (sum(send) - send[self.ranks.rank]) * row_bytes
        work = dist.all_to_all_single(
            arriving, rows, receive, send, group=self.ranks.group, async_op=True
        )
        leaving = [rows]

        def wait() -> Tensor:
            assert work is not None
            work.wait()
            # NCCL reads on a stream of its own. Only now may the allocator reuse the rows.
            leaving.clear()
            return arriving

        return wait


class Convoy:
    """Sends some messages between the same ranks as one exchange, once it has them all.

    An exchange lasts as long as its busiest rank needs. That may be another rank for each message.
    """

    def __init__(self, link: Link, messages: int) -> None:
        self._link, self._messages = link, messages
        self._pieces: list[Sequence[Tensor]] = []
        self._sends: list[dict[int, int]] = []
        self._receives: list[dict[int, int]] = []

    def start(self, rows: Tensor, send: dict[int, int], receive: dict[int, int]) -> Arrival:
        """As `Link.start`."""
        number = len(self._sends)
        self._pieces.append(rows.split([send[rank] for rank in sorted(send)]))
        self._sends.append(send)
        self._receives.append(receive)
        if number + 1 == self._messages:
            by_rank = torch.cat([*chain(*zip(*self._pieces, strict=True))])
            self._pieces.clear()
            self._arrival = self._link.start(by_rank, _add(self._sends), _add(self._receives))
        return lambda: self._arrived[number]

    @cached_property
    def _arrived(self) -> list[Tensor]:
        sizes = [each[rank] for rank in sorted(self._receives[0]) for each in self._receives]
        pieces = self._arrival().split(sizes)
        return [torch.cat(pieces[n :: self._messages]) for n in range(self._messages)]


def _add(counts: list[dict[int, int]]) -> dict[int, int]:
    return {rank: sum(each[rank] for each in counts) for rank in counts[0]}


@dataclass
class _Route:
    link: Link
    send: list[int]
    receive: list[int]
    arrival: Arrival | None = None

    def collect(self) -> Tensor:
        """The graph keeps the route until the backward pass, so it must let go of the rows."""
        arrival, self.arrival = self.arrival, None
        assert arrival is not None
        return arrival()


# The two swap roles in the backward pass: gradients set off where the rows arrived. An empty
# token joins them, so that autograd never sees a tensor that is still being written.
class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        route.arrival = route.link.launch(rows, route.send, route.receive)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _token: Tensor) -> tuple[Tensor, None]:
        return ctx.route.collect(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _token: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.collect()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        route = ctx.route
        route.arrival = route.link.launch(grad, route.receive, route.send)
        return grad.new_empty(0), None
