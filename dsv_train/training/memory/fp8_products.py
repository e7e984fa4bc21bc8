"""The matrix products of the blocks in fp8. The weights stay as they are.

The scales and the products are those of torchao's `Float8Linear`. The cast is ours, because the
compiler turns that layer's transposed casts into slow kernels.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale

from dsv_train.kernels.fp8.cast import TILE, cast_both_ways, shared_cast


class _Cast(NamedTuple):
    straight: Tensor
    transposed: Tensor
    sums: Tensor
    scale: Tensor


def _cast(x: Tensor, dtype: torch.dtype, summed: bool = False, shared: bool = False) -> _Cast:
    """shared: whether other layers may cast the same x."""
    x = x.flatten(0, -2)
    # By rows first, so that the compiler can fuse this with a norm that makes x.
    scale = amax_to_scale(x.abs().amax(1).amax(), dtype)
    straight, transposed, sums = (shared_cast if shared else cast_both_ways)(
        x, scale, dtype, summed
    )
    return _Cast(straight, transposed, sums, scale)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x8 = _cast(x, torch.float8_e4m3fn, shared=True)
        weight8 = _cast(weight, torch.float8_e4m3fn)
        for_weight = x8.transposed if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(for_weight, x8.scale, weight8.transposed, weight8.scale)
        operands = x8.straight, x8.scale, weight8.straight.T, weight8.scale
        out = addmm_float8_unwrapped(*operands, x.dtype, bias=bias, use_fast_accum=True)
        return out.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        straight, transposed, sums, scale = _cast(grad, torch.float8_e5m2, ctx.needs_input_grad[2])
        dx = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            dx = addmm_float8_unwrapped(straight, scale, weight.T, weight_scale, grad.dtype)
            dx = dx.unflatten(0, grad.shape[:-1])
        if ctx.needs_input_grad[1]:
            d_weight = addmm_float8_unwrapped(transposed, scale, x.T, x_scale, grad.dtype)
        if ctx.needs_input_grad[2]:
            d_bias = sums.sum(0).to(grad.dtype)
        return dx, d_weight, d_bias


class _TrainingLinear(nn.Linear):
    """Passes without gradients run in bf16.

    Those are not compiled, so fp8 would only slow them, and the loss guard would mistake its
    rounding for the error of sparse attention.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return F.linear(x, self.weight, self.bias)
        bias = None if self.bias is None else self.bias.bfloat16()
        return _Linear.apply(x.bfloat16(), self.weight.bfloat16(), bias)


def multiply_in_fp8(blocks: nn.Module) -> None:
    """With one scale for each tensor, computed in every pass, so there is no state to save."""
    for name, layer in list(blocks.named_modules()):
        # Adapters and the norms' modulation are too little work to gain from it.
        if not isinstance(layer, nn.Linear) or ".lora_" in name or ".norm" in name:
            continue
        if layer.in_features % TILE == 0 and layer.out_features % TILE == 0:
            in_fp8 = _TrainingLinear(layer.in_features, layer.out_features, device="meta")
            in_fp8.weight, in_fp8.bias = layer.weight, layer.bias
            blocks.set_submodule(name, in_fp8)
