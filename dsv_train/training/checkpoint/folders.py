"""Checkpoints enter and leave `checkpoints/` by renaming, so it never holds half of one."""

import errno
import os
import re
import shutil
import uuid
from itertools import count
from pathlib import Path

KEEP_MARKER = "KEEP"


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:08d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = (run_dir / "checkpoints").glob("step_*")
    return sorted(path for path in folders if re.fullmatch(r"step_\d{8}", path.name))


def new_draft(run_dir: Path) -> Path:
    """An empty folder. Its name is new, since ranks of a killed run may still be writing."""
    clear_drafts(run_dir)
    draft = _beside(run_dir, "partial") / uuid.uuid4().hex
    draft.mkdir(parents=True)
    return draft


def clear_drafts(run_dir: Path) -> None:
    shutil.rmtree(_beside(run_dir, "partial"), ignore_errors=True)


def publish(draft: Path, path: Path) -> None:
    for folder in (*(child for child in draft.iterdir() if child.is_dir()), draft):
        sync_folder(folder)
    path.parent.mkdir(exist_ok=True)
    draft.rename(path)
    sync_folder(path.parent)


def prune(run_dir: Path, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints and those that are marked."""
    for path in list_checkpoints(run_dir)[:-keep]:
        if not (path / KEEP_MARKER).exists():
            path.rename(new_draft(run_dir) / path.name)
    clear_drafts(run_dir)


def set_aside(run_dir: Path, path: Path) -> Path:
    """Move a damaged checkpoint out of the way, and return where it went."""
    folder = _beside(run_dir, "damaged")
    folder.mkdir(exist_ok=True)
    places = (folder / (f"{path.name}.{n}" if n else path.name) for n in count())
    return path.rename(next(place for place in places if not place.exists()))


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the folder's entries outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and have no need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _beside(run_dir: Path, suffix: str) -> Path:
    # `checkpoints` may be a link to another disk, and a rename cannot leave its disk.
    folder = (run_dir / "checkpoints").resolve()
    return folder.with_name(f"{folder.name}.{suffix}")
