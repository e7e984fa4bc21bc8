"""A thread beside training on every rank, through which the ranks stop or fail together.

A step can outlast the grace that a scheduler gives. But until its update begins, the tensors are
still those of the step before. So on a stop this thread blocks further updates, agrees with the
other ranks on the last one, and saves that step while the training thread is still busy.
"""

import logging
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from types import TracebackType
from typing import NamedTuple

from dsv_train.errors import UserError
from dsv_train.peers import Peers
from dsv_train.training.checkpoint import Saver
from dsv_train.training.checkpoint.snapshot import Snapshot
from dsv_train.training.run.signals import catch_signals
from dsv_train.training.trainer import Trainer

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_STOPPING_POLL_SECONDS = 0.02
_SECONDS_TO_LEAVE = 3  # For the training thread, after which the process ends without it.
_SILENCE = timedelta(minutes=10)  # After which a rank counts as lost.
_TIME_LIMIT = 1  # As a reason to stop. Signals are 128 plus their number, like their exit codes.


class Stopped(Exception):
    """Leaves a step whose update is blocked."""


class _News(NamedTuple):
    """From one rank, or the maximum over all."""

    reason: int
    failed: int
    running: int
    last_update: int  # The last step whose update has begun,
    minus_settled: int  # and the negative of the last that is complete.


class Watch:
    """Wrap the steps in it, and call `settle` after each. Then read `exit_code`."""

    def __init__(
        self, trainer: Trainer, saver: Saver, deadline: float, close: Callable[[], object]
    ) -> None:
        """deadline: by `time.monotonic`. close: tidies up if the process has to end from here."""
        self._trainer, self._saver, self._deadline, self._close = trainer, saver, deadline, close
        self._peers = Peers(trainer.mesh.world, _SILENCE)
        self._changed = threading.Condition()
        self._snapshot: Snapshot | None = None
        self._last_update = self._settled = trainer.step
        self._allowed = math.inf  # The last step that may update the weights.
        self._agreed = False  # Whether the other ranks allow the same.
        self._failure: str | None = None
        self._left = threading.Event()
        self._error: Exception | None = None
        self.exit_code: int | None = None  # Stays None unless this thread ended the run.

    def settle(self, snapshot: Snapshot) -> None:
        """From now until the next update, the trainer's tensors belong to this snapshot."""
        with self._changed:
            self._snapshot, self._settled = snapshot, snapshot.step

    def __enter__(self) -> "Watch":
        self._stack = ExitStack()
        self._signals = self._stack.enter_context(catch_signals())
        self._stack.enter_context(self._trainer.optimizer.register_step_pre_hook(self._admit))
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        with self._stack:
            if error is not None and not isinstance(error, Stopped):
                self._failure = _describe(error)
            self._left.set()
            self._signals.wake()
            self._thread.join()
        if self._error is not None:
            raise self._error
        # Once the run is over, an error here only says that the other ranks have left.
        return self.exit_code is not None

    def _admit(self, *_: object) -> None:
        """Called by the optimiser before every update."""
        with self._changed:
            step = self._last_update + 1
            self._changed.wait_for(lambda: step <= self._allowed or self._agreed)
            if step > self._allowed:
                raise Stopped
            self._last_update = step

    def _allow(self, step: int, agreed: bool) -> None:
        with self._changed:
            self._allowed, self._agreed = step, agreed
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            self._error = error
        self._allow(0, agreed=True)
        if self._left.wait(_SECONDS_TO_LEAVE):
            return
        # The training thread is in a long step, or waits for a rank that is gone.
        try:
            if self._error is not None:
                logger.error("%s", _describe(self._error))
            self._close()
        finally:
            os._exit(1 if self.exit_code is None else self.exit_code)

    def _watch(self) -> None:
        reason = 0
        while True:
            self._signals.listen(_STOPPING_POLL_SECONDS if reason else _POLL_SECONDS)
            mine = self._news()
            try:
                news = _News(*self._peers.maximum(list(mine)))
                failures = self._peers.gather(self._failure) if news.failed else []
            except RuntimeError as error:
                return self._fail(f"Another rank has died or is out of reach: {error}")
            if reason:
                # No rank has begun an update since the last round, so this is the last step.
                self._allow(news.last_update, agreed=True)
                if news.last_update == -news.minus_settled:
                    return self._stop(reason)
            elif news.reason:
                reason = news.reason
                with self._changed:
                    self._allow(self._last_update, agreed=False)
                continue
            if news.failed:
                if failures[self._peers.rank] is None:
                    rank = next(rank for rank, failure in enumerate(failures) if failure)
                    self._fail(f"Rank {rank} failed: {failures[rank]}")
                return None
            if not news.running:
                return None

    def _news(self) -> _News:
        reason = self._signals.first and 128 + self._signals.first
        # One step at least, or a chain of jobs that are too short would never get anywhere.
        if not reason and self._snapshot is not None and time.monotonic() >= self._deadline:
            reason = _TIME_LIMIT
        running = not self._left.is_set()  # Read before the failure, which is set before it.
        with self._changed:
            failed = self._failure is not None
            return _News(reason, failed, running, self._last_update, -self._settled)

    def _stop(self, reason: int) -> None:
        cause = "trainer.max_hours" if reason == _TIME_LIMIT else signal.Signals(reason - 128).name
        logger.info("Stopping at step %d because of %s.", self._settled, cause)
        if self._snapshot is not None:
            self._saver.save(self._snapshot)
        while self._saver.writing:
            self._signals.listen(_STOPPING_POLL_SECONDS)
        self._saver.wait()
        logger.info("Stopped at step %d. The same command resumes from there.", self._settled)
        self.exit_code = 0 if reason == _TIME_LIMIT else reason

    def _fail(self, cause: str) -> None:
        # Once on each node, since each may have a log of its own.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            logger.error("%s", cause)
        self.exit_code = 1


def _describe(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()
