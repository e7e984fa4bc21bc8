"""The cast to fp8 on a GPU, whose conversion saturates by itself."""

import triton
import triton.language as tl
from torch import Tensor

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


@triton.jit
def own_block(
    height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """This program's block of a matrix, the offsets of its values, and which of them exist."""
    across = tl.cdiv(width, COLUMNS)
    run = tl.program_id(0) // across
    rows = (run * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < height) & (columns < width)
    return (run, rows, columns, width), rows.to(tl.int64) * width + columns, inside


@triton.jit
def store_sums(sums_ptr: tl.tensor, block: tl.tuple, x: tl.tensor) -> None:
    run, _, columns, width = block
    places = run.to(tl.int64) * width + columns
    tl.store(sums_ptr + places, tl.sum(x, 0, keep_dims=True), mask=columns < width)


@triton.jit
def store_transposed(out_ptr: tl.tensor, block: tl.tuple, x: tl.tensor, padded: tl.tensor) -> None:
    _, rows, columns, width = block
    places = columns.to(tl.int64) * padded + rows
    tl.store(out_ptr + places, x, mask=(rows < padded) & (columns < width))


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
    block, places, inside = own_block(height, width, ROWS, COLUMNS)
    x = tl.load(x_ptr + places, mask=inside, other=0.0).to(tl.float32)
    if sums_ptr is not None:
        store_sums(sums_ptr, block, x)
    x = (x * tl.load(scale_ptr)).to(straight_ptr.dtype.element_ty)
    tl.store(straight_ptr + places, x, mask=inside)
    store_transposed(transposed_ptr, block, x, padded)
