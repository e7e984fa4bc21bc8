"""List the clips that a cache should hold, and see what state their files are in."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from dsv_train.data.config import DataConfig
from dsv_train.data.layouts import read_dataset
from dsv_train.data.media_file import describe
from dsv_train.data.recipe import Recipe
from dsv_train.data.records import Record


class Item(NamedTuple):
    record: Record
    held_out: bool
    stamp: str  # Empty if the file is out of reach,
    fault: str  # and then this says why.


@dataclass(frozen=True)
class Survey:
    items: list[Item]
    digest: str  # The same as long as no file, caption or split has changed.

    @property
    def has_files(self) -> bool:
        return any(item.stamp for item in self.items if not item.held_out)


def survey(config: DataConfig, source: Path, recipe: Recipe) -> Survey:
    records = _read(config, source, config.video_dir) if config.path else read_dataset(source)
    if config.validation_path is not None:
        listed = [(record, False) for record in records if not record.held_out]
        extra = _read(config, Path(config.validation_path), config.video_dir)
        listed += [(record, True) for record in extra]
    elif all(record.held_out for record in records):  # Asked for by name, as in data.path=test/.
        listed = [(record, False) for record in records]
    else:
        listed = [(record, record.held_out) for record in records]

    items = []
    state = hashlib.sha256()
    for record, held_out in tqdm(listed, "Checking files", unit="clip", delay=2, leave=False):
        try:
            stamp, fault = recipe.stamp(record), ""
        except OSError as error:
            stamp, fault = "", describe(error)
        except ValueError:  # The name holds a character that no path can.
            stamp, fault = "", "missing"
        items.append(Item(record, held_out, stamp, fault))
        state.update(ascii((record.name, record.caption, held_out, stamp)).encode())
    return Survey(items, state.hexdigest())


def _read(config: DataConfig, path: Path, video_dir: str | None) -> Sequence[Record]:
    return read_dataset(
        path,
        path_column=config.path_column,
        caption_column=config.caption_column,
        video_dir=video_dir,
    )
