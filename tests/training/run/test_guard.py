"""The loss guard inside real runs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dsv_train.configs.load import load_config
from dsv_train.data import LatentCache, Loader
from dsv_train.data.loader import probe_batches
from dsv_train.parallel.mesh import Mesh
from dsv_train.training import loss_guard as guard
from dsv_train.training.checkpoint.saved_profile import read_profile
from dsv_train.training.step import train_step
from dsv_train.training.trainer import build_trainer
from dsv_train.training.validation import fixed_passes
from tests.small_runs import load_checkpoint
from tests.training.run.jobs import finish_job
from tests.training.run.results import (
    FIRST_SPARSE_STEP,
    arguments,
    as_if_killed_after,
    assert_identical,
    rows_of,
    tensors_of,
    train_here,
)

STEER = ("attention.guard=steer", "attention.guard_budgets=equal", "attention.guard_margin=0.5")
STEER += ("attention.guard_min_density=0.35", "attention.tolerance=0.2")


def trained(run_dir, cache, *overrides):
    config = load_config(arguments(run_dir, cache, *overrides))
    trainer = build_trainer(config, Mesh(torch.device("cpu")), LatentCache(cache))
    load_checkpoint(trainer, run_dir / "checkpoints" / f"step_{FIRST_SPARSE_STEP - 1:08d}")
    trainer.attention.stages.advance(FIRST_SPARSE_STEP)
    return trainer


def test_the_logged_gap_is_that_between_a_sparse_and_a_dense_model(unbroken, cache):
    run_dir, clips = unbroken(1), probe_batches(LatentCache(cache), 4)
    assert "clip7.mp4" not in [clip.names[0] for clip in clips]  # It is held out.
    sparse = fixed_passes(trained(run_dir, cache), clips, 1)
    dense = fixed_passes(trained(run_dir, cache, "attention=dense"), clips, 1)
    (row,) = (row for row in rows_of(run_dir) if "loss_gap" in row)
    assert sparse.loss != dense.loss
    assert row["step"] == FIRST_SPARSE_STEP
    assert row["loss_gap"] == pytest.approx(sparse.loss / dense.loss - 1, rel=1e-6)
    moved = (torch.stack(sparse.residuals) - torch.stack(dense.residuals)).square().sum().item()
    assert row["output_gap"] == pytest.approx(moved / 4 / dense.loss, rel=1e-4)


def pretend_gap(monkeypatch, rise):
    """Each skipped share of the keys raises the loss by `rise` times that share."""

    def measure_gaps(trainer, clips, dense):
        return guard.Gaps(rise * (1 - trainer.attention.stages.mean_density(300)), 0)

    monkeypatch.setattr(guard, "measure_gaps", measure_gaps)


def test_watching_changes_nothing(unbroken, cache, tmp_path):
    train_here(tmp_path, cache, "attention.guard=none")
    assert not any("loss_gap" in row for row in rows_of(tmp_path))
    torch.testing.assert_close(tensors_of(tmp_path), tensors_of(unbroken(1)), rtol=0, atol=0)


@pytest.mark.parametrize("rise, sparsity", [(0.01, 0.6), (0.3, 0.2), (9, 0)])
def test_it_keeps_the_keys_that_the_tolerance_needs(
    rise, sparsity, cache, tmp_path, monkeypatch, log
):
    # Of five tiles, the ladder keeps 2, 3, 4 or all. A gap of up to 9% is taken up.
    pretend_gap(monkeypatch, rise)
    train_here(tmp_path, cache, *STEER)
    rows = rows_of(tmp_path)[FIRST_SPARSE_STEP - 1 :]
    assert [row["sparsity"] for row in rows] == pytest.approx([sparsity] * 4)
    assert rows[0]["loss_gap"] == pytest.approx(rise * sparsity)
    planned = read_profile(tmp_path).demands(load_config(arguments(tmp_path, cache, *STEER)), 300)
    assert planned[0].counts == (round(5 * (1 - sparsity)),) * 3
    assert ("no density that holds attention.tolerance=0.2" in log.text) == (sparsity == 0)


def test_a_resume_may_begin_to_steer_and_stop_again(cache, tmp_path, monkeypatch):
    pretend_gap(monkeypatch, 1)
    monkeypatch.setattr(guard, "steps_between", lambda *costs: 2)
    train_here(tmp_path, cache, f"trainer.steps={FIRST_SPARSE_STEP}")
    train_here(tmp_path, cache, *STEER, f"trainer.steps={FIRST_SPARSE_STEP + 1}")
    train_here(tmp_path, cache, "attention.guard=watch")
    _, steered, _, watched = rows_of(tmp_path)[FIRST_SPARSE_STEP - 1 :]
    assert (steered["loss_gap"], steered["sparsity"]) == (0, 0)
    assert watched["loss_gap"] == pytest.approx(watched["sparsity"]) != 0


def test_a_fixed_density_is_not_steered_but_warned_of(cache, tmp_path, monkeypatch, log):
    pretend_gap(monkeypatch, 1)
    monkeypatch.setattr(guard, "steps_between", lambda *costs: 2)
    train_here(tmp_path, cache, *STEER, "attention.density=0.4")
    assert rows_of(tmp_path)[-1]["sparsity"] == pytest.approx(0.6)
    assert log.text.count("raises the loss by 60.00%") == 2
    assert "attention.density=null" in log.text


@pytest.mark.parametrize("budgets", ["harm", pytest.param("mass", marks=pytest.mark.slow)])
def test_steering_agrees_across_ranks_and_resumes(budgets, cache, tmp_path):
    settings = (*STEER, f"attention.guard_budgets={budgets}", "attention.mass=null")
    settings += ("checkpoint.every=1", "checkpoint.keep=9")
    train_here(tmp_path / "one", cache, *settings)
    assert rows_of(tmp_path / "one")[-1]["sparsity"] > 0
    for step in FIRST_SPARSE_STEP - 1, FIRST_SPARSE_STEP:
        as_if_killed_after(step, tmp_path / "one", tmp_path / str(step))
        train_here(tmp_path / str(step), cache, *settings)
        assert_identical(tmp_path / str(step), tmp_path / "one")

    finish_job(arguments(tmp_path / "four", cache, *settings), ranks=4)
    for ours, alone in zip(rows_of(tmp_path / "four"), rows_of(tmp_path / "one"), strict=True):
        assert {key: ours[key] for key in alone} == pytest.approx(alone, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_checks_are_spaced_to_cost_under_three_percent(batch, unbroken, cache):
    settings = ("attention.guard_every=1", f"trainer.global_batch={batch}")
    trainer, clips = trained(unbroken(1), cache, *settings), LatentCache(cache)
    with FlopCounterMode(display=False) as check:
        assert guard.check_gap(trainer, clips)
    steps = trainer.attention.stages.guard.due - trainer.step - 1
    assert not guard.check_gap(trainer, clips)
    loader = Loader(clips, seed=0, global_batch=batch, micro_batch=1, workers=0)
    with FlopCounterMode(display=False) as step:
        train_step(trainer, next(loader.steps(0)))
    assert 0.003 < check.get_total_flops() / (steps * step.get_total_flops()) < 0.03
