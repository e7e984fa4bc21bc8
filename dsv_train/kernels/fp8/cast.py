"""One pass that casts a matrix to fp8 in both of the layouts that its products need.

Tensor cores take fp8 only with the inner dimension adjacent. That is the channels in a layer's
output and its input's gradient, and the tokens in its weight's gradient.
"""

import torch
from torch import Tensor

from dsv_train.kernels.backends import load_backend
from dsv_train.kernels.selection import count_runs

TILE = 16  # Tensor cores need the inner dimension to be a multiple of this.


def _empty_outputs(x: Tensor, _scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    padded = count_runs(rows, TILE) * TILE
    return x.new_empty(rows, columns, dtype=dtype), x.new_empty(columns, padded, dtype=dtype)


@torch.library.custom_op("dsv_train::cast_both_ways", mutates_args=())
def cast_both_ways(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x * scale, saturated, and its transpose with the rows of x padded by zeros to a TILE."""
    assert x.itemsize == 2, "Triton 3.6 misplaces the transposed values of a float32 matrix."
    outputs = _empty_outputs(x, scale, dtype)
    with torch.cuda.device_of(x):
        backend = load_backend(x.device, cpu="fp8.cast_cpu", cuda="fp8.cast_triton")
        backend.cast(x.contiguous(), scale, *outputs)
    return outputs


cast_both_ways.register_fake(_empty_outputs)
