"""The launch settings that ship, from benchmarks/tune_attention.py. None is tuned at run time."""

from dataclasses import dataclass, replace
from functools import cache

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


@dataclass(frozen=True)
class Settings:
    forward: Setting
    query_grad: Setting
    key_grads: Setting
    # For small groups or tiles: one pass for dQ that also adds up dK and dV.
    all_grads: Setting = Setting(32, 16, 4, 1)


def _hopper(keys: int, stages: int, queries: int = 128) -> Setting:
    """Hopper's own kernels fix their warps and their block of queries."""
    return Setting(queries, keys, 4, stages, hopper=True)


# Tuned on an H100, whose processor the H200 shares. By head size.
_HOPPER = {
    64: Settings(_hopper(128, 3), _hopper(128, 3), _hopper(64, 4, queries=64)),
    96: Settings(_hopper(128, 3), _hopper(64, 6), _hopper(64, 2, queries=64)),
    128: Settings(_hopper(128, 3), _hopper(64, 6), _hopper(64, 2, queries=64)),
    256: Settings(_hopper(64, 2), Setting(128, 32, 8, 3), _hopper(64, 2, queries=64)),
}
_HOPPER_SMALL_GROUPS = Settings(
    Setting(32, 64, 2, 3), Setting(32, 64, 4, 3), Setting(64, 128, 8, 3), Setting(32, 64, 8, 3)
)
_HOPPER_OTHER = Settings(
    Setting(128, 64, 8, 3), Setting(128, 64, 8, 3), Setting(32, 64, 4, 3), Setting(128, 64, 8, 2)
)
# Not tuned. These fit in the 99 KiB of shared memory that every GPU from Ampere on offers.
_ANY_GPU = Settings(
    Setting(128, 64, 8, 2), Setting(64, 32, 4, 2), Setting(32, 64, 4, 2), Setting(64, 32, 8, 2)
)
_ANY_GPU_WIDE = Settings(Setting(64, 32, 4, 2), Setting(32, 32, 4, 1), Setting(32, 32, 4, 1))

# For the pass over the summaries, whose blocks of "keys" are multiples of 32 summaries.
_HOPPER_SUMMARIES = Settings(Setting(128, 64, 8, 3), Setting(128, 64, 8, 3), Setting(32, 64, 4, 3))
_HOPPER_WIDE_SUMMARIES = Settings(
    Setting(128, 32, 8, 2), Setting(128, 32, 8, 2), _ANY_GPU_WIDE.key_grads
)


@cache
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
        return Settings(small, small, small, small)
    if not is_hopper(q.device):
        return _ANY_GPU if head_size <= 128 else _ANY_GPU_WIDE
    if selection.group_size == 128 and selection.tile_size % 64 == 0 and head_size in _HOPPER:
        return _HOPPER[head_size]
    if head_size > 128:
        return _ANY_GPU_WIDE
    return _HOPPER_SMALL_GROUPS if selection.group_size <= 32 else _HOPPER_OTHER


def choose_summary_settings(q: Tensor, selection: Selection) -> Settings:
    wide = q.shape[-1] > 128
    if q.dtype == torch.float32:
        small = Setting(16 if wide else 32, 32, 4, 1)
        return Settings(small, small, small)
    if not is_hopper(q.device):
        return _ANY_GPU_WIDE if wide else _ANY_GPU
    for_tiles = choose_settings(q, selection)
    # The moments of float16 keys are in float32, which Hopper's own output and dQ do not take.
    if for_tiles.query_grad.hopper and q.dtype == torch.bfloat16:
        return for_tiles
    settings = _HOPPER_WIDE_SUMMARIES if wide else _HOPPER_SUMMARIES
    if for_tiles.key_grads.hopper:
        return replace(settings, key_grads=for_tiles.key_grads)
    return settings
