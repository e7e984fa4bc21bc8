"""Summaries of tiles of keys: what stands in for a tile that a group of queries skips.

A tile often holds two things, such as an object and its background, which one mean would blur. So
it gets two summaries, on either side of its mean along the direction in which its keys vary most.
With c for the tile's centred keys, power iteration from the first key finds it:

    z = (c c^T)^ITERATIONS c c_0        side = tanh(SHARPNESS z / rms(z)) / tanh(SHARPNESS)

The summaries are the tile's mean key and value, plus and minus the mean of side times each centred
key and value. Two equal clusters thus give their own centres. A hard split would do no better, and
its ties would let rounding change the result.

Like the selection, the sides are a choice that no gradient flows through. That gradient would have
no bound as the first key nears the mean, and dK is nearer to dense attention's without it.
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsv_train.kernels.attention import empty_token_major
from dsv_train.kernels.backends import load_backend
from dsv_train.kernels.selection import count_runs

SUMMARIES_PER_TILE = 2
SHARPNESS = 1.5
ITERATIONS = 3


@dataclass(frozen=True)
class Summaries:
    """Of a clip of `num_keys` keys. Both tensors hold the keys' half first, then the values'.

    means: [B, H, 2 T, 2 D], each tile's two summaries in turn. Each stands for half of its keys.
    moments: [B, H, D, 2 D], the covariance inside a tile of keys with keys and of keys with
        values, less what the two summaries explain, averaged over the clip.
    """

    means: Tensor
    moments: Tensor
    num_keys: int


def summarise(k: Tensor, v: Tensor, tile_size: int, num_keys: int | None = None) -> Summaries:
    """Summarise k and v [B, H, S, D]. Gradients flow back through both results.

    num_keys: the clip's length, if these keys are a shard of it. The clip's moments are then the
        sum of its shards' moments.
    """
    num_keys = k.shape[2] if num_keys is None else num_keys
    means, moments, _ = _summarise(k, v, tile_size, num_keys)
    return Summaries(means, moments, num_keys)


def summaries_reference(k: Tensor, v: Tensor, tile_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The means and moments through autograd, and the log of each summary's number of keys."""
    size, means, moments, lengths = k.shape[3], [], [], []
    for tile in torch.cat([k, v], dim=3).split(tile_size, dim=2):
        mean, length = tile.mean(2, keepdim=True), tile.shape[2]
        centred = tile - mean
        keys = centred[..., :size]
        z = keys @ keys[:, :, :1].mT
        for _ in range(ITERATIONS):
            z = keys @ (keys.mT @ z)
            z = (z * (z.square().mean(2, keepdim=True) + 1e-30).rsqrt()).detach()
        offset = ((SHARPNESS * z).tanh() / math.tanh(SHARPNESS)).mT @ centred / length
        means += [mean + offset, mean - offset]
        moments.append(keys.mT @ centred - length * offset[..., :size].mT @ offset)
        lengths += [length / 2] * 2
    return (
        torch.cat(means, 2),
        torch.stack(moments).sum(0) / k.shape[2],
        k.new_tensor(lengths).log(),
    )


def _backend(k: Tensor) -> ModuleType:
    return load_backend(
        k.device, cpu="summarising.summaries_cpu", cuda="summarising.summaries_triton"
    )


def _empty_outputs(k: Tensor, v: Tensor, tile_size: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, length, size = k.shape
    # The moments' gradients would underflow in float16.
    wide_range = torch.float32 if k.dtype == torch.float16 else k.dtype
    return (
        k.new_empty(batch, heads, SUMMARIES_PER_TILE * count_runs(length, tile_size), 2 * size),
        k.new_empty(batch, heads, size, 2 * size, dtype=wide_range),
        k.new_empty(batch, heads, length, dtype=torch.promote_types(k.dtype, torch.float32)),
    )


def _empty_grads(k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_token_major(k), empty_token_major(v)


@torch.library.custom_op("dsv_train::summarise", mutates_args=())
def _summarise(
    k: Tensor, v: Tensor, tile_size: int, num_keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns each key's side, less the mean of its tile's."""
    means, moments, sides = _empty_outputs(k, v, tile_size)
    if k.numel():
        with torch.cuda.device_of(k), torch.autocast(k.device.type, enabled=False):
            _backend(k).forward(k, v, tile_size, Summaries(means, moments, num_keys), sides)
    return means, moments, sides


@torch.library.custom_op("dsv_train::summarise_backward", mutates_args=())
def _backward(
    k: Tensor,
    v: Tensor,
    means: Tensor,
    sides: Tensor,
    grad_means: Tensor,
    grad_moments: Tensor,
    tile_size: int,
    num_keys: int,
) -> tuple[Tensor, Tensor]:
    dk, dv = _empty_grads(k, v)
    if k.numel():
        grads = Summaries(grad_means.contiguous(), grad_moments.contiguous(), num_keys)
        with torch.cuda.device_of(k), torch.autocast(k.device.type, enabled=False):
            split = means.contiguous(), sides.contiguous()
            _backend(k).backward(k, v, tile_size, split, grads, dk, dv)
    return dk, dv


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    k, v, ctx.tile_size, ctx.num_keys = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(k, v, output[0], output[2])


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, *grads[:2], ctx.tile_size, ctx.num_keys), None, None


_summarise.register_fake(_empty_outputs)
_backward.register_fake(_empty_grads)
_summarise.register_autograd(_differentiate, setup_context=_save_for_backward)

# For a selective checkpointing policy, which can keep this operator's outputs.
SUMMARISE_OP = torch.ops.dsv_train.summarise.default
