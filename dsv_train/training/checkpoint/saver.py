"""Writes checkpoints while training goes on."""

import json
import logging
import threading
import time
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path

from dsv_train import storage
from dsv_train.errors import UserError
from dsv_train.peers import Peers
from dsv_train.training.checkpoint import folders, retention
from dsv_train.training.checkpoint.snapshot import Snapshot, live_tensors
from dsv_train.training.checkpoint.staging import Staging
from dsv_train.training.checkpoint.stored import STATE, SUMS, format_sums, sha256
from dsv_train.training.trainer import Trainer

logger = logging.getLogger(__name__)

_MOST_FAILURES = 3  # In a row. A disk that is full for a moment should not end a run.
_SECONDS_TO_FINISH = 20  # For a save under way when the run fails.


class Saver:
    """Any thread may call it, as long as all ranks save the same steps in the same order."""

    def __init__(self, trainer: Trainer, before_publishing: Callable[[], None] = lambda: None):
        """before_publishing: makes durable whatever else a checkpoint relies on."""
        mesh = trainer.mesh
        self._config, self._run_dir = trainer.config.checkpoint, Path(trainer.config.run.dir)
        self._keeps_adapters = self._config.keep_adapters and trainer.config.model.lora_rank > 0
        self._before_publishing = before_publishing
        self._peers = Peers(mesh.world)
        self._staging = Staging(live_tensors(trainer), mesh.world.rank, mesh.device)
        self._lock = threading.Lock()
        self._writer: threading.Thread | None = None
        self._step = trainer.step
        self._failures: list[Exception] = []

    @property
    def writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def save(self, snapshot: Snapshot) -> None:
        """Returns once the tensors are copied. Does nothing for a step that it has been given."""
        with self._lock:
            if snapshot.step == self._step:
                return
            self._wait(tolerated=_MOST_FAILURES - 1)
            self._staging.copy(snapshot.computed)
            self._step = snapshot.step
            # A daemon, because it may be left waiting for a rank that has died.
            self._writer = threading.Thread(target=self._write, args=(snapshot,), daemon=True)
            self._writer.start()

    def wait(self) -> None:
        """Returns once the last save is on the disk, and raises if it failed."""
        with self._lock:
            self._wait(tolerated=0)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.join(_SECONDS_TO_FINISH)

    def _wait(self, tolerated: int) -> None:
        if self._writer is not None:
            self._writer.join()
        if self._failures and not isinstance(self._failures[-1], OSError):
            raise self._failures[-1]
        if len(self._failures) > tolerated:
            earlier = folders.list_checkpoints(self._run_dir)
            raise UserError(
                f"The checkpoint of step {self._step} could not be saved in run.dir="
                f"{self._run_dir}: {self._failures[-1]}. Free disk space or check the disk. The "
                f"same command goes on from {earlier[-1] if earlier else 'the start'}."
            )

    def _write(self, snapshot: Snapshot) -> None:
        peers, start = self._peers, time.monotonic()
        try:
            draft = peers.first(lambda: folders.new_draft(self._run_dir))
            sums = peers.each(lambda: self._staging.write(draft))
            peers.first(lambda: self._publish(draft, snapshot, dict(ChainMap(*sums))))
        except Exception as error:
            if isinstance(error, OSError) and peers.rank == 0:
                folders.clear_drafts(self._run_dir)
                logger.error(
                    "Saving step %d failed: %s. Earlier checkpoints are intact.",
                    snapshot.step,
                    error,
                )
            self._failures.append(error)
        else:
            self._failures.clear()
            logger.info("Saved step %d in %.1f s.", snapshot.step, time.monotonic() - start)

    def _publish(self, draft: Path, snapshot: Snapshot, sums: dict[str, str]) -> None:
        storage.replace_file(draft / STATE, json.dumps(snapshot.state).encode())
        storage.replace_file(draft / SUMS, format_sums(sums | {STATE: sha256(draft / STATE)}))
        if snapshot.step in self._config.milestones:
            (draft / retention.KEEP_MARKER).touch()
        self._before_publishing()
        folders.publish(draft, folders.checkpoint_path(self._run_dir, snapshot.step))
        try:
            if self._keeps_adapters:
                retention.keep_adapters(self._run_dir)
            retention.prune(self._run_dir, self._config)
        except OSError as error:
            logger.warning(
                "Old checkpoints could not be deleted, or their adapters kept: %s.", error
            )
