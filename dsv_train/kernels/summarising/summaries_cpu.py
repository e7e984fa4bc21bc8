"""Tile summaries on a CPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsv_train.kernels.summaries import SHARPNESS, Summaries

_FULL_SIDE = math.tanh(SHARPNESS)


class _Split(NamedTuple):
    """Each tensor is [B, H, T, the tile's keys or 1, channels or 1]. Padding is zeros."""

    shares: Tensor  # Each key's weight in its tile's mean.
    mean: Tensor
    centred: Tensor  # The keys' half first, then the values'.
    start_scale: Tensor
    start: Tensor  # c c_0, times that scale.
    direction: Tensor
    scale: Tensor  # 1 / rms(z)
    along: Tensor  # z, times that scale.
    sides: Tensor
    offset: Tensor  # Of the first summary from the mean.


def forward(k: Tensor, v: Tensor, tile_size: int, summaries: Summaries) -> None:
    """Fill `summaries`."""
    split = _split(k, v, tile_size)
    pairs = torch.cat([split.mean + split.offset, split.mean - split.offset], dim=3)
    summaries.means.copy_(pairs.flatten(2, 3))
    unexplained = (split.centred - split.sides * split.offset)[..., : k.shape[3]].flatten(2, 3)
    summaries.moments.copy_(unexplained.mT @ split.centred.flatten(2, 3) / summaries.num_keys)


def backward(
    k: Tensor, v: Tensor, tile_size: int, means: Tensor, grads: Summaries, dk: Tensor, dv: Tensor
) -> None:
    """Fill `dk` and `dv`."""
    split, size = _split(k, v, tile_size), k.shape[3]
    shares, keys, along = split.shares, split.centred[..., :size], split.along
    moments = grads.moments.to(keys.dtype)[:, :, None] / grads.num_keys
    both = keys @ moments
    both[..., :size] += split.centred @ moments.mT
    first, second = grads.means.to(keys.dtype).unflatten(2, (-1, 2)).chunk(2, dim=3)
    # The moments lose the offset's share, whose gradient is the same linear map of the offset.
    d_offset = first - second - split.sides.mT @ both
    both += shares * split.sides * d_offset

    slope = SHARPNESS * (1 / _FULL_SIDE - _FULL_SIDE * split.sides.square())
    d_along = shares * slope * (split.centred @ d_offset.mT)
    d_z = split.scale * (d_along - shares * along * (along.mT @ d_along))
    d_direction = d_z.mT @ keys
    d_start = split.start_scale * (keys @ d_direction.mT)
    both[..., :size] += d_z * split.direction + split.start * d_direction
    both[..., :size] += d_start * keys[..., :1, :]
    both[..., :1, :size] += d_start.mT @ keys

    both += shares * (first + second - both.sum(3, keepdim=True))
    for grad, half in zip((dk, dv), both.flatten(2, 3).chunk(2, dim=3), strict=True):
        grad.copy_(half[:, :, : k.shape[2]])


def _split(k: Tensor, v: Tensor, tile_size: int) -> _Split:
    def tiled(x: Tensor) -> Tensor:
        return pad(x, (0, 0, 0, -k.shape[2] % tile_size)).unflatten(-2, (-1, tile_size))

    rows = tiled(torch.cat([k, v], dim=3).to(torch.promote_types(k.dtype, torch.float32)))
    valid = tiled(rows.new_ones(k.shape[2], 1))
    shares = valid / valid.sum(1, keepdim=True)
    # Measured from the first key, equal keys are centred to exact zeros.
    origin = rows[..., :1, :]
    shift = shares.mT @ (rows - origin)
    centred = (rows - origin - shift) * valid
    keys = centred[..., : k.shape[3]]

    start = keys @ keys[..., :1, :].mT
    largest = start.abs().amax(3, keepdim=True)
    start_scale = torch.where(largest > 1e-30, 1 / largest, 0)
    start = start * start_scale
    direction = start.mT @ keys
    z = keys @ direction.mT
    scale = (shares.mT @ z.square() + 1e-30).rsqrt()
    sides = (SHARPNESS * scale * z).tanh() / _FULL_SIDE
    offset = (shares * sides).mT @ centred
    found = (start_scale, start, direction, scale, scale * z, sides, offset)
    return _Split(shares, origin + shift, centred, *found)
