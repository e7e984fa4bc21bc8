"""`dsv evaluate`, from folders of videos to its JSON."""

import json
import shutil

import numpy as np
import pytest

from dsv_train.commands import evaluate, report
from dsv_train.configs.load import load_config
from dsv_train.data import read_dataset, read_video
from dsv_train.data.builtin import builtin_folder
from dsv_train.data.h264 import write_video
from dsv_train.errors import UserError
from dsv_train.evaluation import scored_clips
from dsv_train.sampling.ownership import mixes_settings, plain_name
from dsv_train.sampling.sample_folder import list_videos
from dsv_train.training.run.run_folder import write_config
from tests.evaluation.test_fvd import reference_distance, save_stand_in_i3d

OWN_EXTRACTOR = ("evaluate.i3d=null", f"evaluate.extractor={__name__}:mean_colour")


def mean_colour(device):
    return lambda clips: clips.float().mean((1, 2, 3))


def write_clips(folder, count, frames=9, border=0):
    """Frames of one colour each, between white borders."""
    folder.mkdir(parents=True)
    random = np.random.RandomState(count)
    for number in range(count):
        pixels = np.full((frames, 16, 16 + 2 * border, 3), 255, np.uint8)
        inside = slice(border // 2, 16 + 3 * border // 2)
        pixels[:, :, inside] = random.randint(40, 200, (frames, 1, 1, 3))
        write_video(folder / f"{number}.mp4", pixels, 8)
    list_videos(folder, {f"{number}.mp4": "" for number in range(count)})


def colours(folder, count):
    """[clips, 9 frames, 3], of the middle 16 columns."""
    clips = np.stack([read_video(folder / f"{n}.mp4").frames[:9] for n in range(count)])
    left = clips.shape[3] // 2 - 8
    return clips[:, :, :, left : left + 16].mean((2, 3))


@pytest.fixture(autouse=True)
def _one_decoder(monkeypatch):
    monkeypatch.setattr(scored_clips, "default_workers", lambda: 1)


@pytest.fixture
def folder(tmp_path):
    write_clips(tmp_path / "samples", 3)
    write_clips(tmp_path / "real", 10, frames=12, border=32)
    return tmp_path


def run(folder, *overrides):
    defaults = f"run.dir={folder}", "evaluate.clip_model=null", "evaluate.frames=9"
    evaluate.run(load_config([*defaults, *overrides]))
    return json.loads((folder / "evaluation.json").read_text())


def test_samples_are_compared_with_the_run_s_dataset_cut_to_their_size(folder, monkeypatch, capsys):
    write_config(load_config([f"run.dir={folder}", f"data.path={folder / 'real'}"]))
    (folder / "real" / "broken.mp4").write_text("no video")
    list_videos(folder / "real", {"broken.mp4": ""})
    i3d = save_stand_in_i3d(folder, monkeypatch)
    scores = run(folder, *OWN_EXTRACTOR, f"evaluate.i3d={i3d}")

    both = colours(folder / "real", 10), colours(folder / "samples", 3)
    ends = [each[:, [0, -1]].reshape(-1, 6) / 127.5 - 1 for each in both]
    assert scores["fvd"] == {
        "value": pytest.approx(reference_distance(*ends), rel=1e-4),
        "model": str(i3d),
        "samples": 3,
        "real_clips": 10,
        "size": "9x16x16",
        "real_fps": None,
    }
    means = reference_distance(*(each.mean(1) for each in both))
    assert scores["frechet_distance"]["value"] == pytest.approx(means, rel=1e-4)
    passed_over, too_few = scores["warnings"]
    assert "broken.mp4" in passed_over and "Too few clips: 3 samples and 10 real" in too_few
    assert json.loads(capsys.readouterr().out) == scores


def test_another_extractor_s_figure_is_not_called_fvd(folder, monkeypatch):
    config = load_config([f"run.dir={folder / 'before'}"])
    (folder / "before").mkdir()
    write_config(config)
    # The run has moved since it trained on the built-in clips.
    shutil.move(folder / "before" / "config.yaml", folder)
    shutil.move(folder / "real", builtin_folder(folder / "cache", config.data.sizes, None))
    monkeypatch.setattr("dsv_train.evaluation.scores._USUAL_CLIPS", 2)
    scores = run(folder, *OWN_EXTRACTOR, "evaluate.clips=2")
    assert scores.keys() == {"samples", "reference", "origins", "frechet_distance", "warnings"}
    distance = scores["frechet_distance"]
    assert (distance["samples"], distance["real_clips"], scores["warnings"]) == (2, 2, [])
    report.run(load_config([f"run.dir={folder}"]))
    page = (folder / "report.html").read_text()
    assert "Fréchet distance on" in page and "FVD" not in page


def test_another_reference_is_read_at_the_rate_that_the_run_learned(tmp_path):
    write_clips(tmp_path / "samples", 2)
    write_clips(tmp_path / "real", 3, frames=18)
    write_config(load_config([f"run.dir={tmp_path}", "data.path=elsewhere", "data.fps=4"]))
    scores = run(tmp_path, *OWN_EXTRACTOR, f"evaluate.reference={tmp_path / 'real'}")
    real = np.stack([read_video(tmp_path / f"real/{n}.mp4").frames[::2] for n in range(3)])
    wanted = reference_distance(real.mean((1, 2, 3)), colours(tmp_path / "samples", 2).mean(1))
    assert scores["frechet_distance"]["value"] == pytest.approx(wanted, rel=1e-4)


def test_samples_of_two_checkpoints_in_one_folder_draw_a_warning(tmp_path):
    def add(prompt, seed, settings):
        name = plain_name(prompt, seed, settings)
        write_video(tmp_path / name, np.full((9, 16, 16, 3), 50 * seed, np.uint8), 8)
        list_videos(tmp_path, {name: prompt})

    for prompt, seed in ("a cat", 0), ("a cat", 1), ("a dog", 0):
        add(prompt, seed, "step 50")
    assert not mixes_settings(read_dataset(tmp_path))
    add("a dog", 2, "step 100")
    folders = f"evaluate.samples={tmp_path}", f"evaluate.reference={tmp_path}"
    assert "more than one checkpoint" in run(tmp_path, *OWN_EXTRACTOR, *folders)["warnings"][0]


@pytest.mark.parametrize("name", ["0.mp4", "2.mp4"])
def test_a_broken_sample_is_not_passed_over(name, folder):
    (folder / "samples" / name).write_bytes(b"")
    with pytest.raises(UserError, match=rf"evaluate\.samples .*{name}.* Make them again"):
        run(folder, *OWN_EXTRACTOR, f"evaluate.reference={folder / 'real'}")


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["evaluate.samples={}/absent"], "`dsv sample` makes"),
        (["evaluate.reference=null"], r"evaluate\.reference is not set"),
        (["evaluate.reference={}/absent"], r"evaluate\.reference=.* does not exist"),
        (["evaluate.output={}"], "is a folder"),
        (["evaluate.frames=10"], r"Set evaluate\.frames=9"),
        (["evaluate.frames=8", "evaluate.i3d={}"], "I3D needs 9"),
        (["evaluate.extractor=null"], "nothing to measure"),
        (["evaluate.extractor=builtins:str"], "must return a function"),
        (["evaluate.extractor=no_such_module:f"], "No module named 'no_such_module'.*PYTHONPATH"),
        (["evaluate.clip_model={}"], "has no captions"),
    ],
)
def test_a_mistake_names_its_fix(overrides, message, tmp_path):
    write_clips(tmp_path / "samples", 2)
    given = [each.format(tmp_path) for each in ("evaluate.reference={}/samples", *overrides)]
    with pytest.raises(UserError, match=message):
        run(tmp_path, *OWN_EXTRACTOR, *given)
