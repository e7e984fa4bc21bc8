"""List the rows that a cache should hold, and check the state of their files."""

import hashlib
import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from dsv_train.data.cache.cache_keys import Recipe
from dsv_train.data.data_config import DataConfig
from dsv_train.data.decode.media_file import describe
from dsv_train.data.manifests.layouts import NoClips, read_dataset
from dsv_train.data.manifests.records import Record, Records
from dsv_train.errors import UserError

logger = logging.getLogger(__name__)


class Item(NamedTuple):
    """One row of a dataset: a file or a time range in it, which gives one clip or several."""

    record: Record
    held_out: bool
    dataset: int = 0
    stamp: str = ""  # Set by `survey`, unless the file cannot be found or read.
    fault: str = ""  # In that case, the reason.


def list_clips(
    config: DataConfig, left_out: dict[str, str] | None = None, row_options: bool = True
) -> list[Item]:
    """Files that are deliberately not used are added to `left_out`, by path and with the reason.

    Without `row_options`, the columns start_time, end_time and num_repeats are ignored.
    """
    left_out = {} if left_out is None else left_out
    items = []
    for number, dataset in enumerate(config.mixture):
        if dataset.is_used:
            if Path(str(dataset.config.path)).expanduser().exists():
                logger.info("Listing the clips of %s.", dataset.config.path)
            records = read_records(dataset.config, row_options)
            # A dataset that is all test clips was asked for by name, so it is for training.
            is_split = not all(record.held_out for record in records)
            rows = _used(records, dataset.config, left_out)
            items += [Item(record, record.held_out and is_split, number) for record in rows]
    if not items:
        raise UserError(f"Every row of {config.source} has num_repeats 0. Raise some to 1 or more.")
    if config.validation_path is not None:
        items = _with_validation_path(config, items, left_out, row_options)
    for item in items if left_out else ():  # Another dataset may use what one leaves out.
        left_out.pop(item.record.label, None)
    return items


def read_records(config: DataConfig, row_options: bool = True) -> Records:
    return read_dataset(
        str(config.path),
        path_column=config.path_column,
        caption_column=config.caption_column,
        video_dir=config.video_dir,
        encoding=config.encoding,
        time_ranges=config.time_ranges and row_options,
        repeats=row_options,
    )


def any_file_present(items: list[Item]) -> bool:
    return any(map(os.path.exists, (item.record.file for item in items if not item.held_out)))


def survey(items: list[Item], recipe: Recipe) -> str:
    """Stamp the items in place. The hash that is returned changes with any file, row or split."""
    state = hashlib.sha256()
    for number, item in enumerate(tqdm(items, "Checking files", delay=2, leave=False)):
        record, place = item.record, (item.dataset, item.held_out)
        try:
            stamp, fault = recipe.parts[item.dataset].stamp(record, place), ""
        except OSError as error:
            stamp, fault = "", describe(error)
        except ValueError:  # The name holds a character that no path can.
            stamp, fault = "", "missing"
        items[number] = Item(record, item.held_out, item.dataset, stamp, fault)
        state.update(ascii((record.name, record.caption, record.repeats, place, stamp)).encode())
    return state.hexdigest()


def _used(records: Records, config: DataConfig, left_out: dict[str, str]) -> list[Record]:
    """The rows that are to be used, with the caption prefix."""
    left_out.update(records.left_out)
    used = []
    for record in records:
        if not record.repeats:
            left_out[record.label] = "no repeats: its num_repeats is 0"
        elif config.caption_prefix:
            caption = f"{config.caption_prefix.strip()} {record.caption.strip()}".strip()
            used.append(replace(record, caption=caption))
        else:
            used.append(record)
    return used


def _with_validation_path(
    config: DataConfig, items: list[Item], left_out: dict[str, str], row_options: bool
) -> list[Item]:
    """Add the clips of data.validation_path, which are read like those of the first dataset."""
    first = items[0].dataset
    like = replace(config.mixture[first].config, path=config.validation_path)
    try:
        held_out = _used(_read_held_out(like, row_options), like, left_out)
    except NoClips as error:
        if not any_file_present(items):
            raise
        raise UserError(f"data.validation_path: {error}") from error
    by_path = defaultdict(list)
    for record in held_out:
        by_path[record.path].append(record)
    training = []
    for item in items:
        if item.held_out:
            left_out[item.record.label] = "held out: data.validation_path is used instead"
        elif not any(map(item.record.overlaps, by_path.get(item.record.path, ()))):
            training.append(item)
    if not training:
        raise UserError(
            f"data.validation_path={config.validation_path} lists every clip of data.path. "
            "Set it to other clips, or to null to have some held out."
        )
    return training + [Item(record, True, first) for record in held_out]


def _read_held_out(config: DataConfig, row_options: bool) -> Records:
    """Read the validation set, whose videos may be in data.video_dir or in its own folder."""

    def are_inside(records: Records) -> bool:
        return any(not r.name.startswith("/") and Path(r.file).exists() for r in records)

    records = read_records(config, row_options)
    is_folder = Path(str(config.path)).expanduser().is_dir()
    # A folder that holds its own videos wins, since they may be named like the training ones.
    if config.video_dir is not None and (is_folder or not are_inside(records)):
        with suppress(UserError):
            if are_inside(own := read_records(replace(config, video_dir=None), row_options)):
                return own
    return records
