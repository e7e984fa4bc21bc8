"""An MLP's activation, computed inside its cast to fp8, so that it is never stored in 16 bits.

Given x and a factor, it is SiLU(x) * factor. Without one, it is the tanh form of GELU(x). One pass
finds the largest magnitude, and a second one computes the values again and scales that to the end
of fp8's range. The gradients need no such search, because their format has room for a bound.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsv_train.kernels.backends import load_backend
from dsv_train.kernels.fp8.cast import FOR_GRADIENTS, FOR_VALUES, SUMMED_ROWS, TILE
from dsv_train.kernels.operators import define_operator
from dsv_train.kernels.selection import count_runs

_LEAST = 1e-12  # The floor that torchao puts under a largest magnitude.
# The slopes of SiLU and GELU reach 1.13, and rounding two operands to fp8 adds up to a fifth.
_MARGIN = 1.5


def _backend(x: Tensor) -> ModuleType:
    return load_backend(x.device, cpu="fp8.activation_cpu", cuda="fp8.activation_triton")


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def _empty_product(x: Tensor, _factor: Tensor | None, weight: Tensor, *_: Any) -> tuple[Any, ...]:
    largest, steepest = (x.new_empty((), dtype=torch.float32) for _ in range(2))
    return x.new_empty(x.shape[0], weight.shape[0]), largest, steepest


def _product(
    x: Tensor, factor: Tensor | None, weight: Tensor, weight_unit: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The MLP's last layer on the activation of x [rows, columns], and that one's largest value.

    The third result bounds what the gate multiplies a gradient by: it is the largest magnitude of
    x or of the factor, and 1 for GELU.

    weight: in fp8, and to be multiplied by weight_unit.
    """
    hidden = x.new_empty(x.shape, dtype=FOR_VALUES)
    largest = x.new_full((), _LEAST, dtype=torch.float32)
    steepest = x.new_full((), 1 if factor is None else _LEAST, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _backend(x).forward(*_contiguous(x, factor), largest, steepest, hidden)
    unit = largest / torch.finfo(FOR_VALUES).max
    out = torch._scaled_mm(
        hidden, weight.T, unit, weight_unit, bias, out_dtype=x.dtype, use_fast_accum=True
    )
    return out, largest, steepest


def gradient_gain(weight: Tensor, steepest: Tensor) -> Tensor:
    """No gradient of x or of the factor exceeds this times the norm of its row's output gradient.

    weight: the last layer's. This is the Cauchy-Schwarz inequality.
    """
    return _MARGIN * steepest * torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).amax()


def _empty_gradients(grad: Tensor, _x: Tensor, factor: Tensor | None, *_: Any) -> tuple[Any, ...]:
    (rows, columns), count = grad.shape, 1 if factor is None else 2
    padded, runs = count_runs(rows, TILE) * TILE, count_runs(rows, SUMMED_ROWS)
    return (
        grad.new_empty(count, rows, columns, dtype=FOR_GRADIENTS),
        grad.new_empty(count, columns, padded, dtype=FOR_GRADIENTS),
        grad.new_empty(runs if factor is None else 0, columns, dtype=torch.float32),
        grad.new_empty(columns, padded, dtype=FOR_VALUES),
    )


def _gradients(
    grad: Tensor, x: Tensor, factor: Tensor | None, largest: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From the activation's gradient, those of x and of the factor, stacked.

    Returns the results of `cast_both_ways` at this scale, with sums only for GELU, whose layer has
    a bias. Then the activation itself, transposed, at the scale that `largest` gave it in the
    forward pass.
    """
    outputs = _empty_gradients(grad, x, factor)
    with torch.cuda.device_of(x):
        _backend(x).backward(*_contiguous(grad, x, factor), largest, scale, *outputs)
    return outputs


# A checkpointing policy that keeps this operator's outputs spares the activation too.
activated_product = define_operator("activated_product", _product, _empty_product)
activation_gradients = define_operator("activation_gradients", _gradients, _empty_gradients)
