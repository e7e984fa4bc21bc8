"""An MLP's activation and its casts in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.kernels.fp8.cast_cpu import cast, saturated, store_transposed


def _activation(x: Tensor, factor: Tensor | None) -> Tensor:
    x = x.float()
    return F.gelu(x, approximate="tanh") if factor is None else F.silu(x) * factor


def _derivatives(grad: Tensor, x: Tensor, factor: Tensor | None) -> list[Tensor]:
    grad, x = grad.float(), x.float()
    if factor is None:
        return [torch.ops.aten.gelu_backward(grad, x, approximate="tanh")]
    return [torch.ops.aten.silu_backward(grad * factor, x), grad * F.silu(x)]


def _scale(largest: Tensor, like: Tensor) -> Tensor:
    return torch.finfo(like.dtype).max / largest


def forward(
    x: Tensor, factor: Tensor | None, largest: Tensor, steepest: Tensor, hidden: Tensor
) -> None:
    values = _activation(x, factor)
    largest.clamp_(min=values.abs().amax())
    if factor is not None:
        steepest.clamp_(min=x.abs().maximum(factor.abs()).amax())
    hidden.copy_(saturated(values, _scale(largest, hidden), hidden.dtype))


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
    for n, values in enumerate(_derivatives(grad, x, factor)):
        cast(values, scale, straight[n], transposed[n], sums)
    values = saturated(_activation(x, factor), _scale(largest, hidden), hidden.dtype)
    store_transposed(hidden, values)
