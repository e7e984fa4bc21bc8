"""A cache serves only what it stored, loses nothing, and works on shared file systems."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from dsv_train.data import LatentCache
from dsv_train.data.cache import preparation, shards
from dsv_train.data.cache.indexes import INDEX, read_index
from dsv_train.data.cache.standalone import open_for_run
from dsv_train.errors import UserError
from dsv_train.storage import partial_path
from tests.data.conftest import contents, files, held_out, run_prepare, trained

VERSION_1 = Path(__file__).parents[1] / "cache_v1"
SOURCE = VERSION_1.with_name("cache_v1_source")
BUCKETS = ["1x8x16", "2x16x16"]


def overwrite_end(path, data):
    path.write_bytes(path.read_bytes()[: -len(data)] + data)


def read_everything(cache):
    return [(cache.latent(n).tolist(), cache.text(n).tolist()) for n in range(len(cache.buckets))]


@pytest.mark.parametrize("part", ["latents", "text"])
def test_a_changed_value_is_never_served_and_is_encoded_again(clips, cache, decoded, part):
    expected = read_everything(run_prepare(clips, cache))
    (shard,) = (cache / part).iterdir()
    overwrite_end(shard, b"\1")
    with pytest.raises(UserError, match=rf"{shard.name} cannot be read \(it is damaged"):
        read_everything(run_prepare(None, cache))
    decoded.clear()
    assert read_everything(run_prepare(clips, cache)) == expected
    assert len(decoded) == (part == "latents")
    before = files(cache)
    run_prepare(clips, cache)
    assert files(cache) == before


def test_damage_that_leaves_no_trace_is_repaired_once_it_was_read(clips, cache, decoded):
    prepared = run_prepare(clips, cache)
    expected = read_everything(prepared)
    (shard,) = (cache / "latents").iterdir()
    stamp = shards.shard_stamp(shard)
    prepared._columns["latent_checksum"][0] ^= 1  # As if a bit had flipped on the disk.
    with pytest.raises(UserError, match="damaged"):
        prepared.latent(0)
    assert shards.shard_stamp(shard) != stamp
    assert read_everything(run_prepare(clips, cache)) == expected


def test_a_zeroed_shard_is_refused_at_the_start_or_encoded_again(clips, cache, decoded):
    expected = contents(run_prepare(clips, cache))
    (shard,) = (cache / "latents").iterdir()
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(UserError, match=f"{shard.name} is missing, cut short or damaged"):
        run_prepare(None, cache)
    assert contents(run_prepare(clips, cache)) == expected


def test_a_changed_index_is_refused(clips, cache, decoded):
    run_prepare(clips, cache)
    overwrite_end(cache / "index.safetensors", b"\1" * 5)
    with pytest.raises(UserError, match="its index is damaged"):
        LatentCache(cache)
    assert contents(run_prepare(clips, cache)) == contents(LatentCache(cache))


def test_zeros_are_found_in_a_cache_that_has_no_checksums(cache):
    shutil.copytree(VERSION_1, cache)
    overwrite_end(*(cache / "text").iterdir(), bytes(512))
    with pytest.raises(UserError, match="has been zeroed"):
        read_everything(LatentCache(cache))


def test_an_old_cache_keeps_all_latents_but_those_that_were_wrong(cache, decoded):
    old = LatentCache(shutil.copytree(VERSION_1, cache))
    new = run_prepare(SOURCE, cache, buckets=BUCKETS)
    names = [old.name(clip) for clip in range(6)]
    assert [new.name(clip) for clip in range(6)] == names
    changed = {name for n, name in enumerate(names) if not old.latent(n).equal(new.latent(n))}
    assert changed == {"clear.png", "3.mp4"}  # Transparent, and at 20 fps among clips at 10.
    _, written = sorted((cache / "latents").iterdir())
    with safe_open(written, "numpy") as shard:
        assert len(shard.keys()) == 2
    assert (new._columns["latent_checksum"] >= 0).all()

    resumed = run_prepare(SOURCE, cache, buckets=BUCKETS, saved=old.description)
    assert contents(resumed)["3.mp4"] == contents(old)["3.mp4"] != contents(new)["3.mp4"]
    alone = run_prepare(None, cache, frames=16, height=64, width=64, saved=old.description)
    assert read_everything(alone) == read_everything(old)


def test_an_old_cache_does_not_validate_on_a_copy_of_a_training_clip(cache):
    shutil.copytree(VERSION_1, cache)
    description, columns = read_index(cache, INDEX)
    original, copy = np.flatnonzero(~columns["validation"] & (columns["bucket"] == 1))[:2]
    columns["validation"][copy] = True
    columns["latent_offset"][copy] = columns["latent_offset"][original]
    description["report"]["leaked"] = 1
    save_file(columns, cache / INDEX, {"description": json.dumps(description)})
    assert len(held_out(LatentCache(cache))) == 2
    opened = run_prepare(None, cache, frames=16, height=64, width=64)
    assert (held_out(opened), trained(opened)) == ({"0.mp4"}, trained(LatentCache(cache)))


def test_a_cache_of_links_leaves_their_targets_alone(clips, cache, decoded, tmp_path):
    run_prepare(clips, cache)
    before, linked = files(cache), tmp_path / "linked"
    shutil.copytree(cache, linked, copy_function=os.symlink)
    run_prepare(clips, linked, frames=2)
    assert files(cache) == before


def test_a_second_size_leaves_the_first_to_its_run(clips, cache, decoded):
    first = run_prepare(clips, cache)
    expected, saved = contents(first), first.description
    second = run_prepare(clips, cache, frames=2)
    assert (cache / "unused.txt").read_text() == ""
    assert LatentCache(cache).fingerprint == second.fingerprint
    assert contents(open_for_run(cache, saved)) == expected

    shutil.rmtree(clips)
    defaults = {"frames": 16, "height": 64, "width": 64}
    assert contents(run_prepare(None, cache, saved=saved, **defaults)) == expected
    assert contents(run_prepare(None, cache)) == contents(run_prepare(clips, cache)) == expected
    assert run_prepare(None, cache, **defaults).fingerprint == second.fingerprint


def test_a_size_is_given_up_by_deleting_the_indexes(clips, cache, decoded):
    first = run_prepare(clips, cache)
    run_prepare(clips, cache, frames=2)
    shutil.rmtree(cache / "indexes")
    (cache / "index.safetensors").unlink()
    decoded.clear()
    run_prepare(clips, cache)
    (unused,) = (cache / "unused.txt").read_text().split()
    (cache / unused).unlink()
    assert contents(LatentCache(cache)) == contents(first) and not decoded


def test_only_our_own_temporary_files_are_deleted(clips, cache, decoded):
    run_prepare(clips, cache)
    theirs = [cache / name for name in (".notes.partial", ".stop", "latents/.a.partial", "a.txt")]
    ours = partial_path(cache / "latents")
    for path in *theirs, ours:
        path.touch()
    assert len(contents(run_prepare(clips, cache, frames=2))) == 5
    assert all(path.exists() for path in theirs) and not ours.exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_nothing_waits_or_is_deleted(clips, cache, decoded, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    cache.mkdir()
    (cache / ".lock").write_text("123\nanother-host\n")
    (in_progress := partial_path(cache)).touch()
    assert len(contents(run_prepare(clips, cache))) == 5
    assert in_progress.exists()


def test_shards_of_other_nodes_are_found_before_a_listing_shows_them(
    clips, cache, decoded, monkeypatch
):
    glob = Path.glob
    monkeypatch.setattr(
        Path, "glob", lambda path, pattern: [] if path.parent == cache else glob(path, pattern)
    )
    assert len(contents(run_prepare(clips, cache))) == 5


def test_a_rank_waits_until_nfs_shows_the_cache(clips, cache, tmp_path, decoded, monkeypatch):
    old = shutil.copytree(run_prepare(clips, cache).folder, tmp_path / "old")
    (clips / "1.mp4").unlink()
    new, view, waited = run_prepare(clips, cache), tmp_path / "view", []

    def sleep(seconds):
        """The node first sees no cache, then an old index, and after two minutes the new one."""
        waited.append(seconds)
        if sum(waited) in (60, 120):
            shutil.copytree(old if sum(waited) == 60 else cache, view, dirs_exist_ok=True)

    monkeypatch.setattr("time.sleep", sleep)
    preparation._check_shared(view, rank=8)
    opened = preparation._open_shared(view, new.index, new.description, rank=8)
    assert (contents(opened), sum(waited)) == (contents(new), 120)
    with pytest.raises(UserError, match=r"Rank 8 cannot see data\.cache"):
        preparation._check_shared(tmp_path / "elsewhere", rank=8)
