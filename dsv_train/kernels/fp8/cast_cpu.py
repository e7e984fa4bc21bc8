"""The cast to fp8 in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.kernels.fp8.cast import SUMMED_ROWS


def saturated(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-largest, largest)


def store_transposed(out: Tensor, x: Tensor) -> None:
    out.copy_(F.pad(x.T, (0, out.shape[1] - len(x))))


def cast(x: Tensor, scale: Tensor, straight: Tensor, transposed: Tensor, sums: Tensor) -> None:
    scaled = saturated(x, scale, straight.dtype)
    straight.copy_(scaled)
    store_transposed(transposed, scaled)
    if len(sums):
        runs = F.pad(x.float(), (0, 0, 0, -len(x) % SUMMED_ROWS)).unflatten(0, (-1, SUMMED_ROWS))
        sums.copy_(runs.sum(1))
