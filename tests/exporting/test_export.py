"""`dsv export` of our own DiT, and the care of the folder that it writes."""

import errno
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dsv_train import DiT, UserError, storage
from dsv_train.configs.load import load_config
from dsv_train.data import LatentCache
from dsv_train.exporting import export_folder
from dsv_train.library.predictor_file import PredictorFile
from dsv_train.models.layout import token_layout
from dsv_train.parallel.mesh import Mesh
from dsv_train.training.checkpoint import open_checkpoint
from dsv_train.training.loop import train
from dsv_train.training.trainer import build_trainer
from tests.exporting.exports import export
from tests.sampling.test_sample_command import _on_the_cpu, one  # noqa: F401
from tests.small_runs import load_checkpoint
from tests.training.run.jobs import finish_job
from tests.training.run.results import SMALL_RUN, files_of

VERSION_1 = Path(__file__).with_name("export_v1")
CPU = torch.device("cpu")
LOAD = """
import sys
from dsv_train import DiT
from safetensors.torch import load_file, save_file

folder = sys.argv[1]
velocity = DiT.from_pretrained(f"{folder}/export").velocity(**load_file(f"{folder}/inputs"))
save_file({"velocity": velocity}, f"{folder}/outputs")
"""


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """Of two ranks, so that every tensor is in shards."""
    folder = tmp_path_factory.mktemp("run")
    clips = "data.frames=3", "data.height=40", "data.width=40", "validation.every=0"
    keys = "attention.mass=0.4", "trainer.recompute=all", "model.positions=learned"
    finish_job([*SMALL_RUN, *clips, *keys, f"run.dir={folder}"], ranks=2)
    return folder


def test_a_fresh_process_gives_the_trainers_output(run_dir, tmp_path):
    trainer = build_trainer(
        open_checkpoint(run_dir).config, Mesh(CPU), LatentCache(run_dir / "cache")
    )
    load_checkpoint(trainer, run_dir)
    latents, time, text = torch.randn(2, 12, 3, 5, 7), torch.rand(2), torch.randn(2, 3, 128)
    layout = token_layout((3, 5, 7), CPU)
    tokens = trainer.model(layout.to_tokens(latents), time, text, torch.ones(2, 3) > 0, layout)

    export(run_dir, tmp_path / "export", "export.weights=model")
    save_file({"latents": latents, "time": time, "text": text}, tmp_path / "inputs")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)
    velocity = load_file(tmp_path / "outputs")["velocity"]
    torch.testing.assert_close(velocity, layout.to_latents(tokens, (1, 1, 1)))


def test_by_default_the_average_goes_beside_the_run_and_saves_again(run_dir, tmp_path):
    export(run_dir, "null")
    DiT.from_pretrained(run_dir / "export").save_pretrained(tmp_path)
    weights = dict(DiT.from_pretrained(tmp_path).state_dict())
    torch.testing.assert_close(weights, open_checkpoint(run_dir).read("ema"), rtol=0, atol=0)
    assert len({path.stat().st_mode for path in (run_dir / "export").glob("[!.]*")}) == 1


def test_an_export_samples_as_its_run_does(run_dir, tmp_path):
    source = f"sample.source={export(run_dir, tmp_path / 'export')}"
    expected = one(run_dir, tmp_path / "of_run")
    assert np.array_equal(one(tmp_path, tmp_path / "videos", source), expected)
    assert not np.array_equal(
        one(tmp_path, tmp_path / "videos", source, "attention=dense"), expected
    )

    shutil.copy(VERSION_1 / "dsv_predictors.safetensors", tmp_path / "export")
    with pytest.raises(UserError, match="was made for another model"):
        one(tmp_path, tmp_path / "videos", source, "sample.seed=1")


@pytest.mark.parametrize("objective, gain", [("cosine", 1.4), ("kl", 1)])
def test_the_predictor_file_keeps_the_gain_of_its_runs_probes(run_dir, tmp_path, objective, gain):
    file = PredictorFile.read(export(run_dir, tmp_path / "export"))
    replace(file, selection=replace(file.selection, predictor_objective=objective)).write(tmp_path)
    assert PredictorFile.read(tmp_path).selection.probe_gain == gain


def test_only_an_earlier_export_is_replaced(run_dir, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dsv_train.models.weight_files.FILE_BYTES", 50_000)
        export(run_dir, tmp_path)
    assert len(list(tmp_path.glob("model-*"))) > 1
    (tmp_path / "README.md").write_text("Mine.")
    export(run_dir, tmp_path)
    names = {".lock", "README.md", "config.json", "dsv.json", "dsv_predictors.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == {*names, "model.safetensors"}
    with pytest.raises(UserError, match="taken by files that are not an export"):
        export(run_dir, run_dir)


def test_a_full_disk_leaves_the_earlier_export_whole(run_dir, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = files_of(export(run_dir, tmp_path))
    monkeypatch.setattr("dsv_train.library.predictor_file.save_file", full)
    with pytest.raises(UserError, match="No space left"):
        export(run_dir, tmp_path, "export.weights=model")
    assert files_of(tmp_path) == before


def test_a_second_export_cannot_enter_the_folder(run_dir, tmp_path, monkeypatch):
    expected = files_of(export(run_dir, tmp_path))
    real = export_folder.write_model

    def write_model(*arguments):
        real(*arguments)
        with pytest.raises(UserError, match="being written by another export"):
            export(run_dir, tmp_path, "export.weights=model")

    monkeypatch.setattr(export_folder, "write_model", write_model)
    assert files_of(export(run_dir, tmp_path)) == expected


def test_a_users_file_beside_an_export_is_not_overwritten(run_dir, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dsv_train.models.weight_files.FILE_BYTES", 50_000)
        export(run_dir, tmp_path)
    (tmp_path / "model.safetensors").write_text("Mine.")
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=r"model\.safetensors that is not part of its export"):
        export(run_dir, tmp_path)
    assert files_of(tmp_path) == before


def test_an_export_that_was_killed_as_it_replaced_another_is_repaired(
    run_dir, tmp_path, monkeypatch
):
    def move_one(draft, **_):
        next(draft.glob("model-*")).rename(tmp_path / "x" / "model.safetensors.index.json")
        raise KeyboardInterrupt

    export(run_dir, tmp_path / "x")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dsv_train.models.weight_files.FILE_BYTES", 50_000)
        patch.setattr(storage, "move_in", move_one)
        export(run_dir, tmp_path / "x")
    repaired, fresh = (files_of(export(run_dir, tmp_path / name)) for name in "xy")
    assert {p.name: x for p, x in repaired.items()} == {p.name: x for p, x in fresh.items()}


@pytest.mark.parametrize("has_locks, step", [(True, 7), (False, 9)])
def test_an_export_beside_a_live_run_is_whole(has_locks, step, run_dir, tmp_path, monkeypatch):
    live, real = shutil.copytree(run_dir, tmp_path / "run"), export_folder.write_model
    if not has_locks:
        monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "no locks")))

    def write_model(*arguments):
        config = open_checkpoint(live).config
        config = replace(
            config,
            run=replace(config.run, dir=str(live)),
            trainer=replace(config.trainer, steps=9),
            checkpoint=replace(config.checkpoint, every=1),
        )
        train(config, CPU)
        real(*arguments)

    monkeypatch.setattr(export_folder, "write_model", write_model)
    folder = export(live, tmp_path / "x")
    assert json.loads((folder / "dsv.json").read_text())["step"] == step
    saved = open_checkpoint(live / f"checkpoints/step_{step:08d}").read("ema")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), saved, rtol=0, atol=0)


def test_a_failed_save_pretrained_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    model = DiT.from_pretrained(VERSION_1)
    model.save_pretrained(tmp_path)
    before = files_of(tmp_path)
    full = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr("dsv_train.models.weight_files.save_file", full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path)
    assert files_of(tmp_path) == before


def test_mistakes_are_named(run_dir, tmp_path):
    with pytest.raises(UserError, match="has no model to export"):
        export(tmp_path / "nowhere", tmp_path)
    with pytest.raises(UserError, match="cannot be written"):
        export(run_dir, "/dev/null/export")
    with pytest.raises(UserError, match=r"has no config\.json of a DiT"):
        DiT.from_pretrained(run_dir)
    folder = shutil.copytree(VERSION_1, tmp_path / "later")
    for name in "config.json", "dsv.json":
        saved = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(saved | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade dsv-train"):
        DiT.from_pretrained(folder)
    with pytest.raises(UserError, match="Upgrade dsv-train"):
        one(folder, tmp_path / "videos")


def test_an_export_of_version_1_still_loads_and_samples(tmp_path):
    inputs = load_file(VERSION_1.with_suffix(".safetensors"))
    expected, _ = inputs.pop("velocity"), inputs.pop("frames")
    torch.testing.assert_close(DiT.from_pretrained(VERSION_1).velocity(**inputs), expected)
    sparse, dense = (one(VERSION_1, tmp_path, f"attention={kind}") for kind in ("dsv", "dense"))
    assert sparse.shape == (3, 40, 40, 3)
    assert not np.array_equal(sparse, dense)


def test_our_own_dit_has_no_comfyui_export_and_starts_from_no_lora(run_dir, tmp_path):
    with pytest.raises(UserError, match="needs a model that ComfyUI knows"):
        export(run_dir, tmp_path / "x", "export.format=comfyui")
    keys = f"run.dir={tmp_path / 'run'}", "checkpoint.start_from=a.safetensors"
    with pytest.raises(UserError, match="our own DiT takes no LoRA"):
        train(load_config(keys), CPU)
