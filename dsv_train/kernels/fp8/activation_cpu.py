"""An MLP's activation and its casts in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.kernels.fp8.cast_cpu import cast, saturated


def _activation(x: Tensor, factor: Tensor | None = None) -> Tensor:
    return F.gelu(x, approximate="tanh") if factor is None else F.silu(x) * factor


def _derivatives(grad: Tensor, x: Tensor, factor: Tensor | None = None) -> list[Tensor]:
    if factor is None:
        return [torch.ops.aten.gelu_backward(grad, x, approximate="tanh")]
    return [torch.ops.aten.silu_backward(grad * factor, x), grad * F.silu(x)]


def _scale(largest: Tensor, like: Tensor) -> Tensor:
    return torch.finfo(like.dtype).max / largest


def forward(inputs: list[Tensor], largest: Tensor, hidden: Tensor) -> None:
    values = _activation(*(x.float() for x in inputs))
    largest.clamp_(min=values.abs().amax())
    hidden.copy_(saturated(values, _scale(largest, hidden), hidden.dtype))


def backward(
    grad: Tensor,
    inputs: list[Tensor],
    hidden_largest: Tensor,
    straight: Tensor,
    transposed: Tensor,
    sums: Tensor,
    largest: Tensor,
    hidden: Tensor,
) -> None:
    inputs = [x.float() for x in inputs]
    for n, values in enumerate(_derivatives(grad.float(), *inputs)):
        largest[n].clamp_(min=values.abs().amax())
        cast(values, _scale(largest[n], straight), straight[n], transposed[n], sums)
    values = saturated(_activation(*inputs), _scale(hidden_largest, hidden), hidden.dtype)
    hidden.copy_(F.pad(values.T, (0, hidden.shape[1] - len(grad))))
