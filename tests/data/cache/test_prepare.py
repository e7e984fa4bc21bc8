import csv
import errno
import gc
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from dsv_train.commands import prepare as command
from dsv_train.configs.load import load_config
from dsv_train.data import DataConfig, LatentCache, Loader, builtin, read_dataset
from dsv_train.data.cache import encode_clips as encoding
from dsv_train.data.cache import shards
from dsv_train.data.cache.inventory import list_clips
from dsv_train.data.cache.splits import split
from dsv_train.data.encoders.codec import PixelCodec
from dsv_train.data.encoders.text import HashedWords
from dsv_train.errors import UserError
from tests.data.conftest import contents, files, held_out, run_prepare
from tests.data.media import counter, numbers, write_dataset, write_manifest, write_video


@pytest.mark.parametrize("text_format", ["plain", "wan"])
def test_the_log_counts_only_the_datasets_captions(clips, cache, decoded, caplog, text_format):
    with caplog.at_level("INFO", "dsv_train"):
        run_prepare(clips, cache, text_format=text_format)
    assert "5 of the dataset's 5 files or time ranges, and 5 of its 5 distinct" in caplog.text
    assert ("The empty caption is encoded too" in caplog.text) == (text_format == "wan")


def test_clips_come_back_from_the_cache(clips, cache):
    prepared = run_prepare(clips, cache)
    assert contents(prepared) == {f"{n}.mp4": (f"clip {n}", [*range(n, n + 4)]) for n in range(5)}
    assert (prepared.num_train, prepared.num_validation, prepared.fps) == (4, 1, 10)
    for clip in range(5):
        (expected,) = prepared.text_encoder().encode([prepared.caption(clip)])
        assert torch.equal(prepared.text(clip), expected.half())
    with Image.open(cache / "contact_sheet.png") as sheet:
        strip = np.asarray(sheet)[80, 64:512:128]
    assert numbers(strip) == contents(prepared)[prepared.name(0)][1]


def test_only_what_changed_is_encoded_again(clips, cache, decoded):
    first = run_prepare(clips, cache)
    before = files(cache)
    decoded.clear()
    assert run_prepare(clips, cache).fingerprint == first.fingerprint
    assert files(cache) == before

    copy = shutil.copytree(clips, clips.with_name("copy"), copy_function=shutil.copy)
    write_manifest(copy, {f"{n}.mp4": f"clip {n}" for n in (4, 2, 0, 1, 3)})
    assert run_prepare(copy, cache).fingerprint == first.fingerprint
    assert not decoded

    status = (copy / "1.mp4").stat()
    write_video(copy / "1.mp4", counter(4, start=20))
    os.utime(copy / "1.mp4", ns=(status.st_atime_ns, status.st_mtime_ns))
    write_manifest(copy, {"0.mp4": "new", "1.mp4": "clip 1", "2.mp4": "clip 2"})
    changed = run_prepare(copy, cache)
    assert decoded == ["1.mp4"]
    assert contents(changed) == {
        "0.mp4": ("new", [0, 1, 2, 3]),
        "1.mp4": ("clip 1", [20, 21, 22, 23]),
        "2.mp4": ("clip 2", [2, 3, 4, 5]),
    }
    assert changed.fingerprint != first.fingerprint
    assert len(shards.Contents().update(cache / "text").entries) == 6
    assert contents(first)["1.mp4"] == ("clip 1", [1, 2, 3, 4])  # For a run that has it open.


@pytest.mark.parametrize(
    "change, shape, frames",
    [
        ({"frames": 2}, (2, 4, 4), [0, 1]),
        ({"height": 24}, (4, 6, 4), [0, 1, 2, 3]),
        ({"width": 8}, (4, 4, 2), [0, 1, 2, 3]),
        ({"fps": 20}, (4, 4, 4), [0, 0, 1, 1]),
    ],
)
def test_other_settings_are_not_served_stale(clips, cache, decoded, change, shape, frames):
    first, change = run_prepare(clips, cache), change | {"max_windows": 1}
    second = run_prepare(clips, cache, **change)
    assert (second.shapes, contents(second)["0.mp4"][1]) == ([shape], frames)
    assert second.fingerprint != first.fingerprint
    for name in (cache / "unused.txt").read_text().split():
        (cache / name).unlink()
    assert contents(run_prepare(clips, cache, **change)) == contents(second)
    assert len(decoded) == 10


def test_bad_clips_are_skipped_and_listed(clips, cache, decoded, caplog):
    (clips / "1.mp4").write_text("<html>")
    (clips / "2.mp4").unlink()
    write_video(clips / "3.mp4", counter(3))
    with pytest.raises(UserError, match=r"(?s)3 of 5 .*max_skipped.*1\.mp4: broken.*data\.frames"):
        run_prepare(clips, cache)
    assert set(contents(run_prepare(clips, cache, max_skipped=0.6))) == {"0.mp4", "4.mp4"}
    assert len(decoded) == 4  # The second run tried none again.
    assert "Skipped 3 of the listed clips" in caplog.text
    with (cache / "skipped.csv").open() as file:
        listed = {Path(row["path"]).name: row["reason"] for row in csv.DictReader(file)}
    kinds = {name: reason.partition(":")[0] for name, reason in listed.items()}
    assert kinds == {"1.mp4": "broken", "2.mp4": "missing", "3.mp4": "too short"}

    write_video(clips / "1.mp4", counter(4))
    assert "1.mp4" in contents(run_prepare(clips, cache))
    with pytest.raises(UserError, match=r"(?s)No clip is usable.*0\.mp4: too short: 4 frames"):
        run_prepare(clips, cache, frames=9, max_skipped=1)
    assert LatentCache(cache).shapes == [(4, 4, 4)]


def test_a_bad_path_is_blamed_on_the_dataset_or_the_cache_as_it_should_be(clips, cache):
    too_long = cache.with_name("x" * 300)
    with pytest.raises(UserError, match="x cannot be used: File name too long"):
        run_prepare(too_long, cache)
    with pytest.raises(UserError, match=r"data\.cache=.*x cannot be written"):
        run_prepare(clips, too_long)


def test_a_read_error_is_not_held_against_a_file(clips, cache, decoded, monkeypatch):
    real = encoding.content_digest

    def flaky(path, span):
        if path.name == "1.mp4":
            raise OSError(errno.EIO, "Input/output error")
        return real(path, span)

    with monkeypatch.context() as patch:
        patch.setattr(encoding, "content_digest", flaky)
        assert "1.mp4" not in contents(run_prepare(clips, cache))
    assert "1.mp4" in contents(run_prepare(clips, cache))


def test_buckets_and_images(tmp_path, cache, decoded):
    folder = tmp_path / "mixed"
    write_video(folder / "wide.mp4", counter(9, 32, 64))
    write_video(folder / "short.mp4", counter(5, 32, 64))
    write_video(folder / "tall.mp4", counter(9, 64, 32))
    Image.fromarray(counter(1, 60, 30)[0]).save(folder / "still.png")
    buckets = ["8x16x32", "4x16x32", "4x32x16"]
    prepared = run_prepare(folder, cache, buckets=buckets)
    sizes = {prepared.name(c): str(prepared.sizes[b]) for c, b in enumerate(prepared.buckets)}
    assert sizes == {
        "wide.mp4": "8x16x32",
        "short.mp4": "4x16x32",
        "tall.mp4": "4x32x16",
        "still.png": "1x32x16",
    }
    assert "still.png" not in contents(run_prepare(folder, cache, (2, 2, 2), buckets=buckets))


def test_tar_members_are_prepared(clips, cache, tmp_path, decoded):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for n in 1, 2:
            (clips / f"{n}.txt").write_text(f"member {n}")
            tar.add(clips / f"{n}.mp4", f"{n}.mp4")
            tar.add(clips / f"{n}.txt", f"{n}.txt")
    assert contents(run_prepare(tmp_path / "0.tar", cache)) == {
        "0.tar/1.mp4": ("member 1", [1, 2, 3, 4]),
        "0.tar/2.mp4": ("member 2", [2, 3, 4, 5]),
    }


def test_the_split_is_stable_as_clips_are_added():
    def held(count, fraction=0.05):
        hashes = sorted(shards.digest(f"{n}.mp4") for n in range(count))
        return {h for h, out in zip(hashes, split(hashes, fraction), strict=True) if out}

    assert [len(held(count)) for count in (1, 2, 3, 4)] == [0, 0, 0, 1]
    assert (len(held(4, 0.9999)), len(held(100, 0))) == (3, 0)
    assert 400 < len(held(10_000)) < 600
    assert held(1000) == held(10_000) & {shards.digest(f"{n}.mp4") for n in range(1000)}


def test_a_given_split_is_kept(clips, cache, tmp_path, decoded):
    other = write_dataset(tmp_path / "other", 2, first=10)
    prepared = run_prepare(clips, cache, validation_path=str(other))
    assert (prepared.num_train, held_out(prepared)) == (5, {"10.mp4", "11.mp4"})

    (clips / "some.csv").write_text("path,text\n3.mp4,clip 3\n")
    prepared = run_prepare(clips, cache, validation_path=str(clips / "some.csv"))
    assert (prepared.num_train, held_out(prepared)) == (4, {"3.mp4"})

    write_dataset(tmp_path / "set/train", 4)
    write_dataset(tmp_path / "set/test", 1, first=7)
    prepared = run_prepare(tmp_path / "set", cache)
    assert (prepared.num_train, held_out(prepared)) == (4, {"test/7.mp4"})


@pytest.mark.parametrize(
    "held, first, expected", [("other", 0, 0), ("other/metadata.csv", 10, 10), ("lists", 10, 3)]
)
def test_held_out_videos_may_lie_outside_video_dir(held, first, expected, clips, tmp_path):
    write_dataset(tmp_path / "other", 1, first=first)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/metadata.csv").write_text("path,text\n3.mp4,clip 3\n")
    config = DataConfig(path=str(clips), video_dir=str(clips), validation_path=f"{tmp_path}/{held}")
    (path,) = (item.record.path for item in list_clips(config) if item.held_out)
    assert path == (clips if held == "lists" else tmp_path / "other") / f"{expected}.mp4"


def test_a_cache_trains_without_its_videos(clips, cache, tmp_path, decoded):
    expected = contents(run_prepare(clips, cache))
    cache = cache.rename(tmp_path / "moved")
    before = files(cache)
    for video in clips.glob("*.mp4"):
        video.unlink()
    assert contents(run_prepare(clips, cache)) == expected
    shutil.rmtree(clips)
    assert contents(run_prepare(clips, cache)) == expected
    assert contents(run_prepare(None, cache, frames=16, height=64, width=64)) == expected

    for path in clips, None:
        with pytest.raises(UserError, match=r"for data\.height=32\. .* with data\.height=16"):
            run_prepare(path, cache, height=32)
    with pytest.raises(UserError, match="does not divide"):
        run_prepare(None, cache, patch=(3, 2, 2))
    with pytest.raises(UserError, match="typo does not exist"):
        run_prepare(tmp_path / "typo", cache)
    assert files(cache) == before


@pytest.mark.parametrize("part", ["latents/*", "text/*", "index.safetensors"])
def test_damage_is_named_and_mended(clips, cache, decoded, part):
    expected = contents(run_prepare(clips, cache))
    (file,) = cache.glob(part)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"(cut short|damaged).*dsv prepare"):
        run_prepare(None, cache)
    assert contents(run_prepare(clips, cache)) == expected
    LatentCache(cache).check_shards()


def test_other_folders_and_later_formats_are_left_alone(clips, cache, decoded):
    before = files(clips)
    with pytest.raises(UserError, match="not a latent cache and holds other files"):
        run_prepare(clips, clips)
    assert files(clips) == before
    run_prepare(clips, cache)
    (cache / "dsv_cache.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        run_prepare(clips, cache)


def test_a_second_run_waits_for_the_first(clips, cache, decoded, caplog):
    cache.mkdir()
    with FileLock(cache / ".lock"):
        second = threading.Thread(target=run_prepare, args=(clips, cache))
        second.start()
        while "Waiting" not in caplog.text and second.is_alive():
            second.join(0.01)
        assert not decoded
    second.join()
    assert len(decoded) == 5


KILLED_AT_THIRD_SHARD = """
import os, pathlib, signal, sys
from dsv_train.data.cache import shards
from tests.data.conftest import run_prepare
shards.SHARD_BYTES = 1
write = pathlib.Path.write_bytes
def write_or_die(path, data):
    if path.parent.name == "latents" and len(list(path.parent.iterdir())) == 2:
        write(path, data[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, data)
pathlib.Path.write_bytes = write_or_die
run_prepare(*sys.argv[1:])
"""


def test_a_killed_run_resumes(clips, cache, tmp_path, decoded):
    killed = [sys.executable, "-c", KILLED_AT_THIRD_SHARD, clips, cache]
    assert subprocess.run(killed, cwd=Path(__file__).parents[3]).returncode == -9
    with pytest.raises(UserError, match="unfinished"):
        run_prepare(None, cache)
    resumed = run_prepare(clips, cache)
    assert len(decoded) == 3
    assert not list(cache.rglob("*.partial"))
    assert contents(resumed) == contents(run_prepare(clips, tmp_path / "unbroken"))


def test_the_built_in_clips_do_what_their_captions_say(cache, decoded):
    prepared = run_prepare(None, cache, frames=2, height=32, width=32)
    assert prepared.num_train + prepared.num_validation == 96
    assert 0 < prepared.num_validation < 12
    (folder,) = (cache / "builtin").iterdir()
    assert len({record.caption for record in read_dataset(folder)}) == 96
    moves = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
    for clip in range(96):
        _, colour, _, _, direction = prepared.caption(clip).split()
        frames = prepared.codec().decode(prepared.latent(clip)[None])[0].numpy().astype(int)
        distance = np.abs(frames - builtin.COLOURS[colour]).max(-1)
        start, end = (np.argwhere(d <= max(d.min(), 45)).mean(0) for d in distance)
        assert tuple(np.round((end - start) / 18)) == moves[direction]
    (batch,) = next(Loader(prepared, seed=0, global_batch=90, micro_batch=90).steps(0))
    assert 0.8 < batch.latents.std() < 1.25


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"frames": 0}, r"data\.frames=0"),
        ({"fps": float("nan")}, r"data\.fps=nan"),
        ({"validation_fraction": 1.0}, r"data\.validation_fraction"),
        ({"encoding": "ansi?"}, r"data\.encoding=ansi\? is not a text encoding"),
        ({"path": ""}, r"data\.path is empty"),
        ({"buckets": ["64x64"]}, "FRAMESxHEIGHTxWIDTH"),
    ],
)
def test_impossible_settings_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**keys)


def test_an_illegal_size_stops_before_any_work(cache):
    with pytest.raises(UserError, match=r"Set data\.height to 56 or 64"):
        run_prepare(None, cache, height=63)
    assert not cache.exists()


def test_every_real_clip_is_usable(real_data, cache):
    prepared = run_prepare(real_data / "clips", cache, frames=32, max_windows=1)
    assert prepared.num_train + prepared.num_validation == 78
    (batch,) = next(Loader(prepared, seed=0, global_batch=75, micro_batch=75).steps(0))
    assert 0.8 < batch.latents.std() < 1.25


@pytest.mark.parametrize("preset, sizes", [("mixed", 4), ("wan_480p", 4)])
def test_presets_load(preset, sizes):
    assert len(load_config([f"data={preset}"]).data.sizes) == sizes


def test_the_command_prepares_into_the_run_folder(tmp_path, decoded):
    buckets = "data.buckets=[2x16x16,2x16x32,1x16x16]"
    command.run(load_config([f"run.dir={tmp_path}", buckets]))
    cache = LatentCache(tmp_path / "cache")
    assert list(map(str, cache.sizes)) == ["1x16x16", "2x16x16", "2x16x32"]
    assert np.bincount(cache.buckets).tolist() == [32, 32, 32]


def test_one_encoder_at_a_time_is_loaded_and_none_is_left(clips, cache, decoded, monkeypatch):
    loaded = []

    def with_a_cycle(init):
        def load(self, *arguments):
            assert not any(each() for each in loaded)
            init(self, *arguments)
            self.itself = self
            loaded.append(weakref.ref(self))

        return load

    for encoder in PixelCodec, HashedWords:
        monkeypatch.setattr(encoder, "__init__", with_a_cycle(encoder.__init__))
    gc.disable()
    try:
        run_prepare(clips, cache)
    finally:
        gc.enable()
    assert [each() for each in loaded] == [None] * 3  # The third drew the contact sheet.
