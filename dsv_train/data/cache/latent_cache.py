"""The latent cache: its index, and reading clips through it. See docs/cache-format.md."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsv_train.data.cache.cache_keys import load_codec, load_text_encoder
from dsv_train.data.cache.indexes import (
    INDEX,
    DamagedCache,
    index_id,
    publish,
    publish_as,
    read_index,
)
from dsv_train.data.cache.shards import (
    NO_CHECKSUM,
    Contents,
    Entry,
    has_header,
    read_tensor,
    shard_stamp,
)
from dsv_train.data.data_config import Size
from dsv_train.data.encoders.codec import Codec, Shape, latent_shape
from dsv_train.data.encoders.text import TextEncoder
from dsv_train.data.manifests.records import CACHE_MARKER
from dsv_train.data.sample_order import Mix
from dsv_train.errors import UserError, check_version
from dsv_train.storage import atomic

FORMAT_VERSION = 1
IMAGE_PARTS = ("first_frame", "image_tokens")


class Row(NamedTuple):
    name: str
    caption: str
    validation: bool
    size: Size
    latent: Entry
    text: Entry
    image_parts: tuple[Entry, ...] = ()  # The first of `IMAGE_PARTS`, or both, for image-to-video.
    keys: str = ""  # The latent's key followed by the text's.
    group: int = 0  # Shared by related clips.
    content: int = 0  # A hash of the file.
    left_out: bool = False  # It is on neither side of the split.
    by_hash: bool = False  # A hash chose its side, because its dataset has no split.
    dataset: int = 0
    repeats: int = 1
    start: float = 0.0  # The time of its first frame in the video.


# The columns that older indexes lack, where every clip has the default of `Row`.
_OPTIONAL_COLUMNS = {
    **{"group": "uint64", "content": "uint64", "left_out": "bool", "by_hash": "bool"},
    **{"dataset": "int32", "repeats": "int32", "start": "float64"},
}


class Split(NamedTuple):
    train: np.ndarray  # bool, for each clip
    validation: np.ndarray
    fingerprint: str


class LatentCache:
    """An opened cache. Clips are numbered from 0; it needs neither videos nor encoders."""

    def __init__(self, folder: str | os.PathLike[str], index: str = INDEX) -> None:
        self.folder, self.index = Path(folder), index
        check_marker(self.folder)
        self.description, self._columns = read_index(self.folder, index)
        self.description["id"] = index_id(self.description)
        self.latent_channels: int = self.description["codec"]["channels"]
        self.text_dim: int = self.description["text_encoder"]["dim"]
        self.fps: float = self.description["fps"]
        self.sizes = [Size(*size) for size in self.description["buckets"]]
        self.shapes: list[Shape] = [
            latent_shape(self.description["codec"], size) for size in self.sizes
        ]
        self.buckets: np.ndarray = self._columns["bucket"]  # Of each clip.
        self.max_text_tokens = int(self._columns["text_tokens"].max())
        weights = self.description.get("weights")
        self.mix = Mix(self.column("dataset"), self.column("repeats"), weights)
        validation = self._columns["validation"]
        train = ~(validation | self.column("left_out"))
        self.use_split(Split(train, validation, self.description["fingerprint"]))

    def use_split(self, split: Split) -> None:
        """Changes this object only."""
        self.split, self.fingerprint = split, split.fingerprint
        self.description["fingerprint"] = split.fingerprint
        self.train_clips = np.flatnonzero(split.train)
        self.validation_clips = np.flatnonzero(split.validation)
        self.num_train, self.num_validation = len(self.train_clips), len(self.validation_clips)

    def split_of(self, train: np.ndarray, validation: np.ndarray) -> Split:
        """For image-to-video, stills are left out: their first frame is their whole target."""
        if self.description.get("first_frame") is not None:
            moves = np.array([size.frames > 1 for size in self.sizes])[self.buckets]
            train, validation = train & moves, validation & moves
        if np.array_equal(train, self.split.train):
            return Split(train, validation, self.fingerprint)
        keys = map("".join, self.tensor_keys())
        return Split(train, validation, _fingerprint(keys, train, self.mix))

    def publish_split(self) -> None:
        """Make `LatentCache(folder)` show this split. The index in `indexes/` keeps its own."""
        train, validation, _ = self.split
        sides = {"validation": validation, "left_out": ~(train | validation)}
        if not all(np.array_equal(side, self.column(name)) for name, side in sides.items()):
            publish_as(self.folder, [INDEX], self.description, self._columns | sides)

    def column(self, name: str) -> np.ndarray:
        """Each clip's value of an optional field of `Row`, such as `dataset` or `start`."""
        if name in self._columns:
            return self._columns[name]
        return np.full(len(self.buckets), Row._field_defaults[name], _OPTIONAL_COLUMNS[name])

    def tensor_keys(self) -> Iterable[tuple[str, str]]:
        """Each clip's latent key and text key."""
        if "keys" in self._columns:
            joined = (row.tobytes().hex() for row in self._columns["keys"])
            return ((keys[:32], keys[32:]) for keys in joined)
        shards = [name for name, _ in self.description["shards"]]
        stored = Contents()  # An older index has no keys, but its shards do.
        for part in {name.partition("/")[0] for name in shards}:
            stored.update(self.folder / part)
        keys_at = {entry[:2]: key for key, entry in stored.entries.items()}

        def keys(kind: str) -> list[str]:
            numbers, offsets = self._columns[f"{kind}_shard"], self._columns[f"{kind}_offset"]
            places = zip(numbers.tolist(), offsets.tolist(), strict=True)
            return [keys_at.get((shards[n], at), f"{shards[n]}:{at}") for n, at in places]

        return zip(keys("latent"), keys("text"), strict=True)

    def check_shards(self) -> None:
        """Fail now, and not hours into training, if a copy of the cache is incomplete."""
        for name, size in self.description["shards"]:
            path = self.folder / name
            if not has_header(path, size):
                raise DamagedCache(
                    f"The cache's shard {path} is missing, cut short or damaged. Copy it again, "
                    "or run `dsv prepare` with data.path set to encode its clips again."
                )

    def codec(self, device: torch.device | str = "cpu") -> Codec:
        """The codec that made the latents. A pretrained one must still be available."""
        return load_codec(self.description["codec"], torch.device(device))

    def text_encoder(self, device: torch.device | str = "cpu") -> TextEncoder:
        return load_text_encoder(self.description["text_encoder"], torch.device(device))

    def name(self, clip: int) -> str:
        return self._string("name", clip)

    def caption(self, clip: int) -> str:
        return self._string("caption", clip)

    def latent(self, clip: int) -> Tensor:
        """float16 [C, T, H, W]"""
        return self._read("latent", clip, (self.latent_channels, *self.shapes[self.buckets[clip]]))

    def text(self, clip: int) -> Tensor:
        """float16 [L, D]"""
        return self._read("text", clip, (self._columns["text_tokens"][clip], self.text_dim))

    def empty_text(self) -> Tensor:
        """float16 [L, D]: the empty caption, which a cache for a pretrained model holds."""
        if "empty_text" not in self.description:
            raise UserError(
                f"The cache {self.folder} was not prepared for a pretrained model. Set "
                "data.path to the videos, so that their captions are encoded again."
            )
        return torch.from_numpy(read_tensor(self.folder, Entry(*self.description["empty_text"])))

    def image_parts(self, clip: int) -> dict[str, Tensor]:
        """float16, as `FirstFrameEncoder.encode` gave them. Empty unless for image-to-video."""
        if (spec := self.description.get("first_frame")) is None:
            return {}
        shapes: list[Sequence[int]] = [(self.latent_channels, *self.shapes[self.buckets[clip]])]
        shapes += [(spec["tokens"], spec["dim"])] if spec["source"] else []
        pairs = zip(IMAGE_PARTS, shapes, strict=False)
        return {kind: self._read(kind, clip, shape) for kind, shape in pairs}

    def _read(self, kind: str, clip: int, shape: Sequence[int]) -> Tensor:
        shard, _ = self.description["shards"][self._columns[f"{kind}_shard"][clip]]
        offset = int(self._columns[f"{kind}_offset"][clip])
        checksums = self._columns.get(f"{kind}_checksum")
        checksum = NO_CHECKSUM if checksums is None else int(checksums[clip])
        entry = Entry(shard, offset, tuple(shape), checksum)
        return torch.from_numpy(read_tensor(self.folder, entry))

    def _string(self, column: str, clip: int) -> str:
        start, end = self._columns[f"{column}_bounds"][clip : clip + 2]
        return self._columns[column][start:end].tobytes().decode("utf-8", "surrogatepass")


def _fingerprint(keys: Iterable[str], train: np.ndarray, mix: Mix) -> str:
    """Hash all that decides the order of the training clips: their keys, and the mixture."""
    fingerprint = hashlib.sha256()
    for key in compress(keys, train):
        fingerprint.update(key.encode())
    datasets, repeats = mix.datasets[train], mix.repeats[train]
    if datasets.any() or (repeats != 1).any():
        fingerprint.update(datasets.tobytes() + repeats.tobytes() + str(mix.weights).encode())
    return fingerprint.hexdigest()[:32]


def check_marker(folder: Path) -> None:
    try:
        version = int(json.loads((folder / CACHE_MARKER).read_bytes())["version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder} is not a latent cache: it has no readable {CACHE_MARKER}. "
            "Set data.cache to a folder that `dsv prepare` filled, or to a new one."
        ) from error
    check_version(f"The cache {folder}", version, FORMAT_VERSION)


def create(folder: Path) -> None:
    """Mark a new or empty folder as a cache, and refuse one that holds anything else."""
    if folder.is_file():
        raise UserError(f"data.cache={folder} is a file. Set it to a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    names = sorted(p.name for p in folder.iterdir() if p.name[0] != "." and p.name != "lost+found")
    if CACHE_MARKER in names:
        return
    if names:
        raise UserError(
            f"data.cache={folder} is not a latent cache and holds other files, such as "
            f"{names[0]}. Set it to a new or empty folder."
        )
    with atomic(folder / CACHE_MARKER) as partial:
        partial.write_text(json.dumps({"version": FORMAT_VERSION}) + "\n")


def write_index(folder: Path, rows: Sequence[Row], description: dict[str, Any]) -> str:
    """Publish `rows` as the cache's clips, and return the name of their index."""
    sizes = sorted({row.size for row in rows})
    used = {entry.shard for row in rows for entry in (row.latent, row.text, *row.image_parts)}
    shards = sorted(used | set(description.get("empty_text", ())[:1]))
    bucket_number = {size: number for number, size in enumerate(sizes)}
    shard_number = {shard: number for number, shard in enumerate(shards)}
    columns = {
        "validation": np.array([row.validation for row in rows], bool),
        "bucket": np.array([bucket_number[row.size] for row in rows], np.int32),
        "text_tokens": np.array([row.text.shape[0] for row in rows], np.int32),
    }
    for name, dtype in _OPTIONAL_COLUMNS.items():
        columns[name] = np.array([getattr(row, name) for row in rows], dtype)
    if rows[0].keys:
        train = ~(columns["validation"] | columns["left_out"])
        mix = Mix(columns["dataset"], columns["repeats"], description["weights"])
        description["fingerprint"] = _fingerprint((row.keys for row in rows), train, mix)
        keys = bytes.fromhex("".join(row.keys for row in rows))
        columns["keys"] = np.frombuffer(keys, np.uint8).reshape(len(rows), -1)
    by_kind = zip(*((row.latent, row.text, *row.image_parts) for row in rows), strict=True)
    for kind, entries in zip(("latent", "text", *IMAGE_PARTS), by_kind, strict=False):
        columns[f"{kind}_shard"] = np.array([shard_number[e.shard] for e in entries], np.int32)
        columns[f"{kind}_offset"] = np.array([entry.offset for entry in entries], np.int64)
        columns[f"{kind}_checksum"] = np.array([entry.checksum for entry in entries], np.int64)
    for column in "name", "caption":
        strings = [getattr(row, column).encode("utf-8", "surrogatepass") for row in rows]
        columns[column] = np.frombuffer(b"".join(strings), np.uint8)
        columns[f"{column}_bounds"] = np.cumsum([0, *map(len, strings)], dtype=np.int64)
    description = description | {
        "buckets": sizes,
        "shards": [(shard, (folder / shard).stat().st_size) for shard in shards],
        "verified": {shard: shard_stamp(folder / shard) for shard in shards},
    }
    return publish(folder, description, columns)
