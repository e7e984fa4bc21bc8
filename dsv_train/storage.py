"""Locks and atomic writes, so that a crash, a full disk or a second process damages no file."""

import errno
import fcntl
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

LOCK = ".lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
_POLL_SECONDS = 0.05
# An NFS client remembers for up to 60 s that a file was absent, or which file had a name.
_VISIBILITY_SECONDS = 90

T = TypeVar("T")


class Locked(OSError):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path, seconds: float = math.inf, shared: bool = False) -> Iterator[bool]:
    """Hold a lock on this file, waiting at most this long. Yields false if the mount has no locks.

    The system frees the lock when the process ends, so it never goes stale as a marker file would.
    A shared lock only reads the file, which must exist.
    """
    deadline = time.monotonic() + seconds
    with path.open("rb" if shared else "a+b") as file:
        while (held := _try_lock(file.fileno(), shared)) is None:
            if time.monotonic() >= deadline:
                raise Locked(errno.EAGAIN, "another process is using it", str(path))
            time.sleep(_POLL_SECONDS)
        yield held


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a path to write to, which then replaces `path` whole or not at all.

    An existing file's permissions are kept. A link is itself replaced, since its target may belong
    to another run or cache. Resolve a path that the user has named.
    """
    partial = partial_path(path.parent)
    try:
        yield partial
        sync(partial)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden, temporary folder inside `folder`, in which to write files for `move_in`."""
    draft = partial_path(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def partial_path(folder: Path) -> Path:
    """A new, hidden name for a temporary file or folder, which `clear_partials` knows."""
    return folder / f".{uuid.uuid4().hex}.partial"


def clear_partials(folder: Path) -> None:
    """Delete the temporary files and folders that killed processes left. Hold the folder's lock."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def move_in(draft: Path, outdated: Iterable[str] = (), last: str | None = None) -> None:
    """Move a staged folder's files into its parent, and delete the outdated ones there."""
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
    for name in names:
        sync(draft / name)
    for name in set(outdated) - set(names):
        (draft.parent / name).unlink(missing_ok=True)
    for name in names:
        (draft / name).replace(draft.parent / name)
    sync(draft.parent)


def set_aside(path: Path, folder: Path) -> Path:
    """Move a file or folder into `folder`, under a name that is free. Returns its new path."""
    folder.mkdir(parents=True, exist_ok=True)
    places = (folder / (f"{path.name}.{n}" if n else path.name) for n in count())
    return path.rename(next(place for place in places if not place.exists()))


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and have no need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def once_visible(folder: Path, look: Callable[[], T]) -> T:
    """Repeat `look` until it finds what another node has written to `folder`, or time is up."""
    for _ in range(_VISIBILITY_SECONDS):
        if found := look():
            return found
        time.sleep(1)
        for place in folder.parent, folder:  # Opening a folder makes NFS revalidate its entries.
            with suppress(OSError):
                next(place.iterdir(), None)
    return look()


def _try_lock(descriptor: int, shared: bool) -> bool | None:
    """None if the lock is taken, and false if the file system has no locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
