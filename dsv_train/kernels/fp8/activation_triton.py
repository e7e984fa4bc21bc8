"""An MLP's activation and its casts on a GPU. Each kernel runs twice: to search, then to store."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels.fp8.blocks import (
    load_block,
    own_block,
    store_straight,
    store_sums,
    store_transposed,
)
from dsv_train.kernels.fp8.cast import FOR_GRADIENTS, FOR_VALUES, SUMMED_ROWS
from dsv_train.kernels.selection import count_runs

_VALUES, _FORWARD_WARPS = 8192, 4
_COLUMNS, _BACKWARD_WARPS = 32, 8
_MOST_VALUE = tl.constexpr(torch.finfo(FOR_VALUES).max)
_MOST_GRADIENT = tl.constexpr(torch.finfo(FOR_GRADIENTS).max)
# GELU(x) = x sigmoid(_LINEAR x + _CUBIC x^3)
_LINEAR, _CUBIC = (tl.constexpr(term * math.sqrt(8 / math.pi)) for term in (1, 0.044715))


def forward(x: Tensor, factor: Tensor | None, largest: Tensor, hidden: Tensor) -> None:
    size = x.numel()
    for out in None, hidden:
        _forward_kernel[(count_runs(size, _VALUES),)](
            x, factor, largest, out, size, VALUES=_VALUES, num_warps=_FORWARD_WARPS
        )


def backward(
    grad: Tensor,
    x: Tensor,
    factor: Tensor | None,
    hidden_largest: Tensor,
    straight: Tensor,
    transposed: Tensor,
    sums: Tensor,
    largest: Tensor,
    hidden: Tensor,
) -> None:
    rows, columns = grad.shape
    for outputs in None, (straight, transposed, sums, hidden, hidden_largest):
        _backward_kernel[(count_runs(rows, SUMMED_ROWS) * count_runs(columns, _COLUMNS),)](
            *(grad, x, factor, largest, outputs, rows, hidden.shape[1], columns),
            ROWS=SUMMED_ROWS,
            COLUMNS=_COLUMNS,
            num_warps=_BACKWARD_WARPS,
        )


@triton.jit
def _activate(x: tl.tensor, GATED: tl.constexpr) -> tuple:
    """SiLU or GELU, and its derivative."""
    share = tl.sigmoid(x if GATED else x * (_LINEAR + _CUBIC * x * x))
    slope = 1.0 if GATED else _LINEAR + 3 * _CUBIC * x * x
    return x * share, share + x * share * (1 - share) * slope


@triton.jit
def _raise_largest(largest_ptr: tl.tensor, values: tl.tensor) -> None:
    # Floats that are not negative sort as their bits do, and a NaN comes above them all.
    bits = tl.max(tl.abs(values).to(tl.int32, bitcast=True))
    tl.atomic_max(largest_ptr.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _forward_kernel(
    x_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    x = tl.load(x_ptr + places, mask=places < size, other=0.0).to(tl.float32)
    hidden, _ = _activate(x, factor_ptr is not None)
    if factor_ptr is not None:
        hidden *= tl.load(factor_ptr + places, mask=places < size, other=0.0).to(tl.float32)
    if out_ptr is None:
        _raise_largest(largest_ptr, hidden)
    else:
        hidden *= _MOST_VALUE / tl.load(largest_ptr)
        tl.store(out_ptr + places, hidden.to(out_ptr.dtype.element_ty), mask=places < size)


@triton.jit(do_not_specialize=["height"])
def _backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    outputs: tl.tuple,
    height: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block = own_block(height, width, ROWS, COLUMNS)
    grad, x = load_block(grad_ptr, block), load_block(x_ptr, block)
    hidden, slope = _activate(x, factor_ptr is not None)
    if factor_ptr is None:
        grads = [grad * slope]
    else:
        factor = load_block(factor_ptr, block)
        grads = [grad * slope * factor, grad * hidden]
        hidden *= factor
    if outputs is None:
        for n in tl.static_range(len(grads)):
            _raise_largest(largest_ptr + n, grads[n])
    else:
        straight_ptr, transposed_ptr, sums_ptr, hidden_ptr, hidden_largest_ptr = outputs
        hidden *= _MOST_VALUE / tl.load(hidden_largest_ptr)
        store_transposed(hidden_ptr, block, hidden, padded)
        if factor_ptr is None:
            store_sums(sums_ptr, block, grads[0])
        for n in tl.static_range(len(grads)):
            values = grads[n] * (_MOST_GRADIENT / tl.load(largest_ptr + n))
            store_straight(straight_ptr + n * height.to(tl.int64) * width, block, values)
            store_transposed(
                transposed_ptr + n * padded.to(tl.int64) * width, block, values, padded
            )
