"""Copies of rows that cost one pass in each direction.

Autograd's own backward pass for an index fills a tensor with zeros and adds into it, atomically
and in the rows' dtype.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def place_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """`count` rows, of which number places[i] is rows[i]. The rest are filler, with no gradient."""
    return _Move.apply(rows, _sources(places, count), places)


def restore_rows(rows: Tensor, places: Tensor) -> Tensor:
    """The inverse of `place_rows`, where that left no filler."""
    return _Move.apply(rows, places, _sources(places, len(rows)))


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index]. The gradients of a row that is taken several times are added in fp32."""
    return _Take.apply(rows, index)


def _sources(places: Tensor, count: int) -> Tensor:
    return places.new_zeros(count).scatter(
        0, places, torch.arange(len(places), device=places.device)
    )


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count = len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        rows, copies = index.int().sort(stable=True)
        every = torch.arange(ctx.count, dtype=rows.dtype, device=rows.device)
        starts = torch.searchsorted(rows, every)
        # One kernel adds each row's copies, in one order on a GPU too.
        return F.embedding_bag(copies, grad, starts, mode="sum"), None
