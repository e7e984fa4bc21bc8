"""Sparse attention on a GPU: prepares the inputs and picks a kernel for each pass."""

import math
from dataclasses import replace
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from dsv_train.errors import UserError
from dsv_train.kernels import key_major, query_major
from dsv_train.kernels.selection import Selection
from dsv_train.kernels.settings import Setting, choose_settings

LSE_UNIT = math.log(2)  # The log-sum-exp is in base 2.

# Adding dK and dV atomically costs in proportion to density / group_size, and a masked pass over
# all pairs costs the same at any density. They break even at about this value.
_SCATTER_BELOW = 0.004


def forward(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, out: Tensor, lse: Tensor
) -> None:
    """Fill `out` [B, H, Sq, D] and `lse` [B, H, Sq]."""
    check_supported(q)
    q, k, v = map(aligned, (q, k, v))
    setting = choose_settings(q, selection).forward
    kernels_for(query_major, setting).forward(q, k, v, packed(selection), out, lse, setting)


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    selection: Selection,
    grads: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Fill `grads`, the gradients of q, k and v."""
    grad_out, q, k, v, out = map(aligned, (grad_out, q, k, v, out))
    selection = packed(selection)
    settings = choose_settings(q, selection)
    dq, dk, dv = grads
    stats = lse.new_empty(*selection.counts.shape, 2, selection.group_size)
    inputs = (grad_out, q, k, v, out, lse.contiguous(), selection, dq, stats)
    if _should_scatter(selection, k.shape[2]):
        sums = torch.zeros_like(dk, dtype=torch.float32), torch.zeros_like(dv, dtype=torch.float32)
        query_major.query_grad(*inputs, settings.all_grads, scatter_to=sums)
        dk.copy_(sums[0])
        dv.copy_(sums[1])
    else:
        kernels_for(query_major, settings.query_grad).query_grad(*inputs, settings.query_grad)
        kernels_for(key_major, settings.key_grads).key_grads(
            grad_out, q, k, v, stats, selection, dk, dv, settings.key_grads
        )


def check_supported(x: Tensor) -> None:
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UserError(f"The GPU kernels do not take {x.dtype}. Use bfloat16, float16 or float32.")
    if x.shape[-1] > 256:
        raise UserError(
            f"The GPU kernels take heads of up to 256 channels, not {x.shape[-1]}. "
            "Use more, smaller heads, or set attention=dense."
        )


@cache
def kernels_for(portable: ModuleType, setting: Setting) -> ModuleType:
    """The portable module, or its Hopper twin, which is imported only where it runs."""
    package, _, name = portable.__name__.rpartition(".")
    return import_module(f"{package}.hopper.{name}") if setting.hopper else portable


def _should_scatter(selection: Selection, num_keys: int) -> bool:
    if key_major.fills_blocks(selection) or torch.are_deterministic_algorithms_enabled():
        return False
    density = selection.tiles.shape[-1] * selection.tile_size / num_keys
    return density / selection.group_size < _SCATTER_BELOW


def aligned(x: Tensor) -> Tensor:
    """`x` itself if its tokens can be read 16 bytes at a time, and otherwise a copy."""
    *strides, last = x.stride()
    if (
        last == 1
        and strides[-1] < 2**23  # Offsets within a block are int32.
        and x.data_ptr() % 16 == 0
        and min(strides) > 0
        and math.gcd(*strides) * x.itemsize % 16 == 0
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def packed(selection: Selection) -> Selection:
    return replace(
        selection, tiles=selection.tiles.int().contiguous(), counts=selection.counts.contiguous()
    )
