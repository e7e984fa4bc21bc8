"""The file of an export that holds its predictors and budgets. docs/library.md has the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dsv_train.errors import UserError, check_version
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import HARM_DENSITIES, KNEES, best_knees, share_density

PREDICTOR_FILE = "dsv_predictors.safetensors"
FORMAT_VERSION = 2
_VERSION_1_KEYS = ("group_size", "tile_size", "probes", "keep_own", "near_density", "rank")
# The later keys, each with what version 1 means by its absence.
_LATER_KEYS = {
    **{"summaries": False, "guard_budgets": "equal", "predictor_objective": "cosine"},
    **dict.fromkeys(("density", "min_density", "max_density")),
}
_SELECTION_KEYS = (*_VERSION_1_KEYS, *_LATER_KEYS)
_TENSORS = ("projections", "densities", "ready", "signatures", "harms")


@dataclass(frozen=True)
class PredictorFile:
    model: dict[str, Any]  # Its class and its shape.
    selection: AttentionConfig  # Only its `_SELECTION_KEYS` are kept.
    projections: Tensor  # [L, 2, H, D, R], as `Predictors.projections` gives them.
    densities: Tensor  # float64 [L, H]. All 1 in a dense block.
    ready: Tensor  # Bool [L]: whose predictor is good enough to select with.
    signatures: Tensor  # [N, L, 16, 16], of the weights that they suit.
    harms: Tensor  # float64 [L, H, knees, J], from which knees and other budgets follow.

    def budgets(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Each head's density and knee [L, H], as the trainer would give them at this length."""
        mean, harms, densities = self.selection.density, self.harms.numpy(), self.densities.numpy()
        if mean is not None:
            densities = share_density(self.selection, mean, harms, tokens)
        return densities, best_knees(harms, densities)

    def write(self, folder: Path) -> None:
        selection = {key: getattr(self.selection, key) for key in _SELECTION_KEYS}
        header = {"format_version": FORMAT_VERSION, "model": self.model, "selection": selection}
        tensors = {name: getattr(self, name).contiguous() for name in _TENSORS}
        save_file(tensors, folder / PREDICTOR_FILE, {"dsv": json.dumps(header)})

    @classmethod
    def read(cls, folder: Path) -> "PredictorFile":
        path = folder / PREDICTOR_FILE
        if not path.is_file():
            raise UserError(
                f"{folder} holds no {PREDICTOR_FILE}. Name a folder that `dsv export` wrote from a "
                "run with attention=dsv."
            )
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["dsv"])
                check_version(path, version := header["format_version"], FORMAT_VERSION)
                saved = _LATER_KEYS | header["selection"]
                keys = {key: saved[key] for key in _SELECTION_KEYS}
                tensors = [file.get_tensor(name).clone() for name in _TENSORS[:-1]]
                unmeasured = torch.zeros(*tensors[1].shape, len(KNEES), len(HARM_DENSITIES))
                tensors.append(file.get_tensor("harms").clone() if version > 1 else unmeasured)
                return cls(header["model"], AttentionConfig(**keys), *tensors)
        except UserError:
            raise
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Copy or export it again.") from error
