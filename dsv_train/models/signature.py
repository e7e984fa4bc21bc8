"""A few weights by which a model is known again, even after more training or rounding."""

from collections.abc import Iterable

import torch
from torch import Tensor

SIGNATURE_ROWS = 16
_COLUMNS = 16
# Fine-tuning leaves the cosine near 1, and unrelated weights give about 0.
_LEAST_COSINE = 0.7


def signature(query_weights: Iterable[Tensor]) -> Tensor:
    """From each block's query projection, or its first rows. Returns float32 [L, 16, 16]."""
    corners = (weight.detach()[:SIGNATURE_ROWS, :_COLUMNS] for weight in query_weights)
    return torch.stack([corner.to("cpu", torch.float32, copy=True) for corner in corners])


def are_related(first: Tensor, second: Tensor) -> bool:
    return bool(torch.cosine_similarity(first.flatten(), second.flatten(), 0) >= _LEAST_COSINE)
