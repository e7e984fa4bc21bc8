"""An export on the disk, read as a checkpoint is for sampling."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from dsv_train.configs.schema import Config
from dsv_train.errors import UserError, check_version
from dsv_train.library.predictor_file import PREDICTOR_FILE, PredictorFile
from dsv_train.models import dit
from dsv_train.models.lora import LORA_WEIGHTS, stored_name
from dsv_train.models.lora_update import LoraUpdate
from dsv_train.models.model_config import EXPERT_PARTS
from dsv_train.models.pretrained import EXPORT_MANIFEST as MANIFEST
from dsv_train.models.weight_files import WeightFiles
from dsv_train.parallel.fsdp import fill
from dsv_train.training.checkpoint.stored import saved_config, sha256

FORMAT_VERSION = 2
_KEYS = ("step", "weights", "config", "data", "blocks", "guard", "files")


def exports_in(folder: Path) -> list[Path]:
    """The folder itself, or the experts' exports in it, each under its name in the pipeline."""
    places = folder, *(folder / part for part in EXPERT_PARTS.values())
    return [place for place in places if (place / MANIFEST).exists()]


class Export:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.state: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
            version = int(self.state["format_version"])
            if version <= FORMAT_VERSION and not all(key in self.state for key in _KEYS):
                raise KeyError
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path / MANIFEST} is damaged. Export again, to a new folder."
            ) from error
        check_version(path, version, FORMAT_VERSION)
        self.step: int = self.state["step"]
        self.data: dict[str, Any] = self.state["data"]
        self.parts: list[str] = [self.state["weights"]]
        self.origin: str | None = self.state.get("origin")

    @property
    def config(self) -> Config:
        """A whole pretrained model is its own model.pretrained."""
        config = saved_config(self.state["config"])
        if config.model.kind == "dit" or config.model.lora_rank:
            return config
        return replace(config, model=replace(config.model, pretrained=str(self.path)))

    def checksums(self, *_parts: str) -> list[str]:
        """Of the files as they are now, since the user may have replaced the weights."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(sha256, sorted(self.path.glob("*.safetensors"))))

    def load(self, _part: str, targets: Mapping[str, Tensor]) -> None:
        """Fill the weights that were trained, however they are sharded."""
        model = self.config.model
        if model.pretrained and not model.lora_rank:
            return  # They were read as the model was built.
        files = WeightFiles(self.path, LORA_WEIGHTS if model.lora_rank else dit.WEIGHTS)
        targets = {stored_name(name): x for name, x in targets.items()}
        if misfit := files.misfit(targets):
            raise UserError(f"{self.path} does not fit its own {MANIFEST}: {misfit}. Export again.")
        for name, target in targets.items():
            fill(target, files.read(name).to(target.device, target.dtype))

    def fixed_update(self) -> LoraUpdate:
        """The layers of its LoRA that the run did not train."""
        if not (names := self.state.get("fixed")):
            return LoraUpdate()
        files = WeightFiles(self.path, LORA_WEIGHTS)
        return LoraUpdate.from_tensors({name: files.read(name) for name in names})

    def projections(self) -> Tensor:
        predictors = PredictorFile.read(self.path)
        if sha256(self.path / PREDICTOR_FILE) != self.state.get("predictors_sha256"):
            raise UserError(
                f"{self.path / PREDICTOR_FILE} was made for another model, or has been altered. "
                "Put back the one that was exported with these weights, or set attention=dense."
            )
        return predictors.projections
