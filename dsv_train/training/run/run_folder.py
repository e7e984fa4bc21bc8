"""The run's folder, and the lock that keeps a second run out of it."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dsv_train import storage
from dsv_train.configs.saved_settings import CONFIG, config_text, read_saved
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError, writing_to
from dsv_train.peers import Peers
from dsv_train.training.checkpoint.folders import list_checkpoints

logger = logging.getLogger(__name__)

_SECONDS_TO_WAIT = 3  # The ranks of a run that was just killed may still be on their way out.


@contextmanager
def claim(run_dir: Path, peers: Peers) -> Iterator[None]:
    """Hold the folder. The system frees the lock when a process dies, so none goes stale."""
    with ExitStack() as stack:
        peers.first(lambda: _lock(run_dir, stack))
        peers.each(lambda: _check_shared(run_dir, peers.rank))
        yield


def write_config(config: Config) -> None:
    storage.replace_file(Path(config.run.dir) / CONFIG, config_text(config).encode())


def has_other_config(config: Config, resumed: bool) -> bool:
    """Whether config.yaml is worth keeping. That of a resumed run is also in its checkpoints."""
    path = Path(config.run.dir) / CONFIG
    if not path.exists():
        return False
    return not read_saved(path) if resumed else path.read_bytes() != config_text(config).encode()


def _lock(run_dir: Path, stack: ExitStack) -> None:
    with writing_to("run.dir", run_dir):
        if run_dir.exists() and not run_dir.is_dir():
            raise UserError(f"run.dir={run_dir} is a file. Set it to a folder.")
        _check_contents(run_dir)
        run_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=run_dir).close()
        try:
            held = stack.enter_context(storage.locked(run_dir / storage.LOCK, _SECONDS_TO_WAIT))
        except storage.Locked:
            raise UserError(
                f"run.dir={run_dir} is in use by another run. Stop that one, or set run.dir to "
                "another folder."
            ) from None
        if not held:
            logger.warning("%s is on a file system without locks. Start no second run.", run_dir)


def _check_contents(run_dir: Path) -> None:
    saves = run_dir / "checkpoints"
    if (saves.is_symlink() or saves.exists()) and not saves.is_dir():
        # Taking it for empty would start the run again and drop its metrics.
        leads = f" leads to {saves.readlink()}, which" if saves.is_symlink() else ""
        raise UserError(
            f"{saves}{leads} is not a folder. Mount or make that folder, or set run.dir to "
            "another one."
        )
    config = run_dir / CONFIG
    if config.exists() and not list_checkpoints(run_dir) and not read_saved(config):
        raise UserError(
            f"run.dir={run_dir} holds a {CONFIG} that is not a run's, and would be overwritten. "
            "Move it, or set run.dir to another folder."
        )


def _check_shared(run_dir: Path, rank: int) -> None:
    if not storage.once_visible(run_dir, run_dir.is_dir):
        raise UserError(
            f"Rank {rank} cannot see run.dir={run_dir}. Put it on a file system that all nodes "
            "share."
        )
