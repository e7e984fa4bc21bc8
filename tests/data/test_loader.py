from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from dsv_train.data import LatentCache, Loader, validation_batches
from dsv_train.data.sample_order import Mix, SampleOrder
from dsv_train.errors import UserError
from tests.data.conftest import run_prepare
from tests.data.media import counter, numbers, write_dataset, write_manifest, write_video

VERSION_1 = Path(__file__).with_name("cache_v1")


def make_cache(folder, **keys):
    """Clip n starts at frame number n and has n words. Even ones are long, odd ones short."""
    for n in range(20):
        write_video(folder / f"clips/{n}.mp4", counter(2 if n % 2 else 4, start=n))
    write_manifest(folder / "clips", {f"{n}.mp4": "word " * n for n in range(20)})
    return run_prepare(folder / "clips", folder / "cache", validation_fraction=0.3, **keys)


@pytest.fixture(scope="module")
def uniform(tmp_path_factory):
    return make_cache(tmp_path_factory.mktemp("uniform"), frames=2)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return make_cache(tmp_path_factory.mktemp("mixed"), buckets=["2x16x16", "4x16x16"])


def take(cache, steps, position=0, **keys):
    keys = {"seed": 3, "global_batch": 6, "micro_batch": 6, "workers": 0} | keys
    return list(islice(Loader(cache, **keys).steps(position), steps))


def samples(steps):
    batches = [batch for step in steps for batch in step]
    return [pair for batch in batches for pair in zip(batch.places, batch.names, strict=True)]


def test_a_batch_holds_the_clips_it_names(mixed):
    for (batch,) in take(mixed, 8, workers=2):
        assert (batch.latents.dtype, batch.text.shape) == (torch.float32, (6, 32, mixed.text_dim))
        for row, name in enumerate(batch.names):
            n = int(name.removesuffix(".mp4"))
            frames = mixed.codec().decode(batch.latents)[row].numpy()
            assert numbers(frames) == list(range(n, n + (2 if n % 2 else 4)))
            (tokens,) = mixed.text_encoder().encode(["word " * n])
            assert batch.text_mask[row].tolist() == [i <= n for i in range(32)]
            assert torch.equal(batch.text[row, : n + 1], tokens.half().float())
            assert not batch.text[row, n + 1 :].any()


@pytest.mark.parametrize(
    "ranks, micro_batch, workers", [(1, 4, 1), (2, 2, 2), (3, 1, 3), (6, 5, 0)]
)
def test_a_resume_on_any_layout_continues_the_same_order(mixed, ranks, micro_batch, workers):
    expected = take(mixed, 12)[5:]
    keys = {"data_ranks": ranks, "micro_batch": micro_batch, "workers": workers}
    by_rank = [take(mixed, 7, position=30, data_rank=rank, **keys) for rank in range(ranks)]
    for whole, *parts in zip(expected, *by_rank, strict=True):
        assert samples(parts) == samples([whole])
        assert len({tuple(batch.latents.shape for batch in part) for part in parts}) == 1
        assert max(len(batch.names) for batch in parts[0]) <= micro_batch


def test_with_one_bucket_epochs_are_whole_whatever_the_batch(uniform):
    size = uniform.num_train
    stream = samples(take(uniform, size, global_batch=3))
    assert [place for place, _ in stream] == list(range(3 * size))
    epochs = [tuple(name for _, name in stream[i * size : (i + 1) * size]) for i in range(3)]
    assert len(set(epochs)) == 3
    assert all(sorted(e) == sorted(map(uniform.name, uniform.train_clips)) for e in epochs)
    assert samples(take(uniform, 4, position=7, global_batch=5)) == stream[7:27]
    assert samples(take(uniform, size, global_batch=3, seed=4)) != stream


@pytest.mark.parametrize("sizes", [(5, 3, 1), (1, 1), (40, 2, 0, 9)])
@pytest.mark.parametrize("count", [1, 4])
def test_buckets_show_every_clip_equally_often(sizes, count):
    buckets = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    order = SampleOrder(buckets, 1, Mix(np.zeros(sum(sizes), int), np.ones(sum(sizes), int)))
    steps = [order.step(step * count, count) for step in range(32 * sum(sizes))]
    assert all(any(set(step) <= set(bucket) for bucket in buckets) for step in steps)
    seen = Counter(clip for step in steps for clip in step)
    assert seen == dict.fromkeys(range(sum(sizes)), 32 * count)
    assert {step[0] in buckets[0] for step in steps[::2]} == {True, False}


def test_validation_clips_are_fixed_and_never_trained_on(mixed):
    def held(**keys):
        return sorted(samples([validation_batches(mixed, **keys)]))

    everything = held(micro_batch=4, limit=None)
    assert [place for place, _ in everything] == list(range(mixed.num_validation))
    assert held(micro_batch=1, limit=3) == everything[:3]
    trained = {name for _, name in samples(take(mixed, 32))}
    assert len(trained) == mixed.num_train
    assert trained.isdisjoint(name for _, name in everything)


@pytest.mark.parametrize("count", [1, 3])
def test_a_dataset_smaller_than_a_batch_trains(tmp_path, decoded, count):
    cache = run_prepare(write_dataset(tmp_path / "clips", count), tmp_path / "cache")
    assert set(Counter(take(cache, 1)[0][0].names).values()) == {6 // count}
    assert not list(validation_batches(cache, micro_batch=2, limit=8))


def test_a_shard_that_vanishes_is_named(tmp_path, decoded):
    cache = run_prepare(write_dataset(tmp_path / "clips", 1), tmp_path / "cache")
    (shard,) = (tmp_path / "cache/latents").iterdir()
    shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        take(cache, 1, workers=2)


@pytest.mark.gpu
def test_batches_are_pinned():
    (batch,) = take(LatentCache(VERSION_1), 1, workers=2)[0]
    assert batch.latents.is_pinned() and batch.text.is_pinned() and batch.text_mask.is_pinned()


def test_a_cache_of_format_version_1_opens_for_ever():
    """Commit 8429320 wrote the folder from cache_v1_source. Never regenerate it."""
    cache = run_prepare(None, VERSION_1, frames=16, height=64, width=64)
    assert (cache.shapes, cache.latent_channels, cache.text_dim) == (
        [(1, 2, 4), (2, 4, 4)],
        12,
        128,
    )
    assert cache.fingerprint == "87b90a4dce1d0a123798ac7de126d52f"
    (held_out,) = validation_batches(cache, micro_batch=1)
    assert held_out.names == ["0.mp4"]
    assert held_out.latents.mean().item() == pytest.approx(-1.5962, abs=1e-4)
    (tokens,) = cache.text_encoder().encode(["clip 0"])
    assert torch.equal(held_out.text[0, :3], tokens.half().float())
    # Checkpoints store only a position, so the order is part of the format.
    assert [name for _, name in samples(take(cache, 3, seed=0, global_batch=2))] == [
        *("clear.png", "solid.png", "3.mp4", "1.mp4", "1.mp4", "2.mp4"),
    ]
