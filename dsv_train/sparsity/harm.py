"""Measures how much each budget and knee would harm the loss, on a sample of the queries.

A head's harm is the sum over those queries of (d loss / d output . (sparse - dense output))^2.
The errors are worked out in the forward pass, and wait there for the gradient.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.kernels.selection import run_lengths
from dsv_train.kernels.summaries import SUMMARIES_PER_TILE, Summaries
from dsv_train.sparsity.budgets import KNEES

_TINY = 1e-30


class Errors(NamedTuple):
    """For J budgets and n queries. A sparse output is a mix of the first two, plus some tilt."""

    selected: Tensor  # [H, J, n, D]: attention to the selected keys alone, less the dense output.
    summarised: Tensor  # [H, J, n, D]: attention to the other tiles' summaries alone, likewise.
    tilt: Tensor  # [H, 1, n, D], before the knee limits it.
    log_odds: Tensor  # [H, J, n, 1]: of the summaries against the selected keys, before the lift.
    spread: Tensor  # [H, 1, n, 1]


def selected_sums(weights: Tensor, v: Tensor, kept: Tensor, tile_size: int) -> Tensor:
    """[H, J, n, D + 1]: the weighted values of the selected keys, then the sum of their weights.

    weights: [H, G, n / G, S], the true softmax. kept: bool [H, J, G, T].
    """
    dtype = torch.bfloat16 if v.itemsize == 2 else v.dtype  # Weights underflow in float16.
    weights, v = weights.to(dtype), v.to(dtype)
    if tile_size == 1:  # Each key's own weighted value would take D times the weights' memory.
        masked = ((weights * keys[:, :, None]).flatten(1, 2) for keys in kept.unbind(1))
        sums = [torch.cat([x @ v, x.sum(2, True, dtype=torch.float32)], dim=2) for x in masked]
        return torch.stack(sums, dim=1)
    # Each tile is summed once for all budgets. With tiles first, neither product copies them.
    weights, v = _tiles_first(weights, 3, tile_size), _tiles_first(v, 1, tile_size)
    values = (weights.flatten(2, 3) @ v).unflatten(2, weights.shape[2:4])
    masses = weights.sum(4, True, dtype=torch.float32)
    return torch.cat([_sum_kept(values, kept), _sum_kept(masses, kept)], dim=3)


def _tiles_first(x: Tensor, dim: int, tile_size: int) -> Tensor:
    """Pads this dimension with zeros, and splits it into the tiles and the places in a tile."""
    padding = (0, 0) * (x.ndim - 1 - dim) + (0, -x.shape[dim] % tile_size)
    return F.pad(x, padding).unflatten(dim, (-1, tile_size)).movedim(dim, 0).contiguous()


def _sum_kept(by_tile: Tensor, kept: Tensor) -> Tensor:
    """[T, H, G, n / G, X] -> [H, J, n, X]"""
    sums = kept.transpose(1, 2).to(by_tile.dtype) @ by_tile.flatten(3).movedim(0, 2)
    return sums.unflatten(3, by_tile.shape[3:]).transpose(1, 2).flatten(2, 3)


def summarised_sums(
    queries: Tensor, lse: Tensor, means: Tensor, kept: Tensor, length: int, tile_size: int
) -> Tensor:
    """As `selected_sums`, for the skipped tiles' summaries [H, 2 T, 2 D] of `length` keys.

    queries: [H, G, n / G, D], times the softmax scale. lse: [H, G, n / G, 1].
    """
    keys, values = means.float().chunk(2, dim=2)
    logits = (queries.flatten(1, 2).float() @ keys.mT).unflatten(1, queries.shape[1:3])
    lengths = ~kept * run_lengths(length, tile_size, means.device) / SUMMARIES_PER_TILE
    lengths = lengths.repeat_interleave(SUMMARIES_PER_TILE, dim=3)
    masked = ((logits - lse).exp()[:, None] * lengths[:, :, :, None]).flatten(2, 3)
    sums = (masked.flatten(1, 2) @ values).unflatten(1, masked.shape[1:3])
    return torch.cat([sums, masked.sum(3, keepdim=True)], dim=3)


def collect_errors(
    queries: Tensor, selected: Tensor, summarised: Tensor | None, summaries: Summaries | None
) -> Errors:
    """From the whole clip's sums, whose last budget keeps every tile. queries: [H, n, D]."""

    def normalised(sums: Tensor) -> tuple[Tensor, Tensor]:
        return sums[..., :-1] / sums[..., -1:].clamp(min=_TINY), sums[:, :-1, :, -1:].log()

    outputs, log_selected = normalised(selected)
    dense, dtype = outputs[:, -1:], queries.dtype
    errors = (outputs[:, :-1] - dense).to(dtype)
    if summarised is None or summaries is None:
        nothing = torch.zeros_like(log_selected[:, :1])
        return Errors(errors, errors, errors[:, :1], nothing - torch.inf, nothing)
    outputs, log_summarised = normalised(summarised)
    by_keys, tilt = (queries.float() @ summaries.moments[0].float())[:, None].chunk(2, dim=3)
    spread = (by_keys * queries[:, None]).sum(3, keepdim=True).clamp(min=0).sqrt()
    log_odds = log_summarised - log_selected.clamp(min=-70)
    return Errors(errors, (outputs[:, :-1] - dense).to(dtype), tilt.to(dtype), log_odds, spread)


def measure_harms(errors: Errors, gradient: Tensor | None) -> Tensor:
    """[H, knees, J]. gradient: [H, n, D]. Without one, the harm is the output's squared error."""
    vectors = [x.float() for x in errors[:3]]
    if gradient is not None:
        vectors = [(x * gradient[:, None]).sum(3, keepdim=True) for x in vectors]
    selected, summarised, tilt, log_odds, spread = (x[:, None] for x in (*vectors, *errors[3:]))
    knees = torch.from_numpy(KNEES).float().to(spread.device, non_blocking=True)
    beta = spread.minimum(knees[:, None, None, None])
    share = (log_odds + beta * (spread - beta / 2)).sigmoid()
    corrected = summarised + beta / spread.clamp(min=_TINY) * tilt
    return (selected + share * (corrected - selected)).square().sum((3, 4))
