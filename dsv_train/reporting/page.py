"""Put the page together."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import torch
from jinja2 import Environment, StrictUndefined
from torch.distributed.checkpoint import CheckpointException

from dsv_train import __version__
from dsv_train.configs.command_configs import ReportConfig
from dsv_train.errors import UserError
from dsv_train.reporting.curves import loss_panels, optimizer_panels, sparsity_panels
from dsv_train.reporting.heat_maps import heat_map_panels
from dsv_train.reporting.overlays import overlay_panels
from dsv_train.reporting.overview import differences, summary
from dsv_train.reporting.panels import Panel
from dsv_train.reporting.query import view_query
from dsv_train.reporting.runs import Run
from dsv_train.reporting.samples import sample_panels, validation_panels
from dsv_train.reporting.template import PAGE
from dsv_train.training.run.phases import phase

logger = logging.getLogger(__name__)

_OVERLAYS = (
    "A head's upper row is its true attention over all keys, on a log scale from black, at half an "
    "even share, to yellow. In its lower row, the keys that the query's group keeps are lit."
)


class Section(NamedTuple):
    title: str
    kind: str  # The panels' CSS class, or "table" for the summary.
    columns: list[tuple[Run | None, list[Panel]]]  # None: panels that all runs share.
    text: str = ""


def render(runs: list[Run], config: ReportConfig) -> str:
    def each(panels: Callable[[Run], list[Panel]]) -> list[tuple[Run | None, list[Panel]]]:
        return [(run, panels(run)) for run in runs]

    sections = [
        Section("Videos during training", "videos", each(validation_panels)),
        Section("Samples", "videos", each(sample_panels)),
        Section("Summary", "table", []),
        Section("Loss", "charts", [(None, loss_panels(runs))]),
        Section("Optimiser", "charts", [(None, optimizer_panels(runs))]),
        Section("Sparsity", "charts", [(None, sparsity_panels(runs))]),
        Section("Blocks and heads", "charts", each(heat_map_panels)),
        Section("Where a query looks", "strips", each(partial(_query_panels, config)), _OVERLAYS),
    ]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(PAGE).render(
        runs=runs,
        summary=summary(runs),
        differences=differences(runs),
        sections=sections,
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )


def _query_panels(config: ReportConfig, run: Run) -> list[Panel]:
    if not config.query:
        return [Panel("", "Left out by report.query=[].")]
    try:
        with phase(f"Running the model of {run.name} to show where a query looks"):
            return overlay_panels(view_query(run.folder, config))
    except UserError as error:
        cause = str(error)
    except torch.OutOfMemoryError:
        cause = "The model does not fit in the GPU's free memory."
    except (OSError, CheckpointException):
        # A run that goes on deletes its older checkpoints.
        cause = "The checkpoint or the cache could not be read to its end. Try again."
    logger.warning("%s: no query is shown. %s", run.name, cause)
    return [Panel("", cause)]
