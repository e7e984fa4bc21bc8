"""How the ranks that share a clip divide one block's attention."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from dsv_train.kernels.selection import count_runs

# Every legal group and tile size divides this, so no group or tile lies on two ranks.
ALIGNMENT = 128
_MOST_PARTS = 4
# Four groups for each of an H100's multiprocessors. A smaller part would leave some idle.
QUERIES_PER_PART = 2**16
# About 25 ms of sparse attention on a Hopper GPU, which is longer than its launches take the host.
PAIRS_PER_ROUND = 2**35


class Slice(NamedTuple):
    """Some of a head's queries in every cell, counted from the cell's first token."""

    head: int
    start: int
    stop: int  # A head's last slice stops at the end of the longest cell.

    def overlap(self, start: int, stop: int) -> int:
        return max(0, min(stop, self.stop) - max(start, self.start))


@dataclass(frozen=True)
class Plan:
    """A grid of `head_ranks` x `sequence_ranks`. Each cell has some heads of some queries.

    A head either belongs whole to one head rank, or is shared: consecutive head ranks then each
    compute a slice of its queries against all of its keys. A head rank has at most one slice.
    """

    head_ranks: int
    sequence_ranks: int
    owners: tuple[int | None, ...]  # The head rank of each head. None if the head is shared.
    heads_inside: bool = True  # Consecutive ranks, so those of a node, differ in their heads.
    slices: tuple[Slice, ...] = ()  # Of head rank 0, 1 and so on. The last ranks may have none.

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Plan":
        slices = tuple(Slice(*each) for each in saved.get("slices", ()))  # Format 1 has none.
        split = saved["head_ranks"], saved["sequence_ranks"]
        return cls(*split, tuple(saved["owners"]), saved["heads_inside"], slices)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"owners": list(self.owners), "slices": list(map(list, self.slices))}

    @property
    def most_whole_heads(self) -> int:
        return max(Counter(o for o in self.owners if o is not None).values(), default=0)

    @property
    def most_heads(self) -> int:
        """On any rank, where a slice counts as a head."""
        counts = Counter(o for o in (*self.owners, *range(len(self.slices))) if o is not None)
        return max(counts.values())

    def __str__(self) -> str:
        text = f"{self.head_ranks} head x {self.sequence_ranks} sequence ranks"
        if not self.heads_inside:
            text += ", sequence ranks side by side"
        if self.head_ranks > 1:
            names = [list(map(str, self.heads_of(rank))) for rank in range(self.head_ranks)]
            for rank, (head, start, stop) in enumerate(self.slices):
                names[rank].append(f"{(stop - start) / self.slices[-1].stop:.0%} of {head}")
            text += f", heads {' | '.join(','.join(each) or '-' for each in names)}"
        return text

    def rank_at(self, head_rank: int, sequence_rank: int) -> int:
        if self.heads_inside:
            return sequence_rank * self.head_ranks + head_rank
        return head_rank * self.sequence_ranks + sequence_rank

    def cell_of(self, rank: int) -> tuple[int, int]:
        """(head rank, sequence rank)."""
        if self.heads_inside:
            return rank % self.head_ranks, rank // self.head_ranks
        return divmod(rank, self.sequence_ranks)

    def heads_of(self, head_rank: int) -> list[int]:
        """Those that it has whole."""
        return [head for head, owner in enumerate(self.owners) if owner == head_rank]

    def slice_of(self, head_rank: int) -> Slice | None:
        return self.slices[head_rank] if head_rank < len(self.slices) else None


def splits_by_sequence(tokens: int, ranks: int) -> bool:
    """Whether the clip is long enough to give every rank whole groups and tiles."""
    return count_runs(tokens, ALIGNMENT) >= ranks


def token_bounds(tokens: int, ranks: int) -> list[int]:
    """Outside attention, rank r holds the tokens from bounds[r] to bounds[r + 1]."""
    unit = ALIGNMENT if splits_by_sequence(tokens, ranks) else 1
    each, spare = divmod(count_runs(tokens, unit), ranks)
    sizes = (unit * (each + (rank < spare)) for rank in range(ranks))
    return [min(bound, tokens) for bound in accumulate(sizes, initial=0)]


def count_rounds(plan: Plan, tokens: int) -> int:
    """In how many rounds the whole heads travel. A sequence split overlaps its fetches instead."""
    heads = plan.most_whole_heads
    if plan.sequence_ranks > 1:
        return min(1, heads)
    return min(_MOST_PARTS, heads, max(1, heads * tokens**2 // PAIRS_PER_ROUND))


def count_parts(heads: int, queries: int) -> int:
    """In how many parts the ranks fetch keys, when the busiest has these heads and queries."""
    return max(1, min(_MOST_PARTS, heads, heads * queries // QUERIES_PER_PART))
