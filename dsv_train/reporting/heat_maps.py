"""One run's blocks and heads over time."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dsv_train.reporting.curves import as_svg, label_steps, new_chart
from dsv_train.reporting.history import Table
from dsv_train.reporting.panels import Panel
from dsv_train.reporting.runs import Run

_INCHES_OF_CELLS = 2.2  # The least height that the axes of a chart have.


def heat_map_panels(run: Run) -> list[Panel]:
    tables = run.history.tables
    if "sparsity" not in tables:
        return [Panel("", "No step has been recorded yet.")]
    if run.config and run.config.attention.kind == "dense" and "heads" not in tables:
        return [Panel("", "With attention=dense, every head reads all keys.")]
    over_time = partial(_over_time, last_step=run.history.last_step)
    panels = [Panel("Keys skipped, by block", source=over_time(tables["sparsity"]))]
    if heads := tables.get("heads"):
        panels += [
            Panel(
                "Keys skipped, by head",
                "Each block's heads lie one below another.",
                over_time(heads),
            ),
            Panel(f"Keys skipped at step {heads.steps[-1]:,}", source=_latest(heads)),
        ]
    elif "kept_mass" in tables:
        panels.append(Panel("Keys skipped, by head", "Due every attention.observe_every steps."))
    else:
        panels.append(Panel("", "Without predictors, all heads of a block keep as many keys."))
    if mass := tables.get("kept_mass"):
        panels.append(Panel("Kept mass, by block", source=over_time(mass)))
    if (losses := tables.get("predictor_loss")) and (losses.values > 0).any():
        panels.append(Panel("Predictor loss, by block", source=over_time(losses, shares=False)))
    return panels


def _over_time(table: Table, last_step: int, shares: bool = True) -> str:
    figure, axes = new_chart()
    steps, blocks = table.steps, table.values.shape[1]
    cells = table.values.reshape(len(steps), -1).T
    # A figure holds from its own step until the next one's.
    columns = np.r_[steps, last_step + 1]
    rows = np.linspace(-0.5, blocks - 0.5, len(cells) + 1)
    _fill(figure, axes, columns, rows, cells, shares)
    label_steps(axes)
    axes.set_xlim(left=0)
    # So that each head gets a row of pixels.
    return as_svg(figure, dpi=max(200, int(len(cells) / _INCHES_OF_CELLS)))


def _latest(heads: Table) -> str:
    figure, axes = new_chart()
    cells = heads.values[-1]
    rows, columns = (np.arange(size + 1) - 0.5 for size in cells.shape)
    _fill(figure, axes, columns, rows, cells, shares=True)
    axes.set_xlabel("Head")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return as_svg(figure, dpi=200)


def _fill(
    figure: Figure, axes: Axes, x: np.ndarray, y: np.ndarray, cells: np.ndarray, shares: bool
) -> None:
    """x, y: the cells' edges. Shares have one scale in all runs, so that they can be compared."""
    norm, colours = (Normalize(0, 1), "viridis") if shares else (LogNorm(), "magma")
    mesh = axes.pcolormesh(x, y, cells, norm=norm, cmap=colours, rasterized=True)
    axes.invert_yaxis()
    axes.set_ylabel("Block")
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    bar = figure.colorbar(mesh, format=PercentFormatter(1) if shares else "{x:.2g}")
    bar.ax.tick_params(labelsize=9)
    if not shares:
        bar.set_ticks(np.geomspace(*mesh.get_clim(), 5).tolist())
        bar.minorticks_off()
