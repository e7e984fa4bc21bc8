"""The launch settings that ship. Nothing is tuned at run time; see benchmarks/tune_attention.py."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsv_train.kernels.selection import Selection


@dataclass(frozen=True)
class Setting:
    """How to launch one kernel."""

    queries: int  # The most queries in a block.
    keys: int  # The most keys in a block.
    warps: int
    stages: int  # Blocks on their way from memory at a time.
    hopper: bool = False  # Use the kernel that is written for Hopper, not the portable one.
    variant: int = 0


@dataclass(frozen=True)
class Settings:
    forward: Setting
    query_grad: Setting
    key_grads: Setting


def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) == (9, 0)
    )


def choose_settings(q: Tensor, selection: Selection) -> Settings:
    head_size = q.shape[-1]
    if q.dtype == torch.float32:
        small = Setting(32, 32, 4, 1) if head_size <= 128 else Setting(16, 16, 4, 1)
        return Settings(small, small, small)
    if head_size > 128:
        return Settings(Setting(64, 32, 4, 2), Setting(32, 32, 4, 1), Setting(32, 32, 4, 1))
    if not is_hopper(q.device):
        return Settings(Setting(128, 64, 8, 2), Setting(64, 64, 4, 2), Setting(32, 64, 4, 2))
    if selection.group_size == 128 and selection.tile_size % 64 == 0 and head_size in (64, 96, 128):
        return Settings(
            Setting(128, 128, 4, 3, True, 6),
            Setting(128, 64, 4, 4, True, 4),
            Setting(64, 64, 4, 2, True, 20),
        )
    return Settings(Setting(128, 64, 4, 3), Setting(128, 64, 8, 3), Setting(64, 64, 4, 2))
