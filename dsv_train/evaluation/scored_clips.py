"""Which videos are scored, and which of their frames."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dsv_train.data.data_config import DataConfig, Size
from dsv_train.data.decode.pool import DecoderPool, default_workers
from dsv_train.data.decode.video import BadClip, play
from dsv_train.data.manifests.records import Record

_BATCH = 8


def shuffled(records: Sequence[Record]) -> Iterator[Record]:
    """In a fixed random order, because manifests are often sorted by class."""
    return (records[int(index)] for index in np.random.RandomState(0).permutation(len(records)))


def frames_across(record: Record, count: int) -> np.ndarray:
    """uint8 [up to `count`, H, W, 3], evenly spaced from the first frame to the last."""
    with play(record.path, record.span) as playback:
        shown = list(playback.frames)
        chosen = np.linspace(0, len(shown) - 1, min(count, len(shown))).round().astype(int)
        return np.stack([shown[index].rgb() for index in chosen])


def opening_frames(
    records: Sequence[Record], limit: int, size: Size, data: DataConfig, faults: list[BadClip]
) -> Iterator[Tensor]:
    """The start of up to `limit` videos, cut as for training, in batches [B, T, H, W, 3].

    Unusable videos are added to `faults`, and later ones take their place.
    """
    waiting, workers = shuffled(records), min(_BATCH, default_workers())
    pool, wanted = DecoderPool(workers, data.decode_timeout), min(limit, len(records))

    def read(record: Record) -> np.ndarray | BadClip:
        try:
            frames = pool.read(record, [size], data.fps).frames
        except BadClip as fault:
            return fault
        return BadClip(record.path, "too short: an image") if len(frames) < size.frames else frames

    bar = tqdm(total=wanted, unit="clip", disable=None, leave=False)
    with closing(pool), bar:
        while outcomes := list(pool.threads.map(read, islice(waiting, min(_BATCH, wanted)))):
            faults += [each for each in outcomes if isinstance(each, BadClip)]
            if clips := [each for each in outcomes if isinstance(each, np.ndarray)]:
                yield torch.from_numpy(np.stack(clips))
                wanted -= len(clips)
                bar.update(len(clips))
