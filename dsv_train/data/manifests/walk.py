"""Walk a dataset's folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from dsv_train.data.manifests.records import CACHE_MARKER
from dsv_train.storage import LOCK

_RUN_MARKER = "metrics.jsonl"


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def walk(
    root: Path, depth: int | None = None, passed_over: dict[str, str] | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Give each folder, as a prefix such as `train/cats/`, with the sorted names of its files.

    Caches, runs and folders of samples below `root` are skipped. `passed_over` notes those that
    may hold the user's clips: samples, and a folder that has metrics but no run's config.
    """
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        real = os.path.realpath(folder)
        has_samples = bool(prefix) and LOCK in files and "metadata.csv" in files
        if has_samples and passed_over is not None:
            passed_over[folder] = f"generated: dsv wrote samples here. To use them, delete {LOCK}"
        is_run = bool(prefix) and _RUN_MARKER in files
        if is_run and "config.yaml" not in files and passed_over is not None:
            passed_over[folder] = (
                f"generated: {_RUN_MARKER} marks a run. If this is not one, rename it"
            )
        if real in seen or CACHE_MARKER in files or is_run or has_samples:
            folders.clear()
            continue
        seen.add(real)
        if LOCK in files and _RUN_MARKER in files:  # The dataset is itself a run's folder.
            folders[:] = (name for name in folders if name != "wandb")
        deeper = depth is None or prefix.count("/") < depth
        folders[:] = sorted(name for name in folders if deeper and not is_hidden(name))
        yield prefix, sorted(name for name in files if not is_hidden(name))
