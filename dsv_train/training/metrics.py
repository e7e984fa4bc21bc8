"""Where a step's numbers go: metrics.jsonl, wandb and the progress bar."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from dsv_train.configs.schema import Config
from dsv_train.training.wandb_log import wandb_log

logger = logging.getLogger(__name__)

Record = Callable[[dict[str, float]], None]
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def open_metrics(config: Config, done: int) -> Iterator[Record]:
    """For a run that has `done` steps behind it. Only the first rank opens them."""
    with (
        _jsonl(Path(config.run.dir) / "metrics.jsonl", done) as to_file,
        wandb_log(config) as to_wandb,
        _progress(done, config.trainer.steps) as to_screen,
    ):

        def record(row: dict[str, float]) -> None:
            to_file(row)
            to_wandb(row)
            to_screen(row)

        yield record


@contextmanager
def _jsonl(path: Path, done: int) -> Iterator[Record]:
    with path.open("a+b") as file:
        # Rows past the checkpoint are about to be made again.
        file.seek(0)
        end = 0
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > done:
                break
            end += len(line)
        file.truncate(end)

        def write(row: dict[str, float]) -> None:
            # JSON has no NaN.
            valid = {key: value if math.isfinite(value) else None for key, value in row.items()}
            file.write(json.dumps(valid).encode() + b"\n")
            file.flush()

        yield write


@contextmanager
def _progress(done: int, steps: int) -> Iterator[Record]:
    """A bar on a terminal. In a log file, the same bar as a line now and then."""
    start, last_line = time.monotonic(), -math.inf
    with (
        tqdm(initial=done, total=steps, unit="step", disable=not sys.stderr.isatty()) as bar,
        logging_redirect_tqdm([logging.getLogger("dsv_train")]),
    ):

        def show(row: dict[str, float]) -> None:
            nonlocal last_line
            figures = f"loss {row['loss']:.4f}, sparsity {row['sparsity']:.0%}"
            bar.set_postfix_str(figures, refresh=False)
            bar.update()
            now, step = time.monotonic(), int(row["step"])
            if bar.disable and (now - last_line >= _SECONDS_BETWEEN_LINES or step == steps):
                last_line = now
                meter = tqdm.format_meter(
                    step, steps, now - start, unit="step", postfix=figures, initial=done, ascii=True
                )
                logger.info("%s", meter)

        yield show
