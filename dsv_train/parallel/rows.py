"""Copies of rows that cost one pass in each direction.

Autograd's own backward pass for an index fills a tensor with zeros and adds into it, atomically
and in the rows' dtype.
"""

from typing import Any

import torch
from torch import Tensor


def place_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """`count` rows, of which number places[i] is rows[i]. The rest are filler, with no gradient."""
    return _Move.apply(rows, _sources(places, count), places)


def restore_rows(rows: Tensor, places: Tensor) -> Tensor:
    """The inverse of `place_rows`, where that left no filler."""
    return _Move.apply(rows, places, _sources(places, len(rows)))


def take_rows(rows: Tensor, index: Tensor, runs: list[int]) -> Tensor:
    """rows[index], for an index made of runs of these lengths that each name a row at most once."""
    return _Take.apply(rows, index, runs)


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
    def forward(ctx: Any, rows: Tensor, index: Tensor, runs: list[int]) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.runs = rows.shape, runs
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (index,) = ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        # A run at a time, so that the sums have one order on a GPU too.
        for some, rows in zip(index.split(ctx.runs), grad.split(ctx.runs), strict=True):
            total.index_add_(0, some, rows.to(total.dtype))
        return total.to(grad.dtype), None, None
