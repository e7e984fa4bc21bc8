"""`dsv export`: a checkpoint in, safetensors for diffusers, ComfyUI or `from_pretrained` out."""

import logging
from contextlib import ExitStack
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from dsv_train.configs.schema import Config
from dsv_train.errors import UserError, writing_to
from dsv_train.exporting.comfyui import write_comfyui
from dsv_train.exporting.export_folder import check_replaceable, write_export
from dsv_train.exporting.weights import ExportedWeights
from dsv_train.training.checkpoint import Checkpoint
from dsv_train.training.saved_model import open_saved

logger = logging.getLogger(__name__)


def run(config: Config) -> None:
    run_dir = Path(config.run.dir)
    folder = Path(config.export.dir or run_dir / "export").expanduser()
    if config.export.format == "diffusers":
        check_replaceable(folder)
    while True:
        with ExitStack() as holds:
            checkpoint = open_saved(run_dir, f"run.dir={run_dir} has no model to export.", holds)
            _check_trained(checkpoint)
            try:
                place = _write(checkpoint, config, folder)
                break
            except (Exception, CheckpointException):
                # On a file system without locks, a live run deletes even a checkpoint that is held.
                if checkpoint.path.exists():
                    raise
        logger.info("%s was deleted during the export. Taking the newest one.", checkpoint.path)
    logger.info("Exported %s to %s.", checkpoint.path, place)
    if not checkpoint.has_trained_weights:
        logger.warning(
            "No weight was trained: step %d is in the frozen warm-up. The export holds the "
            "unchanged model, and the predictors that were trained for it.",
            checkpoint.step,
        )


def _write(checkpoint: Checkpoint, config: Config, folder: Path) -> Path:
    write = write_comfyui if config.export.format == "comfyui" else write_export
    with writing_to("export.dir", folder, also=SafetensorError):
        return write(ExportedWeights(checkpoint, config), folder)


def _check_trained(checkpoint: Checkpoint) -> None:
    if checkpoint.config.model.lora_rank and not checkpoint.has_trained_weights:
        raise UserError(
            f"{checkpoint.path} is in the frozen warm-up, so no weight was trained and its LoRA "
            f"is all zeros. Train past step {checkpoint.config.attention.warmup_steps}, and export "
            "again."
        )
