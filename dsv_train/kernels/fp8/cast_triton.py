"""The cast to fp8 on a GPU, whose conversion saturates by itself."""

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
from dsv_train.kernels.fp8.cast import SUMMED_ROWS
from dsv_train.kernels.selection import count_runs

_COLUMNS, _WARPS = 64, 4


def cast(x: Tensor, scale: Tensor, straight: Tensor, transposed: Tensor, sums: Tensor) -> None:
    rows, columns = x.shape
    _cast_kernel[(count_runs(rows, SUMMED_ROWS) * count_runs(columns, _COLUMNS),)](
        *(x, scale, straight, transposed, sums if sums.shape[0] else None),
        *(rows, transposed.shape[1], columns),
        ROWS=SUMMED_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=_WARPS,
    )


@triton.jit(do_not_specialize=["height"])
def _cast_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    straight_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    height: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block = own_block(height, width, ROWS, COLUMNS)
    x = load_block(x_ptr, block)
    if sums_ptr is not None:
        store_sums(sums_ptr, block, x)
    x *= tl.load(scale_ptr)
    store_straight(straight_ptr, block, x)
    store_transposed(transposed_ptr, block, x, padded)
