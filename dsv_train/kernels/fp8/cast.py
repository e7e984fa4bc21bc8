"""One pass that casts a matrix to fp8 in both of the layouts that its products need.

Tensor cores take fp8 only with the inner dimension adjacent. That is the channels in a layer's
output and its input's gradient, and the tokens in its weight's gradient.
"""

import torch
from torch import Tensor

from dsv_train.kernels.operators import define_operator
from dsv_train.kernels.selection import count_runs

TILE = 16  # Tensor cores need the inner dimension to be a multiple of this.
SUMMED_ROWS = 128
FOR_VALUES, FOR_GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def _empty_outputs(
    x: Tensor, _scale: Tensor, dtype: torch.dtype, summed: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = x.shape
    return (
        x.new_empty(rows, columns, dtype=dtype),
        x.new_empty(columns, count_runs(rows, TILE) * TILE, dtype=dtype),
        x.new_empty(count_runs(rows, SUMMED_ROWS) if summed else 0, columns, dtype=torch.float32),
    )


def cast_both_ways(
    x: Tensor, scale: Tensor, dtype: torch.dtype, summed: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """x * scale, saturated, and its transpose with the rows of x padded by zeros to a TILE.

    summed: also add up each run of SUMMED_ROWS rows of x, which spares a bias's gradient a pass.
    """
    outputs = _empty_outputs(x, scale, dtype, summed)
    # The compiler can follow an import statement, but not `load_backend`.
    if x.is_cuda:
        from dsv_train.kernels.fp8.cast_triton import cast
    else:
        from dsv_train.kernels.fp8.cast_cpu import cast
    cast(x.contiguous(), scale, *outputs)
    return outputs


# The compiler launches the function's kernel itself, in a fraction of the time that the host needs
# for an operator. But it merges equal casts only if they are operators.
shared_cast = define_operator("cast_both_ways", cast_both_ways, _empty_outputs)
