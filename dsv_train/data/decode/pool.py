"""Decode clips in other processes, so that a hang, a crash or a leak affects one clip at most."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from queue import LifoQueue
from typing import Any

from dsv_train.data.data_config import Size
from dsv_train.data.decode.clips import Clip, Cut
from dsv_train.data.decode.playback import BadClip
from dsv_train.data.manifests.records import Record
from dsv_train.peers import local_ranks

WORKER_COMMAND = [sys.executable, "-P", "-m", "dsv_train.data.decode.worker"]
CLIPS_PER_PROCESS = 500  # Decoders leak a little with every file.
_START_TIMEOUT_S = 300
_INDEXING_BYTES_PER_S = 20e6  # Finding a video's length reads all of it, which gets extra time.


def default_workers() -> int:
    """This rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(16, cores // local_ranks()))


class _Process:
    def __init__(self) -> None:
        self.clips = 0
        self.connection, theirs = Pipe()
        paths = os.pathsep.join(path or "." for path in sys.path)
        # FFmpeg's warnings name no file, so they are kept from the terminal.
        with theirs, tempfile.TemporaryFile() as stderr:
            self.process = subprocess.Popen(
                [*WORKER_COMMAND, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stderr=stderr,
            )
            theirs.close()
            try:
                self.receive(_START_TIMEOUT_S)
            except (EOFError, OSError):
                self.stop()
                stderr.seek(0)
                output = stderr.read().decode(errors="replace")
                raise RuntimeError(f"A decoder process could not start.\n{output}") from None

    def receive(self, timeout: float) -> Any:
        if not self.connection.poll(timeout):
            raise TimeoutError
        return self.connection.recv()

    def stop(self) -> int:
        self.process.kill()
        self.connection.close()
        return self.process.wait()


class DecoderPool:
    """Its requests block, so make them from `threads`, which has one thread for each process."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.threads = ThreadPoolExecutor(workers, thread_name_prefix="decode")
        self._timeout = timeout
        self._running: set[_Process] = set()
        self._closed = False
        self._idle: LifoQueue[_Process | None] = LifoQueue()  # None: not started yet.
        for _ in range(workers):
            self._idle.put(None)

    def read(self, record: Record, sizes: list[Size], fps: float | None, window: int = 0) -> Clip:
        """Raises BadClip for a file that is unusable, or that hangs or crashes the decoder."""
        cut, survived = Cut(sizes, fps, record.start, record.end, window), False
        if not (window or record.has_range):  # decord cannot be trusted to seek.
            answer, survived = self._ask(record, "decord", cut)
        if not survived:
            answer, _ = self._ask(record, "pyav", cut)
        if isinstance(answer, str):
            raise BadClip(record.path, answer)
        return answer

    def frame_rate(self, record: Record) -> float | None:
        """Returns None for a still, a folder of frames or an unusable file."""
        answer, _ = self._ask(record, "frame_rate")
        return None if isinstance(answer, str) else answer

    def stated_seconds(self, record: Record) -> float | None:
        """Returns None for an unusable file."""
        answer, _ = self._ask(record, "stated_seconds")
        return None if isinstance(answer, str) else answer

    def close(self) -> None:
        self._closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._running):
            process.process.kill()
        while not self._idle.empty():  # The threads that use busy processes stop those.
            if idle := self._idle.get():
                self._stop(idle)

    def _ask(self, record: Record, task: str, cut: Cut | None = None) -> tuple[Any, bool]:
        """Returns the result or the reason for a failure, and whether the process survived."""
        if self._closed:
            return "crashed the decoder: it was stopped", False
        timeout = self._timeout
        with suppress(OSError):  # The decoder reports a file that cannot be read.
            size = record.span[1] if record.span else record.path.stat().st_size
            timeout += size / _INDEXING_BYTES_PER_S
        process = self._idle.get()
        try:
            if process is None:
                process = _Process()
                self._running.add(process)
            process.clips += 1
            try:
                process.connection.send((timeout, task, record.path, record.span, cut))
                return process.receive(timeout), True
            except TimeoutError:
                self._stop(process)
                limit = f"data.decode_timeout={self._timeout:g}"
                return f"hung the decoder: no answer within {limit} s", False
            except (EOFError, OSError):
                code = self._stop(process)
                cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                return f"crashed the decoder: {cause}", False
        finally:
            if process is not None and (self._closed or process.clips >= CLIPS_PER_PROCESS):
                self._stop(process)
            self._idle.put(process if process in self._running else None)

    def _stop(self, process: _Process) -> int:
        self._running.discard(process)
        return process.stop()
