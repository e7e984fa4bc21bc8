"""Head-wise context parallelism: trade a share of the tokens for a share of the heads."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsv_train.parallel.exchange import Link, Transfer
from dsv_train.parallel.plan import Plan


class HeadExchange:
    """Between [B, all heads, this rank's tokens, D] and [B, its heads, its cell's tokens, D]."""

    def __init__(self, link: Link, plan: Plan, bounds: list[int], device: torch.device) -> None:
        self.link, self.plan = link, plan
        rank = link.ranks.rank
        head_rank, sequence_rank = plan.cell_of(rank)
        heads = [plan.heads_of(owner) for owner in range(plan.head_ranks)]
        self._heads_by_owner = [_indices(some, device) for some in heads]
        self._restore = torch.cat(self._heads_by_owner).argsort()
        self.heads = self._heads_by_owner[head_rank]
        self._tokens = bounds[rank + 1] - bounds[rank]
        # The heads that each rank takes of our tokens, and the tokens that each gives our cell.
        self._takers = {
            plan.rank_at(owner, rank // plan.head_ranks): len(some)
            for owner, some in enumerate(heads)
        }
        givers = range(sequence_rank * plan.head_ranks, (sequence_rank + 1) * plan.head_ranks)
        self._givers = {giver: bounds[giver + 1] - bounds[giver] for giver in givers}

    def to_heads(self, *tensors: Tensor) -> Iterator[Tensor]:
        """Send them all at once. Each is waited for only when the caller takes it."""
        if self.plan.head_ranks == 1:
            return iter(tensors)
        batch, _, _, size = tensors[0].shape
        shape = (sum(self._givers.values()), batch, len(self.heads), size)
        transfers = [self._send(x) for x in tensors]
        return (transfer.wait().view(shape).permute(1, 2, 0, 3) for transfer in transfers)

    def to_tokens(self, x: Tensor) -> Tensor:
        if self.plan.head_ranks == 1:
            return x
        batch, _, _, size = x.shape
        ours, cells = self._row_counts(batch)
        rows = self.link.start(x.permute(2, 0, 1, 3).flatten(0, 2), cells, ours).wait()
        parts = zip(rows.split(list(ours.values())), self._takers.values(), strict=True)
        by_owner = [part.view(self._tokens, batch, heads, size) for part, heads in parts]
        return torch.cat(by_owner, dim=2).index_select(2, self._restore).permute(1, 2, 0, 3)

    def _send(self, x: Tensor) -> Transfer:
        # Token-major, so that what arrives from several ranks is already one sequence.
        by_token = x.permute(2, 0, 1, 3)
        parts = [by_token.index_select(2, heads).flatten(0, 2) for heads in self._heads_by_owner]
        return self.link.start(torch.cat(parts), *self._row_counts(len(x)))

    def _row_counts(self, batch: int) -> tuple[dict[int, int], dict[int, int]]:
        ours = {rank: self._tokens * batch * heads for rank, heads in self._takers.items()}
        cells = {rank: tokens * batch * len(self.heads) for rank, tokens in self._givers.items()}
        return ours, cells


def _indices(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64).to(device, non_blocking=True)
