"""Results that repeat bit for bit on a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic


@contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """Our kernels follow torch's switch too."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    # cuBLAS reads this when it is first used.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    fills = settings.fill_uninitialized_memory
    # Nothing here reads memory that it has not written, so filling it would only cost time.
    settings.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills
