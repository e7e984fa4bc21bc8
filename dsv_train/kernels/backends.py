"""Picks a device's implementation, and imports Triton only when a GPU asks for it."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from dsv_train.errors import UserError


@cache
def load_backend(device: torch.device, *, cpu: str, cuda: str) -> ModuleType:
    """Import the module of this package that is named for the device's type."""
    if device.type == "cpu":
        return import_module(f"{__package__}.{cpu}")
    if device.type != "cuda":
        raise UserError(
            f"Sparse attention has no kernels for {device.type} devices. "
            "Use a CUDA GPU or the CPU, or set attention=dense."
        )
    if find_spec("triton") is None:
        raise UserError(
            "Sparse attention on a GPU needs Triton, which is not installed. "
            "Run `pip install triton`, or set attention=dense."
        )
    return import_module(f"{__package__}.{cuda}")
