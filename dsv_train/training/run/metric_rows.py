"""Reads metrics.jsonl, also after an editor or a JSON tool has saved it again."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsv_train import storage
from dsv_train.data.cache.shards import digest

METRICS = "metrics.jsonl"
# Finds a whole row's step without parsing the row, which takes seconds for a long run.
_ROW = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{[^\0]*?"step"\s*:\s*(\d+)[^\0]*\}\s*')
INITIAL_LOSS = "initial_val_loss"  # The held-out loss before step 1, in the row of that step.
ORIGIN_KEYS = ("loss", "grad_norm", "lr")


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows, one at a time: a run may be writing the last, and the file may be huge."""
    for _, _, line in _lines(path):
        with suppress(ValueError):
            if "step" in (row := json.loads(line)):
                yield row


def end_of_row(path: Path, step: int) -> int:
    """The offset at which the rows of steps 1 to `step` end."""
    return max((end for number, end, _ in _lines(path) if 0 < number <= step), default=0)


def copy_rows(source: Path, target: Path, steps: int) -> None:
    """Begin a run's metrics with those of the run that it branches from, if they still exist."""
    with suppress(FileNotFoundError), source.open("rb") as original:
        storage.replace_file(target, original.read(end_of_row(source, steps)))


def origin_of_row(row: Mapping[str, Any]) -> str:
    """Identifies a step of one training history, as `STEP:DIGEST`.

    It stays valid when the run is moved or its checkpoints are deleted, and not when the step is
    trained again with another result.
    """
    figures = (float("nan" if row.get(key) is None else row[key]) for key in ORIGIN_KEYS)
    return f"{int(row['step'])}:{digest(*(f'{x:.6e}' for x in figures))[:16]}"


def origin_of_start(seed: int, initial_loss: float | None) -> str:
    """As `origin_of_row`, for step 0, which has no row."""
    return f"0:{digest(seed, initial_loss and f'{initial_loss:.6e}')[:16]}"


def origin_of_step(path: Path, step: int) -> str | None:
    lines = (line for number, _, line in _lines(path) if number == step)
    with suppress(StopIteration, ValueError):
        return origin_of_row(json.loads(next(lines)))
    return None


def _lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Each whole row's step, the offset at which it ends, and its text."""
    end = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            end += len(line)
            if match := _ROW.fullmatch(line):
                yield int(match[1]), end, line
