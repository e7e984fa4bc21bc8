"""One pass that casts a matrix to fp8 in both of the layouts that its products need.

Tensor cores take fp8 only with the inner dimension adjacent. That is the channels in a layer's
output and its input's gradient, and the tokens in its weight's gradient.
"""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from dsv_train.kernels.backends import load_backend
from dsv_train.kernels.selection import count_runs

TILE = 16  # Tensor cores need the inner dimension to be a multiple of this.
SUMMED_ROWS = 128


def _empty_outputs(
    x: Tensor, _scale: Tensor, dtype: torch.dtype, summed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = x.shape
    return (
        x.new_empty(rows, columns, dtype=dtype),
        x.new_empty(columns, count_runs(rows, TILE) * TILE, dtype=dtype),
        x.new_empty(count_runs(rows, SUMMED_ROWS) * summed, columns, dtype=torch.float32),
    )


@cache
def _backend(device: torch.device) -> ModuleType:
    return load_backend(device, cpu="fp8.cast_cpu", cuda="fp8.cast_triton")


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype, summed: bool) -> tuple[Tensor, ...]:
    assert x.itemsize == 2, "Triton 3.6 misplaces the transposed values of a float32 matrix."
    outputs = _empty_outputs(x, scale, dtype, summed)
    with torch.cuda.device_of(x):
        _backend(x.device).cast(x.contiguous(), scale, *outputs)
    return outputs


# A block casts up to 44 matrices in a step. The wrappers of `custom_op` would double their cost
# to the host, which then could not keep a GPU busy at 480p.
torch.library.define(
    "dsv_train::cast_both_ways",
    "(Tensor x, Tensor scale, ScalarType dtype, bool summed) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("dsv_train::cast_both_ways", ("cpu", "cuda"), _cast)
torch.library.register_fake("dsv_train::cast_both_ways", _empty_outputs)


def cast_both_ways(
    x: Tensor, scale: Tensor, dtype: torch.dtype, summed: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """x * scale, saturated, and its transpose with the rows of x padded by zeros to a TILE.

    summed: also add up each run of SUMMED_ROWS rows of x, which spares a bias's gradient a pass.
    """
    return torch.ops.dsv_train.cast_both_ways.default(x, scale, dtype, summed)
