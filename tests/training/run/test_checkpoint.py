"""The format: what it holds, what damage it shows, and that old ones still open."""

import json
import pickle
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dsv_train.data.cache.cache_keys import load_codec
from dsv_train.errors import UserError
from dsv_train.training.checkpoint import (
    Checkpoint,
    Saver,
    list_checkpoints,
    open_checkpoint,
    staging,
    take_snapshot,
)
from dsv_train.training.checkpoint.snapshot import live_tensors
from dsv_train.training.checkpoint.stored import DamagedCheckpoint
from tests.small_runs import SPARSE_FROM_STEP_2, load_checkpoint, small_trainer, take_steps
from tests.training.run.jobs import PATIENCE, finish_job
from tests.training.run.results import (
    STEPS,
    arguments,
    as_if_killed_after,
    assert_identical,
    files_of,
    saved_steps,
    tensors_of,
    train_here,
)

SHARD = "optimizer/rank00000-000.safetensors"


def copy_of(trainer):
    parts = live_tensors(trainer).items()
    return {part: {name: x.detach().clone() for name, x in some.items()} for part, some in parts}


def test_training_goes_on_while_a_save_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_FILE_BYTES", 2**16)
    trainer = small_trainer(f"run.dir={tmp_path}", *SPARSE_FROM_STEP_2)
    stepped = threading.Event()
    real = staging.Staging.write
    monkeypatch.setattr(
        staging.Staging, "write", lambda *args: stepped.wait(PATIENCE) and real(*args)
    )
    saver = Saver(trainer)
    take_steps(trainer, 2)
    expected = copy_of(trainer)
    saver.save(take_snapshot(trainer))
    third = take_steps(trainer, 1)
    assert saver.writing and not list_checkpoints(tmp_path)
    stepped.set()
    saver.wait()

    (path,) = list_checkpoints(tmp_path)
    assert len(list((path / "model").iterdir())) > 1
    torch.testing.assert_close(tensors_of(path), expected, rtol=0, atol=0)
    other = small_trainer(*SPARSE_FROM_STEP_2)
    load_checkpoint(other, path)
    assert take_steps(other, 1) == third


def test_sampling_needs_neither_a_trainer_nor_the_optimiser(tmp_path, unbroken):
    as_if_killed_after(STEPS, unbroken(4), tmp_path)
    shutil.rmtree(list_checkpoints(tmp_path)[-1] / "optimizer")
    checkpoint = open_checkpoint(tmp_path, parts=["ema", "predictors"])
    assert checkpoint.step == STEPS
    assert checkpoint.config.model.patch == (1, 1, 1)
    assert checkpoint.read("ema")["patch_in.weight"].shape == (48, 12)
    assert checkpoint.read("predictors")["weights"].shape == (2, 2, 3, 16, 8)
    assert [block["sparse"] for block in checkpoint.state["blocks"]] == [True, True]
    codec = load_codec(checkpoint.data["codec"], torch.device("cpu"))
    assert codec.decode(torch.zeros(1, 12, 3, 10, 10)).shape[1:4] == (3, 40, 40)


def test_the_shards_are_plain_safetensors(unbroken):
    checkpoint = open_checkpoint(unbroken(4))
    shards = [load_file(path) for path in sorted((checkpoint.path / "model").iterdir())]
    joined = {name: torch.cat([s[name] for s in shards if name in s]) for name in shards[0]}
    torch.testing.assert_close(joined, checkpoint.read("model"), rtol=0, atol=0)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def drop_a_line(path):
    path.write_text("".join(line for line in path.open() if SHARD not in line))


def alter_the_position(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"position": 0}))


@pytest.mark.parametrize(
    "name, damage",
    [
        *((name, harm) for name in (SHARD, "SHA256SUMS") for harm in (flip_a_bit, halve)),
        *((name, Path.unlink) for name in (SHARD, "state.json", "SHA256SUMS")),
        ("state.json", halve),
        ("state.json", alter_the_position),
        ("SHA256SUMS", drop_a_line),
        ("model/rank00001-000.safetensors", Path.touch),
        ("ema", shutil.rmtree),
    ],
)
def test_damage_to_any_file_is_found(name, damage, tmp_path, unbroken):
    path = shutil.copytree(list_checkpoints(unbroken(1))[-1], tmp_path / "copy")
    damage(path / name)
    with pytest.raises(DamagedCheckpoint, match="is damaged"):
        open_checkpoint(path)


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_damaged_checkpoints_are_set_aside_and_the_newest_valid_one_is_used(
    ranks, tmp_path, cache, unbroken
):
    as_if_killed_after(STEPS, unbroken(ranks), tmp_path)
    *_, valid, first, second = list_checkpoints(tmp_path)
    flip_a_bit(first / f"model/rank{ranks - 1:05d}-000.safetensors")
    (second / "state.json").unlink()
    log = finish_job(arguments(tmp_path, cache), ranks)
    assert f"{first} is damaged" in log and f"{second} is damaged" in log
    assert f"Resumed from {valid}" in log
    aside = sorted((tmp_path / "checkpoints.damaged").iterdir())
    assert [path.name for path in aside] == [first.name, second.name]
    assert_identical(tmp_path, unbroken(ranks))


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(tmp_path, cache, unbroken):
    as_if_killed_after(2, unbroken(1), tmp_path)
    for path in list_checkpoints(tmp_path):
        halve(path / SHARD)
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=r"No checkpoint in .* is valid"):
        train_here(tmp_path, cache)
    assert files_of(tmp_path) == before


def test_a_newer_format_is_refused_and_left_alone(tmp_path, cache, unbroken):
    as_if_killed_after(2, unbroken(1), tmp_path)
    (list_checkpoints(tmp_path)[-1] / "state.json").write_text('{"format_version": 99}')
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        train_here(tmp_path, cache)
    assert files_of(tmp_path) == before


def test_loading_unpickles_nothing(unbroken, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a checkpoint's bytes reached pickle")

    for name in "load", "loads", "Unpickler":
        monkeypatch.setattr(pickle, name, refuse)
    monkeypatch.setattr(torch, "load", refuse)
    assert list(tensors_of(unbroken(1))) == ["model", "ema", "optimizer", "predictors"]


def test_checkpoints_may_be_a_link_to_another_disk(tmp_path, cache):
    (tmp_path / "scratch/saves").mkdir(parents=True)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "scratch/saves")
    train_here(tmp_path / "run", cache, "trainer.steps=3", "checkpoint.every=1")
    assert saved_steps(tmp_path / "run") == [2, 3]
    (tmp_path / "scratch/saves/step_00000003/state.json").unlink()
    train_here(tmp_path / "run", cache, "trainer.steps=3")
    assert (tmp_path / "scratch/saves.damaged/step_00000003").is_dir()


def test_a_config_key_that_is_missing_or_gone_does_not_keep_a_checkpoint_shut(unbroken):
    checkpoint = Checkpoint(list_checkpoints(unbroken(1))[-1])
    expected, saved = checkpoint.config, checkpoint.state["config"]
    del saved["bench"], saved["trainer"]["compile"]
    saved["trainer"]["retired"] = 1
    assert checkpoint.config == expected


def test_a_checkpoint_that_a_live_run_replaces_is_not_called_damaged(
    tmp_path, unbroken, monkeypatch, log
):
    as_if_killed_after(2, unbroken(1), tmp_path)
    newer, verify = list_checkpoints(unbroken(1))[3], Checkpoint.verify

    def replace_and_verify(checkpoint, *arguments):
        if checkpoint.step == 2:
            shutil.rmtree(tmp_path / "checkpoints")
            shutil.copytree(newer, tmp_path / "checkpoints" / newer.name)
        verify(checkpoint, *arguments)

    monkeypatch.setattr(Checkpoint, "verify", replace_and_verify)
    assert open_checkpoint(tmp_path).step == 4
    assert "damaged" not in log.text
