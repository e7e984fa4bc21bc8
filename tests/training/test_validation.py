import pytest
import torch

from dsv_train.configs.load import load_config
from dsv_train.data import prepare, validation_batches
from dsv_train.parallel.mesh import build_mesh
from dsv_train.training.trainer import build_trainer
from dsv_train.training.validation import validation_loss
from tests.ranks import run_on_ranks
from tests.small_runs import small_trainer

CPU = torch.device("cpu")


def open_cache(folder):
    config = load_config([f"run.dir={folder}", "data.buckets=[2x32x32,1x32x32]"])
    return config, prepare(config.data, patch=config.model.patch, device=CPU)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("validation")
    open_cache(path)
    return path


def test_a_new_model_predicts_zero_so_its_loss_is_the_power_of_clip_and_noise(folder):
    config, cache = open_cache(folder)
    trainer = build_trainer(config, build_mesh(config.parallel, CPU), cache)
    clips = validation_batches(cache, micro_batch=1)
    powers = [clip.latents.square().mean().item() for clip in clips]
    loss = validation_loss(trainer, cache)
    assert loss == pytest.approx(1 + sum(powers) / len(powers), rel=0.05)
    assert validation_loss(trainer, cache) == loss


def held_out_loss(folder, *overrides):
    _, cache = open_cache(folder)
    return validation_loss(small_trainer("trainer.global_batch=3", *overrides, data=cache), cache)


@pytest.mark.parametrize("context", [1, 3])
def test_the_loss_does_not_depend_on_the_ranks(folder, context):
    losses = run_on_ranks(3, held_out_loss, folder, f"parallel.context={context}")
    assert losses == pytest.approx([held_out_loss(folder)] * 3, rel=1e-5)
