"""Saving and loading checkpoints. docs/checkpoints.md describes the format."""

from dsv_train.training.checkpoint.folders import list_checkpoints
from dsv_train.training.checkpoint.loading import load_checkpoint
from dsv_train.training.checkpoint.saver import Saver
from dsv_train.training.checkpoint.snapshot import Snapshot, describe_data, take_snapshot
from dsv_train.training.checkpoint.stored import Checkpoint, DamagedCheckpoint, open_checkpoint

__all__ = [
    "Checkpoint",
    "DamagedCheckpoint",
    "Saver",
    "Snapshot",
    "describe_data",
    "list_checkpoints",
    "load_checkpoint",
    "open_checkpoint",
    "take_snapshot",
]
