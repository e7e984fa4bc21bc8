"""Writes a command's result to the file that a config key names."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from dsv_train import storage
from dsv_train.errors import UserError, writing_to

SCORES = "evaluation.json"
_BYTES_TO_RECOGNISE = 2**16


class Output(NamedTuple):
    """A command's result file, which may replace only an earlier result of that command."""

    key: str  # The config key that names it.
    path: Path
    marks: tuple[bytes, ...]  # Every such result has all of these near its start.

    def check(self) -> None:
        """Call it before the work, which may take minutes."""
        with writing_to(self.key, self.path):
            if self.path.is_dir():
                raise UserError(f"{self.key}={self.path} is a folder. Name a file.")
            if self._is_stream():
                return
            if self.path.exists() and not self._is_earlier_result():
                raise UserError(
                    f"{self.key}={self.path} is a file that this command did not write, and would "
                    f"be overwritten. Move it, or set {self.key} to another file."
                )
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.resolve().parent).close()

    def write(self, text: str) -> None:
        self.check()
        # Captions and file names can hold halves of surrogate pairs.
        content = text.encode(errors="replace")
        with writing_to(self.key, self.path):
            if self._is_stream():
                self.path.write_bytes(content)
            else:
                storage.replace_file(self.path.resolve(), content)

    def _is_stream(self) -> bool:
        return self.path.is_char_device() or self.path.is_fifo()

    def _is_earlier_result(self) -> bool:
        with self.path.open("rb") as file:
            start = file.read(_BYTES_TO_RECOGNISE)
        return not start or all(mark in start for mark in self.marks)
