"""The runs of a report, each with its config and metrics."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from dsv_train.configs.load import read_config
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.reporting.history import History, read_history
from dsv_train.training.run.metric_rows import METRICS

logger = logging.getLogger(__name__)

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#000000", "#7b3294", "#8c510a", "#999999"),
)


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    colour: str
    config: Config | None  # None if its config.yaml cannot be read.
    history: History


def read_runs(folders: list[Path], key: str) -> list[Run]:
    """key: the config key that named the folders."""
    for folder in folders:
        if not any((folder / name).is_file() for name in (METRICS, "config.yaml")):
            raise UserError(
                f"{key} names {folder}, which has neither {METRICS} nor config.yaml. "
                "Name a folder that `dsv train` wrote."
            )
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths])
    runs = []
    for number, (folder, path) in enumerate(zip(folders, paths, strict=True)):
        try:
            history = read_history(folder / METRICS)
        except OSError as error:
            raise UserError(
                f"{key}: {folder / METRICS} cannot be read: {error.strerror}. Check its owner."
            ) from error
        name, colour = str(path.relative_to(shared)), _COLOURS[number % len(_COLOURS)]
        runs.append(Run(folder, name, colour, _saved_config(folder), history))
    return runs


def _saved_config(folder: Path) -> Config | None:
    try:
        return read_config(folder / "config.yaml")
    except UserError as error:
        logger.warning("%s Its settings are left out.", error)
        return None
