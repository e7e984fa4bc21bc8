"""The cast to fp8 in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cast(x: Tensor, scale: Tensor, straight: Tensor, transposed: Tensor) -> None:
    largest = torch.finfo(straight.dtype).max
    scaled = (x.float() * scale).clamp(-largest, largest)
    straight.copy_(scaled)
    transposed.copy_(F.pad(scaled.T, (0, transposed.shape[1] - len(x))))
