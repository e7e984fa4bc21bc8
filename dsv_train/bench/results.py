"""The benchmark's figures as JSON, a table and a plot."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

from dsv_train import storage

TITLES = {
    "attention": "Attention, forward and backward, on random selections",
    "trained": "Attention, forward and backward, on a trained run's selections",
    "step": "Whole training step",
    "auto": "Whole training step with attention.dispatch=auto",
    "sample": "One pass of the sampler",
}
PLAIN = "plain"  # A dense step without fp8 and without trainer.recompute=auto.
_NAMES = {
    PLAIN: "dense, plain",
    "cudnn": "dense, cuDNN",
    "flash": "dense, FlashAttention-2",
    "flash4": "dense, FlashAttention-4",
    "cudnn_sparse": "cuDNN front end, same mask",
    "flash4_sparse": "FlashAttention-4, same mask",
    "flex": "FlexAttention, same mask",
    "flex_128": "FlexAttention, 128x128 tiles",
    "dsv": "DSV",
    "dsv_whole": "DSV with its selection",
    "selection": "DSV's selection alone",
}
_DENSE = ("cudnn", "flash", "flash4", "dense")


@dataclass(frozen=True)
class Result:
    part: str
    tokens: int
    density: float  # As asked for.
    name: str
    ms: float
    kept: float  # The share of keys really computed.
    forward_ms: float | None = None
    memory_gb: float | None = None
    observing_ms: float = 0.0  # Of `ms`: predictor training and profiling, spread over all steps.
    recompute: str | None = None  # What the blocks of a step recomputed.

    @property
    def case(self) -> tuple[str, int, float]:
        return self.part, self.tokens, self.density


def speedups(results: list[Result], over: tuple[str, ...] = _DENSE) -> list[float | None]:
    """For each result, over the fastest of its case that has one of these names."""
    dense: dict[tuple[str, int, float], float] = {}
    for result in results:
        if result.name in over:
            dense[result.case] = min(result.ms, dense.get(result.case, result.ms))
    return [
        dense[r.case] / r.ms if r.case in dense and r.name != "selection" else None for r in results
    ]


def write_report(folder: Path, setup: dict[str, str], results: list[Result]) -> None:
    """bench.json, bench.md and bench.png."""
    rows = [
        asdict(result) | {"speedup": speedup, "speedup_over_plain": over_plain}
        for result, speedup, over_plain in _with_speedups(results)
    ]
    with storage.staged(folder) as draft:
        (draft / "bench.json").write_text(json.dumps({"setup": setup, "results": rows}, indent=1))
        (draft / "bench.md").write_text(table(setup, results))
        _plot(draft / "bench.png", setup, results)
        storage.move_in(draft)


def table(setup: dict[str, str], results: list[Result]) -> str:
    lines = [f"- {key}: {value}" for key, value in setup.items()]
    for part, rows in groupby(_with_speedups(results), key=lambda row: row[0].part):
        has_plain = any(r.name == PLAIN and r.part == part for r in results)
        is_step = part in ("step", "auto")
        extra = "Observing | Peak GB" if is_step else "Forward ms"
        extra += " | Over plain | Recompute" * has_plain
        head = f"| Tokens | Attention | Keys | ms | Over dense | {extra} |"
        lines += ["", f"## {TITLES[part]}", "", head, "|---" * (head.count("|") - 1) + "|"]
        for r, speedup, over_plain in rows:
            cells = [f"{r.tokens:,}", _label(r, setup), f"{r.kept:.1%}", f"{r.ms:.2f}"]
            cells.append(f"{speedup:.2f}x" if speedup else "")
            if is_step:
                cells.append(f"{r.observing_ms / r.ms:.1%}" if r.observing_ms else "")
                cells.append(f"{r.memory_gb:.1f}" if r.memory_gb else "")
            else:
                cells.append(f"{r.forward_ms:.2f}")
            if has_plain:
                cells += [f"{over_plain:.2f}x" if over_plain else "", r.recompute or ""]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _with_speedups(results: list[Result]) -> Iterator[tuple[Result, float | None, float | None]]:
    return zip(results, speedups(results), speedups(results, (PLAIN,)), strict=True)


def _label(result: Result, setup: dict[str, str]) -> str:
    if result.name == "flash" and setup["device"] == "CPU":
        return "dense"
    if result.name == "dsv" and result.part in ("attention", "trained"):
        return "DSV kernels"
    return _NAMES.get(result.name, result.name)


def _plot(path: Path, setup: dict[str, str], results: list[Result]) -> None:
    from matplotlib.figure import Figure

    shown = [(r, s) for r, s in zip(results, speedups(results), strict=True) if s is not None]
    parts = list(dict.fromkeys(r.part for r, _ in shown))
    figure = Figure(figsize=(8, 1 + 3 * len(parts)), layout="constrained")
    figure.suptitle(f"{setup['device']}; {setup['model']}", fontsize=10)
    for row, part in enumerate(parts):
        axes = figure.add_subplot(len(parts), 1, row + 1)
        mine = [(r, speedup) for r, speedup in shown if r.part == part]
        cases = list(dict.fromkeys(r.case for r, _ in mine))
        labels = list(dict.fromkeys(_label(r, setup) for r, _ in mine))
        width = 0.8 / len(labels)
        for index, label in enumerate(labels):
            offset = (index + 0.5) * width - 0.4
            bars = {cases.index(r.case) + offset: s for r, s in mine if _label(r, setup) == label}
            drawn = axes.bar(list(bars), list(bars.values()), width, label=label)
            axes.bar_label(drawn, fmt="%.2f", fontsize=7)
        axes.set_xticks(range(len(cases)), [f"{n:,} tokens\n{d:.0%} of keys" for _, n, d in cases])
        axes.tick_params(labelsize=8)
        axes.margins(y=0.12)
        axes.set_ylabel("Speed over the fastest dense")
        axes.set_title(TITLES[part], fontsize=10)
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=130)
