"""An MLP's activation and its casts on a GPU. The forward kernel runs to search, then to store."""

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
from dsv_train.kernels.fp8.cast import FOR_VALUES, SUMMED_ROWS
from dsv_train.kernels.selection import count_runs

_VALUES, _FORWARD_WARPS = 8192, 4
_COLUMNS, _BACKWARD_WARPS = 32, 8
_MOST_VALUE = tl.constexpr(torch.finfo(FOR_VALUES).max)
# GELU(x) = x sigmoid(_LINEAR x + _CUBIC x^3)
_LINEAR, _CUBIC = (tl.constexpr(term * math.sqrt(8 / math.pi)) for term in (1, 0.044715))


def forward(
    x: Tensor, factor: Tensor | None, largest: Tensor, steepest: Tensor, hidden: Tensor
) -> None:
    size = x.numel()
    for out in None, hidden:
        _forward_kernel[(count_runs(size, _VALUES),)](
            x, factor, largest, steepest, out, size, VALUES=_VALUES, num_warps=_FORWARD_WARPS
        )


def backward(
    grad: Tensor,
    x: Tensor,
    factor: Tensor | None,
    largest: Tensor,
    scale: Tensor,
    straight: Tensor,
    transposed: Tensor,
    sums: Tensor,
    hidden: Tensor,
) -> None:
    rows, columns = grad.shape
    _backward_kernel[(count_runs(rows, SUMMED_ROWS) * count_runs(columns, _COLUMNS),)](
        *(grad, x, factor, largest, scale, straight, transposed, sums, hidden),
        *(rows, hidden.shape[1], columns),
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
def _magnitude(x: tl.tensor) -> tl.tensor:
    """As bits. Floats that are not negative sort as those do, and a NaN comes above them all."""
    return tl.abs(x).to(tl.int32, bitcast=True)


@triton.jit
def _raise_to(largest_ptr: tl.tensor, bits: tl.tensor) -> None:
    tl.atomic_max(largest_ptr.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _larger_of_each(a: tl.tensor, b: tl.tensor, other_a: tl.tensor, other_b: tl.tensor) -> tuple:
    return tl.maximum(a, other_a), tl.maximum(b, other_b)


@triton.jit
def _forward_kernel(
    x_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    steepest_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    x = tl.load(x_ptr + places, mask=places < size, other=0.0).to(tl.float32)
    hidden, _ = _activate(x, factor_ptr is not None)
    if factor_ptr is not None:
        factor = tl.load(factor_ptr + places, mask=places < size, other=0.0).to(tl.float32)
        gates = tl.maximum(tl.abs(x), tl.abs(factor))
        hidden *= factor
    if out_ptr is not None:
        hidden *= _MOST_VALUE / tl.load(largest_ptr)
        tl.store(out_ptr + places, hidden.to(out_ptr.dtype.element_ty), mask=places < size)
    elif factor_ptr is None:
        _raise_to(largest_ptr, tl.max(_magnitude(hidden)))
    else:
        # One reduction takes fewer registers than two in turn.
        largest, steepest = tl.reduce((_magnitude(hidden), _magnitude(gates)), 0, _larger_of_each)
        _raise_to(largest_ptr, largest)
        _raise_to(steepest_ptr, steepest)


@triton.jit(do_not_specialize=["height"])
def _backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    straight_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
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
    store_transposed(hidden_ptr, block, hidden * (_MOST_VALUE / tl.load(largest_ptr)), padded)
    if factor_ptr is None:
        store_sums(sums_ptr, block, grads[0])
    for n in tl.static_range(len(grads)):
        values = grads[n] * tl.load(scale_ptr)
        store_straight(straight_ptr + n * height.to(tl.int64) * width, block, values)
        store_transposed(transposed_ptr + n * padded.to(tl.int64) * width, block, values, padded)
