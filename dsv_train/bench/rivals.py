"""Other packages' attention kernels, as functions of q, k and v [B, H, S, D].

Each builder returns None if its package is not installed, or cannot take the inputs or the
selection. Those that turn the selection round for their backward pass in Python do so here, once.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor

from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.settings import is_hopper

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def flash4(q: Tensor, selection: Selection | None = None) -> Attend | None:
    """FlashAttention-4. It is dense without a selection, and otherwise needs 128 x 128 blocks."""
    if not _can_run("flash-attn-4", q):
        return None
    options = {}
    if selection is not None:
        if (selection.group_size, selection.tile_size) != (128, 128):
            return None
        kept = selection.mask(count_runs(q.shape[2], 128))
        options = {
            "block_sparse_tensors": _lists(kept),
            "block_sparse_tensors_bwd": _lists(kept.mT),
        }
    function = import_module("flash_attn.cute").flash_attn_func

    def attend(*qkv: Tensor) -> Tensor:
        out: Tensor = function(*(x.transpose(1, 2) for x in qkv), **options)[0]
        return out.transpose(1, 2)

    return attend


def cudnn_sparse(q: Tensor, selection: Selection) -> Attend | None:
    """The block-sparse attention of cuDNN's front end, whose blocks are 64 or 128 a side."""
    size, sizes = selection.tile_size, (selection.group_size, q.shape[2])
    if not _can_run("nvidia-cudnn-frontend", q) or size not in (64, 128):
        return None
    if any(each % size for each in sizes):
        return None
    tiles, counts = (
        x.repeat_interleave(selection.group_size // size, 2)[
            :, :, : q.shape[2] // size
        ].contiguous()
        for x in (selection.tiles, selection.counts)
    )
    options = {"q2k_block_index": tiles, "q2k_block_nums": counts, "sparse_block_size": size}
    return lambda *qkv: _CudnnSparse.apply(options, *qkv)


class _CudnnSparse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *qkv: Tensor) -> Tensor:
        ctx.api, ctx.options = import_module("cudnn.block_sparse_attention"), options
        results = ctx.api.block_sparse_attention_forward(*qkv, **options)
        out: Tensor = results["o_tensor"]
        ctx.save_for_backward(*qkv, out, results["lse_tensor"])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.api.block_sparse_attention_backward(grad, *ctx.saved_tensors, **ctx.options)
        return None, *(grads[f"d{name}_tensor"] for name in "qkv")


def _lists(kept: Tensor) -> Any:
    """Each row's blocks. Listed as full, they need no mask inside them."""
    blocks = kept.byte().argsort(dim=-1, descending=True, stable=True).int().contiguous()
    counts = kept.sum(-1).int().contiguous()
    return import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch(
        torch.zeros_like(counts), torch.zeros_like(blocks), counts, blocks, block_size=(128, 128)
    )


def _can_run(package: str, q: Tensor) -> bool:
    """Only where both have been run: on Hopper, in bfloat16, with heads of 128."""
    fits = is_hopper(q.device) and q.dtype == torch.bfloat16 and q.shape[3] == 128
    return fits and any(True for _ in distributions(name=package))
