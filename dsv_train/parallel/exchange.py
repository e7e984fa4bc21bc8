"""An uneven all-to-all that runs beside the computation, in the backward pass too."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsv_train.parallel.ranks import RankGroup


@dataclass
class Link:
    """One block's use of the context group.

    Every exchange spans the whole group and names its peers by their sizes, so a new plan needs
    no new process group. All ranks must start their exchanges in the same order.
    """

    ranks: RankGroup
    bytes_sent: int = 0

    def start(self, rows: Tensor, send: dict[int, int], receive: dict[int, int]) -> "Transfer":
        """Send `send[r]` of the rows to rank r, and take `receive[r]` from it, in rank order."""
        ranks = range(self.ranks.size)
        route = _Route(self, [send.get(r, 0) for r in ranks], [receive.get(r, 0) for r in ranks])
        return Transfer(_Start.apply(rows, route), route)


@dataclass
class _Route:
    link: Link
    send: list[int]
    receive: list[int]
    work: Any = None
    returning: Tensor | None = None  # Gradients on their way back.

    def launch(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        arriving = rows.new_empty(sum(receive), *rows.shape[1:])
        group = self.link.ranks
        self.link.bytes_sent += (
            (sum(send) - send[group.rank]) * rows.shape[1:].numel() * rows.itemsize
        )
        self.work = dist.all_to_all_single(
            arriving, rows.contiguous(), receive, send, group=group.group, async_op=True
        )
        return arriving

    def wait(self) -> None:
        self.work.wait()
        self.work = None


@dataclass(frozen=True)
class Transfer:
    _arriving: Tensor
    _route: _Route

    def wait(self) -> Tensor:
        return _Wait.apply(self._arriving, self._route)


# The two swap roles in the backward pass: gradients set off where the rows arrived.
class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.launch(rows, route.send, route.receive)

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor, None]:
        ctx.route.wait()
        returned, ctx.route.returning = ctx.route.returning, None
        return returned, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arriving: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        route.wait()
        return arriving.view_as(arriving)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        route = ctx.route
        route.returning = route.launch(grad, route.receive, route.send)
        return grad, None
