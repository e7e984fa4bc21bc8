"""Where a finished run's cache is, and writing a result where a key says."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsv_train.configs.schema import Config
from dsv_train.errors import UserError

SCORES = "evaluation.json"


def cache_folder(run_dir: Path, saved: Config) -> Path:
    """A cache inside the run's folder moves with it."""
    cache = Path(str(saved.data.cache))
    if cache.is_relative_to(saved.run.dir):
        return run_dir / cache.relative_to(saved.run.dir)
    return cache.expanduser()


def check_writable(key: str, path: Path) -> None:
    """Before the work, which may take minutes."""
    with _writing(key, path):
        if path.is_dir():
            raise UserError(f"{key}={path} is a folder. Name a file.")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()


def write_output(key: str, path: Path, text: str) -> None:
    with _writing(key, path):
        # Captions and file names can hold halves of surrogate pairs.
        path.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def _writing(key: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{key}={path} cannot be written: {error.strerror}. Name another file."
        ) from error
