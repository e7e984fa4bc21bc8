"""The tables that sum up the runs: their last figures, their scores and their settings."""

import json
import logging
from datetime import timedelta
from operator import attrgetter
from typing import Any

import numpy as np

from dsv_train.configs.schema import Config
from dsv_train.reporting.files import SCORES
from dsv_train.reporting.runs import Run
from dsv_train.sampling.ownership import UNRECORDED
from dsv_train.training.run.resume_checks import config_changes

logger = logging.getLogger(__name__)

_RECENT_STEPS = 50
_NOTHING = "\N{EN DASH}"
_SETTINGS = (
    *("run.seed", "model.", "attention.", "data.", "trainer."),
    *("optimizer.", "objective.", "parallel.", "checkpoint.start_from"),
)
_DISTANCE = "{value:,.2f} ({samples:,} samples, {real_clips:,} real clips, {size})"
# The model is in the heading, so that figures from different models never share a row.
_ROWS = {
    "fvd": ("FVD", _DISTANCE),
    "frechet_distance": ("Fréchet distance on {model}", _DISTANCE),
    "clip_score": ("CLIP score on {model}", "{value:.2f} ({samples:,} samples)"),
}


def summary(runs: list[Run]) -> dict[str, list[str]]:
    """Each row's cells, by its heading."""
    columns = [_figures(run) | _scores(run) for run in runs]
    headings = [heading for column in columns for heading in column]
    return {heading: [column.get(heading, _NOTHING) for column in columns] for heading in headings}


def differences(runs: list[Run]) -> dict[str, list[str]]:
    """The training settings on which the runs disagree."""
    known = [run.config for run in runs if run.config]
    changed = {change.key for config in known for change in config_changes(known[0], config)}

    def value(config: Config | None, key: str) -> str:
        setting = attrgetter(key)(config) if config else _NOTHING
        return "null" if setting is None else str(setting)

    keys = sorted(key for key in changed - {"data.cache"} if key.startswith(_SETTINGS))
    return {key: [value(run.config, key) for run in runs] for key in keys}


def _figures(run: Run) -> dict[str, str]:
    config, history = run.config, run.history

    def last(key: str, form: str, steps: int = 1) -> str:
        values = history.measured(key)[-steps:]
        average = np.median if key != "loss" else np.mean  # Some steps compile.
        return format(average(values), form) if len(values) else _NOTHING

    def dated(key: str, form: str) -> str:
        steps = history.curves["step"][np.isfinite(history.curves[key])]
        return f"{last(key, form)} at step {steps[-1]:,.0f}" if len(steps) else _NOTHING

    model = config.model if config else None
    seconds = history.curves["seconds"].max(initial=0)
    return {
        "Attention": config.attention.kind if config else "no readable config.yaml",
        "Model": f"{model.blocks} blocks, {model.heads} heads of {model.head_size}"
        if model
        else _NOTHING,
        "Steps": f"{history.last_step:,}" + (f" of {config.trainer.steps:,}" if config else ""),
        "Time in steps": str(timedelta(seconds=round(seconds))),
        f"Seconds a step, median of the last {_RECENT_STEPS}": last(
            "step_seconds", ".3g", _RECENT_STEPS
        ),
        f"Training loss, mean of the last {_RECENT_STEPS}": last("loss", ".4f", _RECENT_STEPS),
        "Latest held-out loss": dated("val_loss", ".4f"),
        "Latest loss gap": dated("loss_gap", "+.2%"),
        "Speed-up from sparsity, estimated": last("speedup", ".2f", _RECENT_STEPS),
        "Model FLOPs utilisation": last("mfu", ".1%", _RECENT_STEPS),
        "Keys skipped": last("sparsity", ".1%"),
        "Sparse blocks": last("sparse_blocks", ".0f"),
    }


def _scores(run: Run) -> dict[str, str]:
    """What `dsv evaluate` left in the run's folder."""
    path = run.folder / SCORES
    try:
        scores = json.loads(path.read_bytes())
        note = _note(run, scores)
        return {
            heading.format_map(scores[key]): (
                "Scored on videos that are not this run's"
                if note is None
                else f"{cell.format_map(scores[key])}, {note}"
            )
            for key, (heading, cell) in _ROWS.items()
            if key in scores
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        logger.warning("%s cannot be read, and is left out. `dsv evaluate` writes it anew.", path)
        return {}


def _note(run: Run, scores: dict[str, Any]) -> str | None:
    """Where the scored videos come from. None if any are not from this run's weights."""
    origins = scores.get("origins", [UNRECORDED])
    steps = [run.history.step_of(origin) for origin in origins if origin != UNRECORDED]
    own = sorted(step for step in steps if step is not None)
    if len(own) < len(steps):
        return None
    if UNRECORDED in origins:
        return "origin not recorded"
    return f"at step {' and '.join(f'{step:,}' for step in own)}"
