from contextlib import closing, suppress

import pytest
import torch

from dsv_train.data import DataConfig, prepare
from dsv_train.data.cache import encode_clips as encoding
from dsv_train.data.decode.clips import Cut, cut_clip
from dsv_train.data.decode.player import Player
from dsv_train.errors import UserError
from tests.data.media import numbers, write_dataset


def run_prepare(path, cache, patch=(1, 2, 2), saved=None, validates=True, **keys):
    keys = {"frames": 4, "height": 16, "width": 16} | keys
    config = DataConfig(path=path and str(path), cache=str(cache), **keys)
    device = torch.device("cpu")
    return prepare(config, patch=patch, device=device, saved=saved, validates=validates)


def contents(cache):
    """Each file's caption, and the frame numbers of its first clip as decoded from the cache."""
    used = [*cache.train_clips, *cache.validation_clips]
    return {
        cache.name(clip): (cache.caption(clip), frame_numbers(cache, clip))
        for clip in used
        if cache.column("start")[clip] == 0
    }


def frame_numbers(cache, clip):
    return numbers(cache.codec().decode(cache.latent(clip)[None])[0].numpy())


def held_out(cache):
    return {cache.name(clip) for clip in cache.validation_clips}


def trained(cache):
    return {cache.name(clip) for clip in cache.train_clips}


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def clips(tmp_path):
    return write_dataset(tmp_path / "clips", 5)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def frame_rate_or_none(record):
    with suppress(UserError), closing(Player(record.path, record.span)) as player:
        return player.frame_rate


@pytest.fixture
def decoded(monkeypatch):
    """The names of the clips that get decoded, in this process to spare the start of others."""
    names = []

    def read(_, record, sizes, fps, window=0):
        names.append(record.name)
        with closing(Player(record.path, record.span)) as player:
            return cut_clip(player, Cut(sizes, fps, record.start, record.end, window))

    monkeypatch.setattr(encoding.DecoderPool, "read", read)
    monkeypatch.setattr(
        encoding.DecoderPool, "frame_rate", lambda _, record: frame_rate_or_none(record)
    )
    return names
