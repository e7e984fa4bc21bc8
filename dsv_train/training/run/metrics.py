"""Where a step's numbers go: metrics.jsonl, wandb, TensorBoard and the progress bar."""

import json
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from dsv_train.configs.schema import Config
from dsv_train.errors import writing_to
from dsv_train.training.run.metric_rows import INITIAL_LOSS, METRICS
from dsv_train.training.run.tensorboard_log import tensorboard_log
from dsv_train.training.run.wandb_log import wandb_log

logger = logging.getLogger(__name__)

Record = Callable[[dict[str, float]], None]
_SECONDS_BETWEEN_LINES = 10
_HEAD_KEY = re.compile(r"block_(\d+)/head_(\d+)/sparsity")


class Metrics(NamedTuple):
    record: Record
    sync: Callable[[], None]  # Puts all rows so far on the disk, or raises OSError.


@contextmanager
def open_metrics(config: Config, done: int, rank: int) -> Iterator[Metrics]:
    """For a run that has `done` steps behind it. Only the first rank writes anything."""
    if rank:
        yield Metrics(lambda row: None, lambda: None)
        return
    run_dir = Path(config.run.dir)
    with writing_to("run.dir", run_dir):
        file = (run_dir / METRICS).open("a+b", buffering=0)
        # An editor may have saved the last row without its line ending.
        if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")
    with (
        file,
        wandb_log(config) as to_wandb,
        tensorboard_log(config, done) as to_tensorboard,
        _progress(done, config.trainer.steps) as to_screen,
    ):
        rows = _Rows(file)

        def record(row: dict[str, float]) -> None:
            if row["step"]:  # Only the dashboards show the held-out loss before training as a step.
                rows.append(row)
                to_screen(row)
            numbers, heads = split_heads(row)
            numbers.pop(INITIAL_LOSS, None)
            to_tensorboard(numbers)
            to_wandb(numbers, heads)

        yield Metrics(record, rows.sync)


def as_json(row: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN. The step comes first, where a resume finds it without parsing the row."""
    return {"step": row["step"]} | {k: x if math.isfinite(x) else None for k, x in row.items()}


def split_heads(row: Mapping[str, Any]) -> tuple[dict[str, Any], np.ndarray | None]:
    """The row without its heads' sparsities, and those as [blocks, heads] if it has them."""
    if "block_0/head_0/sparsity" not in row:
        return dict(row), None
    rest, cells = {}, {}
    for key, value in row.items():
        if match := _HEAD_KEY.fullmatch(key):
            cells[int(match[1]), int(match[2])] = value
        else:
            rest[key] = value
    blocks, heads = zip(*cells, strict=True)
    table = np.full((max(blocks) + 1, max(heads) + 1), np.nan, np.float32)
    table[blocks, heads] = np.array(list(cells.values()), np.float32)
    return rest, table


class _Rows:
    """Rows that a full disk refuses are kept, and written once there is room."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._unwritten = bytearray()
        self._lock = threading.Lock()

    def append(self, row: dict[str, float]) -> None:
        with self._lock:
            was_written = not self._unwritten
            self._unwritten += json.dumps(as_json(row)).encode() + b"\n"
            try:
                self._flush()
            except OSError as error:
                if was_written:
                    logger.warning("%s cannot be written for now: %s.", METRICS, error)

    def sync(self) -> None:
        with self._lock:
            self._flush()
        os.fsync(self._file.fileno())

    def _flush(self) -> None:
        while self._unwritten:
            del self._unwritten[: self._file.write(bytes(self._unwritten))]


@contextmanager
def _progress(done: int, steps: int) -> Iterator[Record]:
    """A bar on a terminal. In a log file, the same bar as a line now and then."""
    start, last_line = time.monotonic(), -math.inf
    ours = logging.getLogger("dsv_train")
    with (
        tqdm(initial=done, total=steps, unit="step", disable=not sys.stderr.isatty()) as bar,
        # Older tqdm adds a handler where there was none, and the root's would repeat each line.
        logging_redirect_tqdm([ours if ours.handlers else logging.root]),
    ):

        def show(row: dict[str, float]) -> None:
            nonlocal last_line
            figures = f"loss {row['loss']:.4f}, sparsity {row['sparsity']:.0%}"
            figures += f", mfu {row['mfu']:.0%}" if "mfu" in row else ""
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
