"""The RMS norm of Wan's queries or keys and their RoPE, as one kernel in each pass.

The compiler's own kernels fetch each channel's partner two bytes at a time, and need another pass
for the gain's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_FORWARD_ROWS, _BACKWARD_ROWS = 4, 16
_VALUES_PER_WARP = 1024


def rotated_norm(x: Tensor, gain: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotate_pairs` of x [B, S, H, D], once it is normalised over all heads. gain: [H * D]."""
    return _RotatedNorm.apply(x.contiguous(), gain, eps, cos.contiguous(), sin.contiguous())


class _RotatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain, cos, sin)
        out = torch.empty_like(x)
        _launch(x, gain, cos, sin, out, None, None, eps, _FORWARD_ROWS)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, cos, sin = ctx.saved_tensors
        dx, sums = torch.empty_like(x), None
        if ctx.needs_input_grad[1]:
            sums = x.new_empty(_programs(x, _BACKWARD_ROWS), len(gain), dtype=torch.float32)
        _launch(x, gain, cos, sin, dx, grad.contiguous(), sums, ctx.eps, _BACKWARD_ROWS)
        return dx, None if sums is None else sums.sum(0).to(gain.dtype), None, None, None


def _programs(x: Tensor, rows: int) -> int:
    return (x.shape[0] * x.shape[1] + rows - 1) // rows


def _launch(
    x: Tensor,
    gain: Tensor,
    cos: Tensor,
    sin: Tensor,
    out: Tensor,
    grad: Tensor | None,
    sums: Tensor | None,
    eps: float,
    rows: int,
) -> None:
    batch, tokens, heads, size = x.shape
    block_heads, block_size = (1 << (int(n) - 1).bit_length() for n in (heads, size))
    _kernel[(_programs(x, rows),)](
        *(x, gain, cos, sin, out, grad, sums, batch * tokens, tokens),
        EPS=eps,
        ROWS=rows,
        HEADS=heads,
        HEAD=size,
        BLOCK_HEADS=block_heads,
        BLOCK_HEAD=block_size,
        num_warps=max(1, block_heads * block_size // _VALUES_PER_WARP),
    )


@triton.jit
def _swap_pairs(x: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2))
    return tl.reshape(tl.join(odd, even), x.shape[0], x.shape[1])


@triton.jit
def _kernel(
    x_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    num_rows: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
) -> None:
    """Writes the result or, given its gradient, x's gradient and a part of the gain's."""
    WIDTH: tl.constexpr = HEADS * HEAD
    heads, channels = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HEAD)[None, :]
    columns, inside = heads * HEAD + channels, (heads < HEADS) & (channels < HEAD)
    gain = tl.load(gain_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    gain_grad = tl.zeros_like(gain)
    first = tl.program_id(0) * ROWS
    for row in range(first, tl.minimum(first + ROWS, num_rows)):
        start, angles = tl.cast(row, tl.int64) * WIDTH, row % tokens * HEAD + channels
        x = tl.load(x_ptr + start + columns, mask=inside, other=0.0).to(tl.float32)
        cos = tl.load(cos_ptr + angles, mask=channels < HEAD, other=0.0)
        sin = tl.load(sin_ptr + angles, mask=channels < HEAD, other=0.0)
        if grad_ptr is not None:
            grad = tl.load(grad_ptr + start + columns, mask=inside, other=0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
        x *= factor
        if grad_ptr is None:
            out = x * gain * cos + _swap_pairs(x * gain) * sin
        else:
            grad = grad * cos + _swap_pairs(grad * sin)
            gain_grad += grad * x
            out = factor * (grad * gain - x * (tl.sum(grad * x * gain) / WIDTH))
        tl.store(out_ptr + start + columns, out.to(out_ptr.dtype.element_ty), mask=inside)
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns, gain_grad, mask=inside)
