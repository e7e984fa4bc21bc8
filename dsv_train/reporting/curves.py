"""Charts with one line for each run. The page names the runs, so no chart holds a user's text."""

import io
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from dsv_train.reporting.panels import Panel, data_uri
from dsv_train.reporting.runs import Run
from dsv_train.training.run.metric_rows import INITIAL_LOSS

Style = Callable[[Axes], None]
_MOST_MARKERS = 40
_NO_STEPS = "No step has been recorded yet."
_UNITS = (("Days", 86_400), ("Hours", 3600), ("Minutes", 60), ("Seconds", 1))


class Line(NamedTuple):
    run: Run
    x: np.ndarray
    y: np.ndarray


def new_chart() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.tick_params(labelsize=9)
    return figure, axes


def label_steps(axes: Axes) -> None:
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def as_svg(figure: Figure, dpi: int = 100) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=dpi, metadata={"Date": None})
    return data_uri(file.getvalue(), "image/svg+xml")


def loss_panels(runs: list[Run]) -> list[Panel]:
    window, panels = _window(runs), []
    longest = max(run.history.curves["seconds"].max(initial=0) for run in runs)
    unit, seconds = next((unit for unit in _UNITS if longest >= 3 * unit[1]), _UNITS[-1])
    means = f"Each point is the mean of about {window:,} steps." if window > 1 else ""
    clock = "The clock leaves out validation and restarts."
    for key, title, steps, caption, absent in (
        ("loss", "Training loss", window, means, _NO_STEPS),
        ("val_loss", "Held-out loss", 1, "At fixed noise and timesteps.", "No validation has run."),
    ):
        by_step = _lines(runs, key, steps)
        by_time = [Line(run, x / seconds, y) for run, x, y in _lines(runs, key, steps, "seconds")]
        panels += [
            _chart(f"{title} against steps", caption, absent, by_step, _log_if_wide),
            _chart(f"{title} against time", clock, absent, by_time, _log_if_wide, unit),
        ]
    return panels


def optimizer_panels(runs: list[Run]) -> list[Panel]:
    # Short windows, so that the end of the warm-up and a spike of the norm still show.
    rates, norms = (_lines(runs, key, math.ceil(_window(runs) / 8)) for key in ("lr", "grad_norm"))
    return [
        _chart("Learning rate", "", _NO_STEPS, rates, _from_zero),
        _chart("Gradient norm", "Before clipping.", _NO_STEPS, norms, _log_if_wide),
    ]


def sparsity_panels(runs: list[Run]) -> list[Panel]:
    skipped = _lines(runs, "sparsity", math.ceil(_window(runs) / 8))
    no_predictors = "Only attention=dsv and dsv_paper have predictors and a profile."
    return [
        _chart("Keys skipped", "The mean over all blocks.", _NO_STEPS, skipped, _share),
        _chart(
            "Loss gap",
            "Sparse over dense loss on the same clips, minus 1. Dashed: attention.tolerance.",
            "The loss guard measures it once a block is sparse.",
            _lines(runs, "loss_gap", 1),
            partial(_gap, max(run.history.last_step for run in runs)),
            dashed="tolerance",
        ),
        _chart(
            "Predictor loss",
            "The mean over the blocks. Dashed: attention.threshold.",
            no_predictors,
            _block_means(runs, "predictor_loss"),
            _log_if_wide,
            dashed="threshold",
        ),
        _chart(
            "Kept mass",
            "The attention that the budgets hold, or would hold in a block that is still dense.",
            no_predictors,
            _block_means(runs, "kept_mass"),
            _share,
        ),
    ]


def window_means(x: np.ndarray, y: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Of each `window` points in turn. Those whose y is NaN are left out."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    # Equal windows but for one point: a short last one would be noisy just where people look.
    bins = np.arange(len(x)) * max(1, len(x) // window) // max(1, len(x))
    sizes = np.bincount(bins)
    return np.bincount(bins, x) / sizes, np.bincount(bins, y) / sizes


def _window(runs: list[Run]) -> int:
    """The same for all runs. A longer run gets both smoother lines and more points."""
    return max(1, round(math.sqrt(max(run.history.last_step for run in runs)) / 2))


def _lines(runs: list[Run], y: str, window: int, x: str = "step") -> list[Line]:
    lines = []
    for run in runs:
        points = window_means(run.history.curves[x], run.history.curves[y], window)
        initial = run.history.measured(INITIAL_LOSS) if y == "val_loss" else np.empty(0)
        lines.append(Line(run, np.r_[0 * initial, points[0]], np.r_[initial, points[1]]))
    return [line for line in lines if len(line.x)]


def _block_means(runs: list[Run], key: str) -> list[Line]:
    tables = [(run, run.history.tables.get(key)) for run in runs]
    return [Line(run, table.steps, table.values.mean(1)) for run, table in tables if table]


def _chart(
    title: str,
    caption: str,
    absent: str,
    lines: list[Line],
    style: Style,
    time_unit: str | None = None,
    dashed: str | None = None,
) -> Panel:
    """dashed: the `attention` key whose value is drawn as a line for each run."""
    if not lines:
        return Panel(title, absent)
    figure, axes = new_chart()
    for run, x, y in lines:
        marker = "o" if len(x) <= _MOST_MARKERS else ""
        axes.plot(x, y, color=run.colour, linewidth=1.3, marker=marker, markersize=3)
        if dashed and run.config:
            limit = getattr(run.config.attention, dashed)
            axes.axhline(limit, color=run.colour, linestyle="--", linewidth=0.8)
    if time_unit:
        axes.set_xlabel(time_unit)
    else:
        label_steps(axes)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    style(axes)
    return Panel(title, caption, as_svg(figure))


def _log_if_wide(axes: Axes) -> None:
    """Or the first steps' high losses would flatten all the rest."""
    low, high = axes.dataLim.intervaly
    if 0 < 5 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _gap(last_step: int, axes: Axes) -> None:
    """Checks are rare, and the axes of a few would show neither their size nor their age."""
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set_xlim(0, 1.05 * last_step)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * round(share, 9):g}%")


def _from_zero(axes: Axes) -> None:
    axes.set_ylim(0, 1.05 * axes.dataLim.ymax or 1)
    axes.yaxis.set_major_formatter("{x:g}")


def _share(axes: Axes) -> None:
    axes.set_ylim(-0.02, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
