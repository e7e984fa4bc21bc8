"""Moves the files of steps that a launch repeats to `earlier/`, since it may not reproduce them."""

import logging
import re
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from dsv_train import storage
from dsv_train.training.checkpoint.retention import ADAPTERS
from dsv_train.training.run.metric_rows import METRICS, end_of_row

logger = logging.getLogger(__name__)

EARLIER = "earlier"


def keep_earlier(run_dir: Path, done: int, replaced: Iterable[str]) -> None:
    """Leave in the run's folder only the metrics, videos and adapters of its first `done` steps.

    replaced: the names of other files that this launch writes anew.
    """
    metrics = run_dir / METRICS
    end = end_of_row(metrics, done)
    has_later_rows = metrics.exists() and metrics.stat().st_size > end
    paths = [path for name in replaced if (path := run_dir / name).exists()]
    for path in (*run_dir.glob("validation/step_*"), *run_dir.glob(f"{ADAPTERS}/step_*")):
        # A run that has done no step also samples those of step 0 again.
        if re.fullmatch(r"step_\d{8}", path.name) and (not done or int(path.name[5:]) > done):
            paths.append(path)
    if not paths and not has_later_rows:
        return
    folder = next(p for n in count(1) if not (p := run_dir / EARLIER / f"{n:04d}").exists())
    folder.mkdir(parents=True)
    if has_later_rows:
        with metrics.open("r+b") as rows:
            rows.seek(end)
            with storage.atomic(folder / METRICS) as partial, partial.open("wb") as copy:
                shutil.copyfileobj(rows, copy)
            storage.sync(folder)
            rows.truncate(end)
    for path in paths:
        target = folder / path.relative_to(run_dir)
        target.parent.mkdir(exist_ok=True)
        shutil.move(path, target)
    if done:
        logger.info("What an earlier launch wrote after step %d is now in %s.", done, folder)
    else:
        logger.warning(
            "%s has no checkpoint, so the run starts from the beginning. Its earlier files are "
            "now in %s.",
            *(run_dir, folder),
        )
