"""Checkpoints: torch's distributed checkpoint for the tensors, and JSON for the rest."""

import json
import re
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from dsv_train.errors import UserError
from dsv_train.training.trainer import Trainer

FORMAT_VERSION = 1

warnings.filterwarnings("ignore", message="torch.distributed is .*single process")


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = (run_dir / "checkpoints").glob("step_*")
    return sorted(path for path in folders if re.fullmatch(r"step_\d{8}", path.name))


def save_checkpoint(trainer: Trainer, run_dir: Path) -> Path:
    world = trainer.mesh.world
    path = run_dir / "checkpoints" / f"step_{trainer.step:08d}"
    draft = run_dir / "checkpoint.partial"
    if world.rank == 0:
        shutil.rmtree(draft, ignore_errors=True)
    world.barrier()
    dcp.save(_tensors(trainer), checkpoint_id=draft)
    if world.rank == 0:
        state = {
            "format_version": FORMAT_VERSION,
            "step": trainer.step,
            "position": trainer.position,
            "config": asdict(trainer.config),
            "blocks": trainer.attention.stages.to_json(),
        }
        (draft / "state.json").write_text(json.dumps(state))
        path.parent.mkdir(exist_ok=True)
        draft.rename(path)
        for old in list_checkpoints(run_dir)[: -trainer.config.checkpoint.keep]:
            shutil.rmtree(old)
    world.barrier()
    return path


def load_checkpoint(trainer: Trainer, path: Path) -> None:
    state = json.loads((path / "state.json").read_text())
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {state['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade dsv_train."
        )
    dcp.load(_tensors(trainer), checkpoint_id=path)
    trainer.step, trainer.position = state["step"], state["position"]
    trainer.attention.stages.load_json(state["blocks"])
    if trainer.attention.observer is not None:
        trainer.attention.observer.refresh()


def _tensors(trainer: Trainer) -> dict[str, Tensor]:
    """The live tensors, by their names in a checkpoint."""
    tensors = {}
    for name, parameter in trainer.model.named_parameters():
        tensors[f"model/{name}"] = parameter.detach()
        for key, moment in trainer.optimizer.state[parameter].items():
            tensors[f"optimizer/{name}/{key}"] = moment
    if trainer.average is not None:
        tensors |= {f"ema/{name}": weight for name, weight in trainer.average.weights.items()}
    if trainer.attention.observer is not None:
        predictors = trainer.attention.observer.predictors.tensors()
        tensors |= {f"predictors/{name}": tensor for name, tensor in predictors.items()}
    return tensors
