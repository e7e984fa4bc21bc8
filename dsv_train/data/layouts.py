"""Find how a dataset is laid out, and list its clips."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

from dsv_train.data.records import Record, Records
from dsv_train.errors import UserError


def read_dataset(
    path: str | os.PathLike[str],
    *,
    path_column: str | None = None,
    caption_column: str | None = None,
    video_dir: str | os.PathLike[str] | None = None,
) -> Sequence[Record]:
    """List the clips and captions of a folder with a metadata.csv. No video is opened."""
    path = Path(path).expanduser().absolute()
    manifest = path / "metadata.csv" if path.is_dir() else path
    if not manifest.is_file():
        raise UserError(f"{manifest} does not exist. Name a folder with a metadata.csv.")
    records = Records(Path(video_dir) if video_dir else manifest.parent)
    with manifest.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            records.add(row[path_column or "file_name"], row[caption_column or "text"])
    return records
