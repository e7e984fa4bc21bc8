"""A rank's heads in the few parts whose keys are fetched in turn."""

from itertools import pairwise

import torch
from torch import Tensor


class Parts:
    """Each part has a table of rows of its own, by token, clip and head.

    The methods index the tables of all parts in one go, and none makes the host wait.
    """

    def __init__(self, heads: int, count: int, device: torch.device) -> None:
        cuts = list(pairwise(heads * part // count for part in range(count + 1)))
        self.heads = [slice(*cut) for cut in cuts]
        self.widths = [stop - start for start, stop in cuts]
        seats = [(n, width, place) for n, width in enumerate(self.widths) for place in range(width)]
        table = torch.tensor(seats, dtype=torch.int64).view(heads, 3).to(device, non_blocking=True)
        # For each head: its part, that part's heads, and its place among those.
        self._part, self._width, self._place = table.T
        self._sort_key = self._part.to(torch.uint8)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """[B, H, ...], as the heads of each part."""
        return (x,) if len(self.widths) == 1 else x.split(self.widths, dim=1)

    def list_rows(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The rows of the tokens that the mask keeps: part after part, then those of the others.

        mask: bool [..., B, H]. tokens: broadcasts to it.
        """
        batch = mask.shape[-2]
        clips = torch.arange(batch, device=mask.device)[:, None]
        rows = torch.addcmul(self._place, clips.add(tokens, alpha=batch), self._width)
        order = torch.where(mask, self._sort_key, len(self.widths)).flatten().argsort(stable=True)
        return rows.expand(mask.shape).take(order)

    def most(self, x: Tensor) -> Tensor:
        """[B, H], none negative -> [H]: the largest value in each head's part."""
        largest = x.new_zeros(len(self.widths)).scatter_reduce_(0, self._part, x.amax(0), "amax")
        return largest[self._part]
