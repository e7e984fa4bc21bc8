"""Tile summaries on a CPU. Tiled tensors are [B, H, T, the tile's keys or 1, channels or 1]."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsv_train.kernels.summaries import ITERATIONS, SHARPNESS, Summaries


def forward(k: Tensor, v: Tensor, tile_size: int, summaries: Summaries, sides: Tensor) -> None:
    """Fill `summaries` and `sides`."""
    shares, mean, centred = _centre(k, v, tile_size)
    keys = centred[..., : k.shape[3]]
    z = keys @ keys[..., :1, :].mT
    for _ in range(ITERATIONS):
        z = keys @ (keys.mT @ (z / z.abs().amax(3, keepdim=True).clamp(min=1e-30)))
    z = z * (shares.mT @ z.square() + 1e-30).rsqrt()
    side = (SHARPNESS * z).tanh() / math.tanh(SHARPNESS)
    side = side - shares.mT @ side
    sides.copy_(side.flatten(2)[:, :, : k.shape[2]])

    offset = (shares * side).mT @ centred
    summaries.means.copy_(torch.cat([mean + offset, mean - offset], dim=3).flatten(2, 3))
    unexplained = (keys - side * offset[..., : k.shape[3]]).flatten(2, 3)
    summaries.moments.copy_(unexplained.mT @ centred.flatten(2, 3) / summaries.num_keys)


def backward(
    k: Tensor,
    v: Tensor,
    tile_size: int,
    split: tuple[Tensor, Tensor],
    grads: Summaries,
    dk: Tensor,
    dv: Tensor,
) -> None:
    """Fill `dk` and `dv`. split: the forward pass's means and sides."""
    (shares, _, centred), size = _centre(k, v, tile_size), k.shape[3]
    side = _tiled(split[1][..., None], tile_size)
    unexplained = centred - side * ((shares * side).mT @ centred)
    moments = grads.moments.to(side.dtype)[:, :, None] / grads.num_keys
    both = unexplained[..., :size] @ moments
    both[..., :size] += unexplained @ moments.mT
    first, second = grads.means.to(side.dtype).unflatten(2, (-1, 2)).chunk(2, dim=3)
    both += shares * (first + second + side * (first - second))
    for grad, half in zip((dk, dv), both.flatten(2, 3).chunk(2, dim=3), strict=True):
        grad.copy_(half[:, :, : k.shape[2]])


def _tiled(x: Tensor, tile_size: int) -> Tensor:
    return pad(x, (0, 0, 0, -x.shape[-2] % tile_size)).unflatten(-2, (-1, tile_size))


def _centre(k: Tensor, v: Tensor, tile_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each key's weight in its tile's mean, that mean, and the centred keys and values."""
    rows = torch.cat([k, v], dim=3).to(torch.promote_types(k.dtype, torch.float32))
    rows, valid = _tiled(rows, tile_size), _tiled(rows.new_ones(k.shape[2], 1), tile_size)
    shares = valid / valid.sum(1, keepdim=True)
    # Measured from the first key, equal keys are centred to exact zeros.
    origin = rows[..., :1, :]
    shift = shares.mT @ (rows - origin)
    return shares, origin + shift, (rows - origin - shift) * valid
