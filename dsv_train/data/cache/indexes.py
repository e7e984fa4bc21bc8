"""The index files of a cache: one for each dataset and choice of settings that it was filled for.

`index.safetensors` is a copy of the one that was prepared last. See docs/cache-format.md.
"""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dsv_train.data.cache.shards import digest
from dsv_train.errors import UserError
from dsv_train.storage import replace_file

INDEX, KEPT = "index.safetensors", "indexes"
Columns = dict[str, np.ndarray]
Description = dict[str, Any]


class DamagedCache(UserError):
    """The index or a shard is missing or damaged. Preparing the cache again repairs it."""


class Index(NamedTuple):
    name: str  # The file's path inside the cache.
    description: Description


def read_index(folder: Path, name: str, *, columns: bool = True) -> tuple[Description, Columns]:
    try:
        with safe_open(folder / name, "numpy") as file:
            metadata = file.metadata()
            description = json.loads(metadata["description"])
            if not columns:
                return description, {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if "checksum" in metadata and metadata["checksum"] != _checksum(tensors):
            raise ValueError("wrong checksum")
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedCache(
            f"The cache {folder} is unfinished or its index is damaged. "
            "Run `dsv prepare` with data.path set to complete it."
        ) from error
    return description, tensors


def list_indexes(folder: Path) -> list[Index]:
    """List the readable indexes, starting with the one that was prepared last."""
    kept = sorted((folder / KEPT).glob("[!.]*.safetensors"), key=lambda p: -p.stat().st_mtime_ns)
    found: dict[str, Index] = {}
    for name in INDEX, *(f"{KEPT}/{path.name}" for path in kept):
        with suppress(DamagedCache):
            description, _ = read_index(folder, name, columns=False)
            # A kept index replaces its copy, which another job may overwrite at any time.
            found[index_id(description)] = Index(name, description)
    return list(found.values())


def is_latest(folder: Path, index: Index) -> bool:
    with suppress(DamagedCache):
        latest, own = read_index(folder, INDEX)[0], index.description
        return index_id(latest) == index_id(own) and latest["fingerprint"] == own["fingerprint"]
    return False


def index_id(description: Description) -> str:
    """An index of the first release has no id, so it gets one that no later index can have."""
    return description.get("id") or digest("first", description["fingerprint"])


def publish(folder: Path, description: Description, columns: Columns) -> str:
    """Replace the index of this dataset and settings, make it the latest, and return its name."""
    settings = json.dumps(description["settings"], sort_keys=True)
    description = description | {"id": digest(description["source"][-1:], settings)}
    publish_as(folder, [_kept_name(description), INDEX], description, columns)
    return _kept_name(description)


def publish_as(folder: Path, names: list[str], description: Description, columns: Columns) -> None:
    """Write an index under these names, without losing the one that was the latest."""
    (folder / KEPT).mkdir(exist_ok=True)
    with suppress(DamagedCache):
        latest, _ = read_index(folder, INDEX, columns=False)
        if "id" not in latest or not (folder / _kept_name(latest)).exists():
            replace_file(folder / _kept_name(latest), (folder / INDEX).read_bytes())
    metadata = {"description": json.dumps(description), "checksum": _checksum(columns)}
    content = save(columns, metadata)
    for name in names:
        replace_file(folder / name, content)


def _kept_name(description: Description) -> str:
    return f"{KEPT}/{index_id(description)}.safetensors"


def _checksum(columns: Columns) -> str:
    return digest(*(zlib.crc32(columns[name].data) for name in sorted(columns)))
