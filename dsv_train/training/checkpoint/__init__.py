"""Saving and loading checkpoints. docs/checkpoints.md describes the format."""

from dsv_train.training.checkpoint.folders import list_checkpoints
from dsv_train.training.checkpoint.saver import Saver
from dsv_train.training.checkpoint.snapshot import take_snapshot
from dsv_train.training.checkpoint.stored import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "Saver", "list_checkpoints", "open_checkpoint", "take_snapshot"]
