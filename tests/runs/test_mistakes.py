"""Commands that must be refused, with one message and nothing changed on the disk."""

import shutil
from pathlib import Path

import pytest

from dsv_train.configs.load import load_config
from dsv_train.errors import UserError
from dsv_train.training import loop, run_dir
from tests.runs.caches import write_cache
from tests.runs.jobs import run_job
from tests.runs.results import (
    arguments,
    as_if_killed_after,
    files_of,
    rows_of,
    saved_steps,
    train_here,
)


def test_a_second_run_cannot_enter_the_folder(tmp_path, cache, monkeypatch):
    real, refused = loop.train_step, []

    def train_step(trainer, batches):
        before = files_of(tmp_path)
        refused.append(run_job(arguments(tmp_path, cache), mishap=wait_for_no_lock))
        assert files_of(tmp_path) == before
        return real(trainer, batches)

    monkeypatch.setattr(loop, "train_step", train_step)
    train_here(tmp_path, cache, "trainer.steps=1")
    ((codes, (log,)),) = refused
    assert codes == [2]
    assert log.startswith(f"error: run.dir={tmp_path} is in use by another run.")


def wait_for_no_lock(_rank):
    run_dir._SECONDS_TO_WAIT = 0


@pytest.mark.parametrize("name, cause", [("file", "is a file"), ("file/run", "cannot be written")])
def test_a_run_dir_that_cannot_be_one_is_named(name, cause, tmp_path, cache):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"run.dir={tmp_path / name} {cause}"):
        train_here(tmp_path / name, cache)


@pytest.mark.parametrize(
    "override, shown",
    [
        ("model.blocks=3", "model.blocks: 2 -> 3"),
        ("model.positions=learned", 'model.positions: "rope" -> "learned"'),
        ("run.seed=1", "run.seed: 0 -> 1"),
    ],
)
def test_a_change_that_cannot_be_carried_over_is_shown_and_refused(
    override, shown, tmp_path, cache, unbroken
):
    as_if_killed_after(3, unbroken(1), tmp_path)
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=r"checkpoint\.start_from") as caught:
        train_here(tmp_path, cache, override)
    assert shown in str(caught.value)
    assert files_of(tmp_path) == before


def test_all_ranks_refuse_alike(tmp_path, cache, unbroken):
    as_if_killed_after(3, unbroken(4), tmp_path)
    ended = run_job(arguments(tmp_path, cache, "model.blocks=3"), ranks=4)
    assert ended.codes == [2] * 4
    assert all(log.startswith("error: ") and "model.blocks: 2 -> 3" in log for log in ended.logs)


def test_other_changes_are_shown_and_take_effect(tmp_path, cache, unbroken, log):
    as_if_killed_after(3, unbroken(1), tmp_path)
    train_here(tmp_path, cache, "optimizer.lr=0.002", "trainer.steps=4")
    assert "optimizer.lr: 0.01 -> 0.002" in log.text
    assert [row["lr"] for row in rows_of(tmp_path)[2:]] == [0.01, 0.002]
    assert "lr: 0.002" in (tmp_path / "config.yaml").read_text()


def test_a_cache_may_move_but_not_be_another(tmp_path, cache, unbroken):
    as_if_killed_after(3, unbroken(1), tmp_path / "run")
    before = files_of(tmp_path / "run")
    with pytest.raises(UserError, match="other clips"):
        train_here(tmp_path / "run", write_cache(tmp_path / "other", seed=1).folder)
    assert files_of(tmp_path / "run") == before
    train_here(tmp_path / "run", shutil.copytree(cache, tmp_path / "moved"))
    assert rows_of(tmp_path / "run") == rows_of(unbroken(1))


def write_dataset(folder, names):
    media = pytest.importorskip("tests.data.media")
    for number, name in enumerate(names):
        media.write_video(folder / name, media.counter(2, 16, 16, start=number))
    (folder / "metadata.csv").write_text(
        "file_name,caption\n" + "".join(f"{name},grey\n" for name in names)
    )


def test_changes_to_the_videos(tmp_path, log):
    """One story, since preparing videos is slow."""
    run, videos = tmp_path / "run", tmp_path / "videos"
    size = ("data.frames=2", "data.height=16", "data.width=16")
    write_dataset(videos, ["a.mp4", "b.mp4"])
    write_dataset(tmp_path / "others", ["c.mp4", "d.mp4"])

    def train(steps, *overrides):
        settings = (*size, f"data.path={videos}", f"trainer.steps={steps}", *overrides)
        train_here(run, run / "cache", *settings)

    train(1)
    before = files_of(run)
    for override, shown in [
        ("data.height=32", "data.height: 16 -> 32"),
        ("data.text_tokens=5", "data.text_tokens: 256 -> 5"),
        (f"data.path={tmp_path}/others", "other clips"),
    ]:
        with pytest.raises(UserError, match=shown):
            train(2, override)
        assert files_of(run) == before

    videos = Path(shutil.move(videos, tmp_path / "moved"))
    train(2)
    assert "the order is new" not in log.text
    write_dataset(videos, ["a.mp4", "b.mp4", "e.mp4"])
    train(3)
    assert "The training clips are not those of the checkpoint, so the order is new" in log.text
    assert saved_steps(run) == [2, 3]


@pytest.mark.parametrize(
    "override",
    [
        "checkpoint.milestones=[0]",
        "checkpoint.carry=everything",
        "checkpoint.start_from=",
        "trainer.max_hours=0",
        "trainer.max_skipped_steps=-1",
    ],
)
def test_an_impossible_value_names_its_key(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_config([override])
