"""Measures how much each budget and knee would harm the loss, on a sample of the queries.

A head's harm is the sum over those queries of (d loss / d output . (sparse - dense output))^2.
The errors are worked out in the forward pass, and wait there for the gradient.
"""

from typing import NamedTuple

import torch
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
    sums = []
    for tiles in kept.unbind(1):
        keys = tiles.repeat_interleave(tile_size, dim=2)[:, :, None, : v.shape[1]]
        masked = (weights * keys).flatten(1, 2)
        sums.append(torch.cat([(masked @ v).float(), masked.sum(2, True, dtype=torch.float32)], 2))
    return torch.stack(sums, dim=1)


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
