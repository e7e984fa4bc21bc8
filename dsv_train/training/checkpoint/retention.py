"""Which checkpoints a run deletes, and what it keeps of them."""

import shutil
from contextlib import suppress
from pathlib import Path

from dsv_train import storage
from dsv_train.configs.training_config import CheckpointConfig
from dsv_train.training.checkpoint import folders
from dsv_train.training.checkpoint.stored import PARTS, STATE, SUMS, format_sums, parse_sums

KEEP_MARKER = "KEEP"
ADAPTERS = "adapters"


def mark_milestones(run_dir: Path, config: CheckpointConfig) -> None:
    """Also those that were saved before the config listed them. Later configs keep them too."""
    for step in config.milestones:
        path = folders.checkpoint_path(run_dir, step)
        if path.is_dir() and not (path / KEEP_MARKER).exists():
            (path / KEEP_MARKER).touch()


def prune(run_dir: Path, config: CheckpointConfig) -> None:
    """Delete old checkpoints. One that is being read waits for a later call."""
    mark_milestones(run_dir, config)
    for path in folders.list_checkpoints(run_dir)[: -config.keep]:
        # Anything else in the folder is a KEEP marker, or a file of the user's.
        names = {each.name for each in path.glob("[!.]*")}
        if SUMS in names and names <= {STATE, SUMS, *PARTS}:
            with suppress(storage.Locked, PermissionError), storage.locked(path / SUMS, seconds=0):
                path.rename(folders.new_draft(run_dir) / path.name)
    folders.clear_drafts(run_dir)


def keep_adapters(run_dir: Path) -> None:
    """Copy each new checkpoint of a LoRA without the optimizer's state. Call it before `prune`."""
    kept = run_dir / ADAPTERS
    storage.clear_partials(kept)
    for path in folders.list_checkpoints(run_dir):
        if (kept / path.name).exists():
            continue
        try:
            sums = parse_sums((path / SUMS).read_text("ascii"))
        except (FileNotFoundError, ValueError):
            continue  # It is damaged, and so would its copy be.
        sums = {name: x for name, x in sums.items() if not name.startswith("optimizer/")}
        if not all((path / name).is_file() for name in sums):
            continue
        with storage.staged(kept) as draft:
            for name in sums:
                (draft / name).parent.mkdir(exist_ok=True)
                storage.sync(shutil.copyfile(path / name, draft / name))
            storage.replace_file(draft / SUMS, format_sums(sums))
            folders.publish(draft, kept / path.name)
