"""A report shows only the run's own results, and replaces only a report."""

import errno
import shutil
from pathlib import Path

import pytest
import torch

from dsv_train.commands import evaluate, report
from dsv_train.configs.load import load_config
from dsv_train.errors import UserError
from dsv_train.evaluation import scored_clips
from dsv_train.reporting.overview import summary
from dsv_train.reporting.runs import read_runs
from dsv_train.reporting.samples import sample_panels, validation_panels
from dsv_train.training.loop import train
from tests.data.media import write_dataset
from tests.evaluation.test_evaluate import OWN_EXTRACTOR
from tests.exporting.exports import export
from tests.sampling.test_sample_command import _on_the_cpu, sample  # noqa: F401
from tests.training.run.results import SMALL_RUN


def train_in(run_dir, clips, *overrides):
    keys = [f"run.dir={run_dir}", f"data.path={clips}", f"data.cache={clips}.cache"]
    keys += ["data.frames=2", "data.height=16", "data.width=16", "trainer.steps=2"]
    keys += ["validation.videos=1", "sample.steps=2"]
    train(load_config([*SMALL_RUN, *keys, *overrides]), torch.device("cpu"))
    return run_dir


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    clips = write_dataset(folder / "clips", 3)
    train_in(folder / "own", clips)
    train_in(folder / "other", clips, "run.seed=1")
    return folder


@pytest.fixture
def run_dir(made, tmp_path):
    return shutil.copytree(made / "own", tmp_path / "run")


def shown(panels_of, run_dir):
    panels = panels_of(*read_runs([run_dir], "run.dir"))
    return [(panel.title, panel.caption) for panel in panels if panel.source]


def test_only_videos_of_the_run_s_weights_are_shown(made, run_dir, tmp_path):
    sources = {"own": run_dir, "other": made / "other", "changed": run_dir}
    sources["exported"] = export(run_dir, tmp_path / "x")
    for prompt, source in sources.items():
        sample(source, run_dir / "samples", f"sample.prompt={prompt}")
    shutil.copy(*run_dir.glob("samples/other-*"), *run_dir.glob("samples/changed-*"))
    own = [("Step 2", "own"), ("Step 2", "exported")]
    assert shown(sample_panels, run_dir) == own

    train_in(run_dir, made / "clips", "trainer.steps=4", "checkpoint.every=1")
    assert not (run_dir / "checkpoints/step_00000002").exists()
    assert shown(sample_panels, run_dir) == own

    shutil.rmtree(run_dir / "checkpoints")
    train_in(run_dir, made / "clips", "run.seed=2")
    assert shown(sample_panels, run_dir) == []
    assert [title for title, _ in shown(validation_panels, run_dir)] == ["Step 2", "Step 0"]
    shutil.copytree(made / "other/validation", run_dir / "validation", dirs_exist_ok=True)
    assert shown(validation_panels, run_dir) == []


def test_only_scores_of_the_run_s_videos_are_shown(made, run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(scored_clips, "default_workers", lambda: 1)

    def cell(source):
        sample(source, tmp_path / source.name / "videos", "sample.prompt=a", "sample.videos=2")
        keys = [f"run.dir={run_dir}", f"evaluate.samples={tmp_path / source.name / 'videos'}"]
        keys += ["evaluate.frames=2", "evaluate.clip_model=null", *OWN_EXTRACTOR]
        evaluate.run(load_config(keys))
        rows = summary(read_runs([run_dir], "run.dir"))
        ((text,),) = (rows[heading] for heading in rows if "distance" in heading)
        return text

    assert cell(run_dir).endswith("(2 samples, 3 real clips, 2x16x16), at step 2")
    assert cell(made / "other") == "Scored on videos that are not this run's"


@pytest.mark.parametrize("command", [report, evaluate])
def test_an_output_replaces_no_other_file(command, run_dir):
    before, name = (run_dir / "metrics.jsonl").read_bytes(), command.__name__.split(".")[-1]
    keys = [f"run.dir={run_dir}", f"evaluate.samples={run_dir}/validation/step_00000002"]
    with pytest.raises(UserError, match="that this command did not write"):
        command.run(load_config([*keys, f"{name}.output={run_dir}/metrics.jsonl"]))
    assert (run_dir / "metrics.jsonl").read_bytes() == before


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "metrics.jsonl").touch()
    config = load_config([f"run.dir={tmp_path}"])
    report.run(config)
    before = (tmp_path / "report.html").read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(UserError, match="No space left"):
        report.run(config)
    assert (tmp_path / "report.html").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.jsonl", "report.html"]
