"""Safetensors files of float16 tensors, each named by a hash of all that it was made from.

A shard is written once and never changed, so any number of ranks can add to a folder, and
whatever a killed run left there is valid.
"""

import hashlib
import json
import logging
import os
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from dsv_train.errors import UserError
from dsv_train.storage import replace_file

logger = logging.getLogger(__name__)

SHARD_BYTES = 256 * 2**20
SHARD_ITEMS = 8192
SHARD_SECONDS = 60.0  # The most work that is lost if the process is killed.
NO_CHECKSUM = -1
_ZEROED_BYTES = 512  # One disk sector. No encoder gives this many zeros in a row.


def digest(*parts: object) -> str:
    text = "\0".join(map(str, parts))
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]


class Entry(NamedTuple):
    shard: str
    offset: int  # In bytes from the start of the file.
    shape: tuple[int, ...]
    checksum: int = NO_CHECKSUM  # The CRC-32 of its bytes.


@dataclass
class Contents:
    """What a folder of shards holds."""

    entries: dict[str, Entry] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # Of each shard that has tensors.
    _seen: set[str] = field(default_factory=set)

    def update(self, folder: Path, written: Iterable[Path] = ()) -> "Contents":
        """Read the headers of the shards that are new since the last call.

        `written` names shards from other nodes, which a cached NFS listing may not show yet.
        """
        named = {path for path in written if path.parent == folder}
        for path in sorted(named.union(folder.glob("[!.]*.safetensors"))):
            shard = f"{folder.name}/{path.name}"
            if shard not in self._seen:
                self._seen.add(shard)
                try:
                    self._add(path, shard)
                except (ValueError, KeyError, AttributeError):
                    logger.warning("%s is damaged, so what it held will be encoded again.", path)
        return self

    def _add(self, path: Path, shard: str) -> None:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise ValueError("no header")
            header = json.loads(file.read(start - 8))
        metadata = header.pop("__metadata__")
        notes = json.loads(metadata["notes"])
        checksums = json.loads(metadata.get("checksums", "{}"))
        if start + max((item["data_offsets"][1] for item in header.values()), default=0) != size:
            raise ValueError("wrong size")
        self.notes.update(notes)
        for key, item in header.items():
            self.entries[key] = Entry(shard, start + item["data_offsets"][0], tuple(item["shape"]))
        for key in checksums.keys() & self.entries.keys():
            self.entries[key] = self.entries[key]._replace(checksum=checksums[key])
        if header:
            self.sizes[shard] = size


class ShardWriter:
    """Collects tensors, and JSON notes about them. Close it to write the last shard."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.written: list[Path] = []
        self._begin()

    def add(
        self,
        tensors: dict[str, np.ndarray],
        notes: dict[str, Any],
        checksums: dict[str, int] | None = None,
    ) -> None:
        """What is added in one call goes into one shard.

        `checksums` are for tensors in older shards that were stored without them.
        """
        self._checksums.update(checksums or {})
        self._checksums.update({key: zlib.crc32(x.tobytes()) for key, x in tensors.items()})
        self._tensors.update(tensors)
        self._notes.update(notes)
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        if (
            self._bytes >= SHARD_BYTES
            or len(self._checksums) + len(self._notes) >= SHARD_ITEMS
            or time.monotonic() - self._started >= SHARD_SECONDS
        ):
            self.close()

    def close(self) -> None:
        tensors, notes, checksums = self._tensors, self._notes, self._checksums
        self._begin()
        if notes or checksums:
            self._folder.mkdir(exist_ok=True)
            # Names sort by age, so that a later note overrides an earlier one.
            name = f"{time.time_ns():016x}-{uuid.uuid4().hex[:8]}.safetensors"
            metadata = {"notes": json.dumps(notes), "checksums": json.dumps(checksums)}
            replace_file(self._folder / name, save(tensors, metadata))
            self.written.append(self._folder / name)

    def _begin(self) -> None:
        self._tensors: dict[str, np.ndarray] = {}
        self._notes: dict[str, Any] = {}
        self._checksums: dict[str, int] = {}
        self._bytes = 0
        self._started = time.monotonic()


def read_tensor(folder: Path, entry: Entry) -> np.ndarray:
    """Read and check one tensor. A plain read needs no header or mapping, and releases the GIL."""
    path = folder / entry.shard
    try:
        return _read(path, entry)
    except OSError as error:
        if error.errno is None:
            with suppress(OSError):
                os.utime(path)  # The next preparation checks every shard whose time has changed.
        raise UserError(
            f"The cache's shard {path} cannot be read ({error.strerror or error}). "
            "Copy it again, or run `dsv prepare` with data.path set to encode its clips again."
        ) from error


def verified_checksum(folder: Path, entry: Entry) -> int | None:
    """Read a tensor and return its checksum, or None if it is damaged or unreadable."""
    try:
        tensor = _read(folder / entry.shard, entry)
    except OSError:
        return None
    return zlib.crc32(tensor.data) if entry.checksum == NO_CHECKSUM else entry.checksum


def has_header(path: Path, size: int) -> bool:
    """Check quickly that a shard exists, has this size and has not been zeroed."""
    if not path.is_file() or path.stat().st_size != size:
        return False
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def shard_stamp(path: Path) -> str:
    """Return a string that changes whenever the file is modified or replaced."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _read(path: Path, entry: Entry) -> np.ndarray:
    tensor = np.empty(entry.shape, "<f2")
    with path.open("rb") as file:
        file.seek(entry.offset)
        if file.readinto(tensor.data) != tensor.nbytes:
            raise OSError("the file is cut short")
    if entry.checksum == NO_CHECKSUM:
        if bytes(min(_ZEROED_BYTES, tensor.nbytes)) in tensor.tobytes():
            raise OSError("it is damaged: a part of it has been zeroed")
    elif zlib.crc32(tensor.data) != entry.checksum:
        raise OSError("it is damaged: a checksum does not match")
    return tensor
