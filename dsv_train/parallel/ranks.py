"""A group of ranks and the small reductions over it. A group of one needs no process group."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class RankGroup:
    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            x = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(x, group=self.group)
        return x

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's x, along a new first axis."""
        if self.size == 1:
            return x[None]
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return torch.stack(parts)

    def logsumexp(self, x: Tensor) -> Tensor:
        return self.stack(x).logsumexp(0)

    def from_first(self, value: T) -> T:
        """The first rank's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def barrier(self) -> None:
        self.sum(torch.zeros(1))
