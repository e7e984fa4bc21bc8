"""Attention to the skipped tiles' summaries on a CPU, a bounded number of queries at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dsv_train.kernels import attention_cpu
from dsv_train.kernels.selection import Selection, run_lengths
from dsv_train.kernels.summaries import SUMMARIES_PER_TILE
from dsv_train.kernels.summarised_attention import Skipped

_SCORE_ELEMENTS = 1 << 20


def forward(
    qkv: tuple[Tensor, ...],
    selection: Selection,
    skipped: Skipped,
    outputs: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Fill the output, the log-sum-exp, and each query's spread and skipped share."""
    (q, k, v), (out, lse, stats) = qkv, outputs
    attention_cpu.forward(q, k, v, selection, out, lse)
    keys, values, with_keys, with_values = _unpack(skipped, lse.dtype)
    for rows, scaled, logits in _chunks(q, keys, skipped):
        spread = (scaled @ with_keys * scaled).sum(3, keepdim=True).clamp(min=0).sqrt()
        lift, ratio = _corrections(spread, skipped.knees)
        logits += lift
        exact = lse[:, :, rows, None]
        peak = logits.amax(3, keepdim=True).maximum(exact)
        weights, on_exact = (logits - peak).exp_(), (exact - peak).exp()
        on_skipped = weights.sum(3, keepdim=True)
        total = on_exact + on_skipped
        tilt = ratio * scaled @ with_values
        mixed = on_exact * out[:, :, rows] + weights @ values + on_skipped * tilt
        out[:, :, rows] = mixed / total
        lse[:, :, rows] = (peak + total.log())[..., 0]
        stats[..., rows] = torch.cat([spread, on_skipped / total], dim=3).mT


def backward(
    grad_out: Tensor,
    qkv: tuple[Tensor, ...],
    selection: Selection,
    skipped: Skipped,
    outputs: tuple[Tensor, Tensor, Tensor],
    grads: tuple[Tensor, ...],
) -> None:
    """Fill `grads`: those of q, k, v, the means and the moments."""
    (q, k, v), (out, lse, stats), (dq, dk, dv, d_means, d_moments) = qkv, outputs, grads
    # Given the merged output and log-sum-exp, the selected tiles' share needs no change.
    attention_cpu.backward(grad_out, q, k, v, out, lse, selection, (dq, dk, dv))
    keys, values, with_keys, with_values = _unpack(skipped, lse.dtype)
    means_sum, moments_sum = lse.new_zeros(d_means.shape), lse.new_zeros(d_moments.shape)
    for rows, scaled, logits in _chunks(q, keys, skipped):
        grad = grad_out[:, :, rows].to(lse.dtype)
        spread, share = stats[..., rows].mT.chunk(2, dim=3)
        lift, ratio = _corrections(spread, skipped.knees)
        pulled = grad @ with_values.mT
        along_tilt = (pulled * scaled).sum(3, keepdim=True)
        delta = (grad * out[:, :, rows]).sum(3, keepdim=True) - ratio * along_tilt
        weights = logits.add_(lift - lse[:, :, rows, None]).exp_()
        d_logits = weights * (grad @ values.mT - delta)
        by_ratio = torch.where(ratio < 1, share * along_tilt / spread.square(), 0)
        d_variance = ratio / 2 * (d_logits.sum(3, keepdim=True) - by_ratio)

        d_scaled = d_logits @ keys + share * ratio * pulled + 2 * d_variance * scaled @ with_keys
        dq[:, :, rows] += d_scaled * q.shape[3] ** -0.5
        means_sum += torch.cat([d_logits.mT @ scaled, weights.mT @ grad], dim=3)
        moments_sum += scaled.mT @ torch.cat([d_variance * scaled, share * ratio * grad], dim=3)
    d_means.copy_(means_sum)
    d_moments.copy_(moments_sum)


def _unpack(skipped: Skipped, dtype: torch.dtype) -> tuple[Tensor, ...]:
    means, moments = skipped.summaries.means.to(dtype), skipped.summaries.moments.to(dtype)
    return *means.chunk(2, dim=3), *moments.chunk(2, dim=3)


def _corrections(spread: Tensor, knees: Tensor) -> tuple[Tensor, Tensor]:
    """The lift, and beta / sigma."""
    beta = spread.minimum(knees[:, None, None])
    return beta * (spread - beta / 2), torch.where(beta < spread, beta / spread, 1)


def _chunks(q: Tensor, keys: Tensor, skipped: Skipped) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some queries' rows, those queries times the softmax scale, and their logits before lift."""
    selection, num_tiles = skipped.selection, keys.shape[2] // SUMMARIES_PER_TILE
    size = selection.group_size
    lengths = run_lengths(skipped.summaries.num_keys, selection.tile_size, q.device)
    step = max(1, _SCORE_ELEMENTS // (q.shape[:2].numel() * size * keys.shape[2]))
    for first in range(0, selection.counts.shape[2], step):
        groups, rows = slice(first, first + step), slice(first * size, (first + step) * size)
        tiles, counts = selection.tiles[:, :, groups], selection.counts[:, :, groups]
        kept = replace(selection, tiles=tiles, counts=counts).mask(num_tiles)
        bias = torch.where(kept, -torch.inf, (lengths.to(keys.dtype) / SUMMARIES_PER_TILE).log())
        bias = bias.repeat_interleave(SUMMARIES_PER_TILE, dim=3)
        scaled = q[:, :, rows].to(keys.dtype) * q.shape[3] ** -0.5
        bias = bias.repeat_interleave(size, dim=2)[:, :, : scaled.shape[2]]
        yield rows, scaled, (scaled @ keys.mT).add_(bias)
