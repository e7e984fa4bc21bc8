import shutil

import pytest
import torch
import torch.nn.functional as F

from dsv_train.configs.load import load_config
from dsv_train.data import LatentCache
from dsv_train.data.builtin import write_clips
from dsv_train.data.config import Size
from dsv_train.parallel.mesh import Mesh
from dsv_train.training.checkpoint import load_checkpoint
from dsv_train.training.loop import train
from dsv_train.training.sampling import Request, sample_latents
from dsv_train.training.trainer import build_trainer
from tests.runs.results import rows_of

CPU = torch.device("cpu")
SETTINGS = [
    *("data.frames=8", "data.height=64", "data.width=64", "data.validation_fraction=0"),
    *("model.blocks=2", "model.heads=2", "model.head_size=64", "trainer.steps=500"),
    *("optimizer.schedule=cosine", "objective.caption_dropout=0", "sample.guidance=1"),
    *("attention.density=0.375", "validation.every=0", "wandb.mode=disabled"),
]


def four_clips(folder):
    write_clips(folder / "all", [Size(8, 64, 64)], None)
    (folder / "four").mkdir()
    for name in "red_circle_left", "blue_square_up", "green_cross_right", "yellow_triangle_down":
        shutil.copy(folder / "all" / f"{name}.mp4", folder / "four")
        (folder / "four" / f"{name}.txt").write_text(name.replace("_", " "))
    return folder / "four"


def overfit(run_dir, clips, attention):
    """The last rows, and the samples' squared error as a share of the variance between clips."""
    config = load_config([attention, *SETTINGS, f"run.dir={run_dir}", f"data.path={clips}"])
    train(config, CPU)
    cache = LatentCache(config.data.cache)
    trainer = build_trainer(config, Mesh(CPU), cache)
    load_checkpoint(trainer, run_dir)
    truth = torch.stack([cache.latent(clip).float() for clip in range(4)])
    requests = [Request("", "", cache.text(clip), clip, truth.shape[1:]) for clip in range(4)]
    samples = torch.cat([x for _, x in sample_latents(trainer, requests, config.sample)])
    error = F.mse_loss(samples, truth) / truth.var(0, correction=0).mean()
    return rows_of(run_dir)[-100:], error.item()


@pytest.mark.slow
def test_sparse_training_learns_four_clips_as_well_as_dense(tmp_path):
    clips = four_clips(tmp_path)
    dense_rows, dense_error = overfit(tmp_path / "dense", clips, "attention=dense")
    rows, error = overfit(tmp_path / "sparse", clips, "attention=dsv")
    assert {row["sparsity"] for row in rows} == {0.625}
    assert sum(row["loss"] for row in rows) < 1.1 * sum(row["loss"] for row in dense_rows)
    # A blur of all four clips would score 1.
    assert error < min(0.25, 1.25 * dense_error)
