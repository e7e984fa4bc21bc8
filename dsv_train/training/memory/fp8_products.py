"""The matrix products of the blocks in fp8. The weights stay as they are.

The scales and the products are those of torchao's `Float8Linear`. The cast is ours, because the
compiler turns that layer's transposed casts into slow kernels. An MLP is one function, so that its
activation can be part of a cast, and its inner gradients take their scale from a bound.
"""

import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from torch import Tensor, nn
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale

from dsv_train.kernels.fp8.activation import activated_product, activation_gradients, gradient_gain
from dsv_train.kernels.fp8.cast import FOR_GRADIENTS, FOR_VALUES, TILE, cast_both_ways, shared_cast
from dsv_train.models.dit_block import SwiGLU

# The layers that make self-attention's queries, keys and values, in any family.
_SHARES_INPUT = re.compile(r"\.(self_attention|attn1?)\.(to_|add_)?[qkv]")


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


def _multiply(x: _Cast, weight: _Cast, bias: Tensor | None) -> Tensor:
    operands = x.straight, x.scale, weight.straight.T, weight.scale
    return addmm_float8_unwrapped(*operands, torch.bfloat16, bias=bias, use_fast_accum=True)


# torch 2.11 compiles a saved tensor's `.T` into the forward pass, and then hides it from
# checkpointing, so that it is never freed. `.t()` stays in the backward pass.
def _input_gradient(grad: _Cast, weight: Tensor, scale: Tensor) -> Tensor:
    """weight: its transposed cast."""
    return addmm_float8_unwrapped(grad.straight, grad.scale, weight.t(), scale, torch.bfloat16)


def _weight_gradient(grad: _Cast, x: Tensor, scale: Tensor) -> Tensor:
    """x: its transposed cast."""
    return addmm_float8_unwrapped(grad.transposed, grad.scale, x.t(), scale, torch.bfloat16)


def _bias_gradient(grad: _Cast, needed: bool) -> Tensor | None:
    return grad.sums.sum(0).bfloat16() if needed else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shared: bool) -> Tensor:
        x8, weight8 = _cast(x, FOR_VALUES, shared=shared), _cast(weight, FOR_VALUES)
        for_weight = x8.transposed if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(for_weight, x8.scale, weight8.transposed, weight8.scale)
        return _multiply(x8, weight8, bias).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        grad8 = _cast(grad, FOR_GRADIENTS, ctx.needs_input_grad[2])
        dx = d_weight = None
        if ctx.needs_input_grad[0]:
            dx = _input_gradient(grad8, weight, weight_scale).unflatten(0, grad.shape[:-1])
        if ctx.needs_input_grad[1]:
            d_weight = _weight_gradient(grad8, x, x_scale)
        return dx, d_weight, _bias_gradient(grad8, ctx.needs_input_grad[2]), None


class _Mlp(torch.autograd.Function):
    """With one first layer and GELU, or with two and SwiGLU. All of its weights train."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first_bias: Tensor | None,
        last_bias: Tensor | None,
        last: Tensor,
        *firsts: Tensor,
    ) -> Tensor:
        x8, last8, *firsts8 = (_cast(each, FOR_VALUES) for each in (x, last, *firsts))
        inner = _multiply(x8, firsts8[0], first_bias)
        factor = _multiply(x8, firsts8[1], None) if len(firsts) == 2 else None
        out, largest, steepest = activated_product(
            inner, factor, last8.straight, 1 / last8.scale, last_bias
        )
        casts = [each for cast in (x8, last8, *firsts8) for each in (cast.transposed, cast.scale)]
        ctx.save_for_backward(inner, factor, largest, gradient_gain(last, steepest), *casts)
        return out.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inner, factor, largest, gain, x, x_scale, last, last_scale, *firsts = ctx.saved_tensors
        grad8 = _cast(grad, FOR_GRADIENTS, ctx.needs_input_grad[2])
        longest = torch.linalg.vector_norm(grad.flatten(0, -2), dim=1, dtype=torch.float32).amax()
        scale = amax_to_scale(gain * longest, FOR_GRADIENTS)
        straight, transposed, sums, hidden = activation_gradients(
            _input_gradient(grad8, last, last_scale), inner, factor, largest, scale
        )
        d_last = _weight_gradient(grad8, hidden, amax_to_scale(largest, FOR_VALUES))
        grads = [_Cast(straight[n], transposed[n], sums, scale) for n in range(len(straight))]
        parts = [_input_gradient(each, *firsts[2 * n : 2 * n + 2]) for n, each in enumerate(grads)]
        return (
            sum(parts[1:], parts[0]).unflatten(0, grad.shape[:-1]),
            _bias_gradient(grads[0], ctx.needs_input_grad[1]),
            _bias_gradient(grad8, ctx.needs_input_grad[2]),
            d_last,
            *(_weight_gradient(each, x, x_scale) for each in grads),
        )


def _apply(function: type[torch.autograd.Function], x: Tensor, *others: Any) -> Tensor:
    # Autocast would round again inside a CPU's emulation of the products.
    with torch.autocast(x.device.type, enabled=False):
        return function.apply(*(y.bfloat16() if isinstance(y, Tensor) else y for y in (x, *others)))


class _TrainingLinear(nn.Linear):
    """Passes without gradients run in bf16.

    Those are not compiled, so fp8 would only slow them, and the loss guard would mistake its
    rounding for the error of sparse attention.
    """

    shares_input: bool

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return F.linear(x, self.weight, self.bias)
        return _apply(_Linear, x, self.weight, self.bias, self.shares_input)


class _TrainingSwiGLU(SwiGLU):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(x)
        weights = self.down.weight, self.gate.weight, self.up.weight
        return _apply(_Mlp, x, None, None, *weights)


class _TrainingFeedForward(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(x)
        first, last = self.net[0].proj, self.net[2]
        return _apply(_Mlp, x, first.bias, last.bias, last.weight, first.weight)


def multiply_in_fp8(blocks: nn.Module) -> None:
    """With one scale for each tensor, computed in every pass, so there is no state to save."""
    for name, module in list(blocks.named_modules()):
        # Adapters and the norms' modulation are too little work to gain from it.
        if ".lora_" in name or ".norm" in name:
            continue
        if isinstance(module, nn.Linear) and _fills_tiles(module):
            module.__class__ = _TrainingLinear
            vars(module)["shares_input"] = bool(_SHARES_INPUT.search(name))
        elif isinstance(module, SwiGLU) and _trains_whole(module):
            module.__class__ = _TrainingSwiGLU
        elif _is_gelu_mlp(module) and _trains_whole(module):
            module.__class__ = _TrainingFeedForward


def _fills_tiles(module: nn.Module) -> bool:
    return all(size % TILE == 0 for p in module.parameters() for size in p.shape)


def _trains_whole(mlp: nn.Module) -> bool:
    return _fills_tiles(mlp) and all(p.requires_grad for p in mlp.parameters())


def _is_gelu_mlp(module: nn.Module) -> bool:
    return isinstance(module, FeedForward) and getattr(module.net[0], "approximate", "") == "tanh"
