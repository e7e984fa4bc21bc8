"""The ranks of a job: how many there are, reductions over a group, and messages between them."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dsv_train.errors import UserError

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_ranks() -> int:
    """Ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class RankGroup:
    """Ranks that reduce tensors together. A group of one needs no process group."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group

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


class Peers(RankGroup):
    """A gloo group of its own, so its messages do not queue behind the GPU's work.

    One thread uses it at a time, and all ranks make the same calls.
    """

    def __init__(
        self, world: RankGroup | None = None, patience: timedelta = timedelta(hours=6)
    ) -> None:
        """world: the whole job, which is the default, or this rank alone.

        patience: how long to wait for a rank that is alive. The default allows for a slow disk.
        """
        size = world_size() if world is None else world.size
        group: Any = dist.new_group(backend="gloo", timeout=patience) if size > 1 else None
        super().__init__(group)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def scatter(self, shares: list[T]) -> T:
        """Give each rank its item of the first rank's list."""
        received: list[Any] = shares[:1] or [None]
        if self.size > 1:
            dist.scatter_object_list(received, shares or None, src=0, group=self.group)
        return received[0]

    def close(self) -> None:
        if self.group is not None:
            dist.destroy_process_group(self.group)

    def maximum(self, numbers: list[int]) -> list[int]:
        if self.size == 1:
            return numbers
        largest = torch.tensor(numbers, device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.tolist()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. An error of the user's or of the disk's is raised on all ranks."""
        outcome: tuple[Any, Exception | None]
        try:
            outcome = work(), None
        except (UserError, OSError) as error:
            outcome = None, error
        outcomes: list[tuple[Any, Exception | None]] = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank, and give all ranks its result or its error."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]


ALONE = Peers(RankGroup())  # For work that one rank does by itself.
