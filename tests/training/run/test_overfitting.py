import shutil

import pytest
import torch

from dsv_train.configs.load import load_config
from dsv_train.data import LatentCache
from dsv_train.data.builtin import write_clips
from dsv_train.data.data_config import Size
from dsv_train.data.loader import probe_batches
from dsv_train.parallel.mesh import Mesh
from dsv_train.sampling.generate import Request, sample_latents
from dsv_train.training.loop import train
from dsv_train.training.trainer import build_trainer
from dsv_train.training.validation import fixed_passes
from tests.small_runs import load_checkpoint
from tests.training.run.results import rows_of

CPU = torch.device("cpu")
SETTINGS = [
    *("data.frames=8", "data.height=64", "data.width=64", "data.validation_fraction=0"),
    *("model.blocks=2", "model.heads=2", "model.head_size=64", "trainer.steps=1600"),
    *("optimizer.schedule=cosine", "objective.caption_dropout=0", "sample.guidance=1"),
    *("validation.every=0", "wandb.mode=disabled"),
]


def four_clips(folder):
    """They share a caption, so only self-attention can tell a token which clip it is part of."""
    write_clips(folder / "all", [Size(8, 64, 64)], None)
    (folder / "four").mkdir()
    for name in "red_circle_left", "blue_square_up", "green_cross_right", "yellow_triangle_down":
        shutil.copy(folder / "all" / f"{name}.mp4", folder / "four")
        (folder / "four" / f"{name}.txt").write_text("a shape")
    return folder / "four"


def final_loss(trainer, cache):
    """Over 4,000 passes. The mean of a hundred steps moves by a tenth with rounding alone."""
    trainer.attention.begin_step(trainer.step)
    return fixed_passes(trainer, probe_batches(cache, 4), 1000).loss


def overfit(run_dir, clips, *overrides):
    """The last rows, the final loss, and each sample's error.

    That is its squared distance from the nearest clip, over the clips' variance.
    """
    config = load_config([*SETTINGS, *overrides, f"run.dir={run_dir}", f"data.path={clips}"])
    train(config, CPU)
    cache = LatentCache(config.data.cache)
    trainer = build_trainer(config, Mesh(CPU), cache)
    load_checkpoint(trainer, run_dir)
    truth = torch.stack([cache.latent(clip).float() for clip in range(4)])
    requests = [Request("", "", cache.text(0), seed, truth.shape[1:]) for seed in range(48)]
    samples = torch.cat([x for _, x in sample_latents(trainer, requests, config.sample)])
    errors = (samples[:, None] - truth).square().flatten(2).mean(2)
    loss = final_loss(trainer, cache)
    return rows_of(run_dir)[-100:], loss, errors.amin(1) / truth.var(0, correction=0).mean()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return four_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory, clips):
    return overfit(tmp_path_factory.mktemp("dense"), clips, "attention=dense")


@pytest.mark.slow
def test_five_eighths_of_the_keys_give_samples_as_good_as_dense(tmp_path, clips, dense):
    _, _, dense_errors = dense
    rows, _, errors = overfit(
        tmp_path, clips, "attention.density=0.625", "attention.dispatch=always"
    )
    assert {row["sparsity"] for row in rows} == {0.375}
    # A blur of all four clips would score 1.
    assert errors.mean() < min(0.25, 1.25 * dense_errors.mean())


@pytest.mark.slow
def test_three_eighths_of_the_keys_learn_four_clips_as_well_as_dense(tmp_path, clips, dense):
    _, dense_loss, dense_errors = dense
    rows, loss, errors = overfit(tmp_path, clips, "attention=dsv", "attention.density=0.375")
    assert {row["sparsity"] for row in rows} == {0.625}
    assert loss < 1.1 * dense_loss
    assert errors.mean() < min(0.25, 1.25 * dense_errors.mean())
