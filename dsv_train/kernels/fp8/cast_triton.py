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
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    places, inside = rows.to(tl.int64) * width + columns, (rows < height) & (columns < width)
    x = tl.load(x_ptr + places, mask=inside, other=0.0).to(tl.float32)
    if sums_ptr is not None:
        sums_ptr += (tl.program_id(0) // across).to(tl.int64) * width
        tl.store(sums_ptr + columns, tl.sum(x, 0, keep_dims=True), mask=columns < width)
    x = (x * tl.load(scale_ptr)).to(straight_ptr.dtype.element_ty)
    tl.store(straight_ptr + places, x, mask=inside)
    places = columns.to(tl.int64) * padded + rows
    tl.store(transposed_ptr + places, x, mask=(rows < padded) & (columns < width))
