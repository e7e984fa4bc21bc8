import gc
import math
from collections import Counter
from contextlib import suppress

import pytest
import torch

from dsv_train.attention import observer
from dsv_train.kernels import attention_cpu, select_torch
from dsv_train.training.step import train_step
from tests.small_runs import DATA, SPARSE_FROM_STEP_2, small_trainer, take_steps, weights_of

SPARSE = [*SPARSE_FROM_STEP_2, "attention.density=0.5", "attention.observe_every=1"]


def predictor_weights(trainer):
    return trainer.attention.observer.predictors.weights.detach().clone()


def test_stage_one_gives_the_same_weights_as_dense_attention():
    dense, dsv = small_trainer("attention=dense"), small_trainer("attention.warmup_steps=4")
    before = predictor_weights(dsv)
    dense_rows, dsv_rows = take_steps(dense, 4), take_steps(dsv, 4)
    torch.testing.assert_close(weights_of(dsv), weights_of(dense), rtol=0, atol=0)
    assert [row["loss"] for row in dsv_rows] == [row["loss"] for row in dense_rows]
    assert not torch.equal(predictor_weights(dsv), before)
    assert dsv_rows[-1]["predictor_loss"] < dsv_rows[0]["predictor_loss"]


def test_the_sparse_stage_drops_keys_and_still_trains_the_predictors():
    trainer = small_trainer(*SPARSE)
    rows = take_steps(trainer, 2)
    before = predictor_weights(trainer)
    take_steps(trainer, 1)
    assert [(row["sparse_blocks"], row["sparsity"]) for row in rows] == [(0, 0), (2, 0.5)]
    assert not torch.equal(predictor_weights(trainer), before)
    dense_rows = take_steps(small_trainer("attention=dense"), 2)
    assert rows[1]["grad_norm"] != pytest.approx(dense_rows[1]["grad_norm"], rel=1e-3)


def test_accumulation_changes_nothing_but_rounding():
    def rows(micro_batch):
        overrides = ["trainer.global_batch=3", f"trainer.micro_batch={micro_batch}"]
        return take_steps(small_trainer(*SPARSE, *overrides), 3)

    whole = rows(3)
    for micro_batch in (1, 2):
        assert rows(micro_batch) == [pytest.approx(row, rel=1e-4) for row in whole]


@pytest.mark.parametrize(
    "recompute, runs", [("all", 2), ("keep_attention", 1), ("keep_outputs", 1)]
)
def test_checkpointing_changes_nothing_and_observes_once(recompute, runs, monkeypatch):
    plain = small_trainer(*SPARSE)
    expected = take_steps(plain, 2)
    calls = Counter()
    for module, name in (attention_cpu, "forward"), (select_torch, "select"), (observer, "observe"):
        monkeypatch.setattr(module, name, counted(getattr(module, name), calls))
    trainer = small_trainer(*SPARSE, f"trainer.recompute={recompute}")
    assert take_steps(trainer, 2) == expected
    torch.testing.assert_close(weights_of(trainer), weights_of(plain), rtol=0, atol=0)
    assert calls == {"forward": 2 * runs, "select": 2 * runs, "observe": 4}


def counted(function, calls):
    def wrapper(*arguments):
        calls[function.__name__] += 1
        return function(*arguments)

    return wrapper


def test_bf16_computes_in_bf16_on_fp32_weights():
    trainer = small_trainer(*SPARSE, "trainer.precision=bf16")
    seen = set()
    trainer.attention.modules[1].register_forward_pre_hook(
        lambda _, qkv: seen.update(x.dtype for x in qkv)
    )
    rows, exact = take_steps(trainer, 2), take_steps(small_trainer(*SPARSE), 2)
    assert seen == {torch.bfloat16}
    assert {p.dtype for p in trainer.model.parameters()} == {torch.float32}
    assert [r["loss"] for r in rows] == pytest.approx([r["loss"] for r in exact], rel=0.01)


def test_a_step_that_is_not_finite_teaches_nothing():
    trainer = small_trainer(*SPARSE)
    take_steps(trainer, 1)
    weights, predictors = weights_of(trainer), predictor_weights(trainer)
    batches = DATA.batches(trainer)
    batches[0].latents[0, 0, 0, 0, 0] = math.nan
    assert math.isnan(train_step(trainer, batches)["loss"])
    torch.testing.assert_close(weights_of(trainer), weights, rtol=0, atol=0)
    assert torch.equal(predictor_weights(trainer), predictors)
    assert all(math.isfinite(value) for value in take_steps(trainer, 1)[0].values())


def test_a_skipped_warm_up_step_is_made_up_for_at_once():
    trainer = small_trainer(*SPARSE, "attention.observe_every=50")
    (batch,) = DATA.batches(trainer)
    batch.latents.fill_(torch.nan)
    train_step(trainer, [batch])
    assert [row["sparse_blocks"] for row in take_steps(trainer, 2)] == [0, 2]


def test_predictors_rest_after_the_warm_up_where_sparsity_cannot_pay():
    trainer = small_trainer(*SPARSE, "attention.density=0.9", "attention.dispatch=auto")
    take_steps(trainer, 1)
    before = predictor_weights(trainer)
    assert take_steps(trainer, 1)[0]["sparse_blocks"] == 0
    assert torch.equal(predictor_weights(trainer), before)
    # Or a faster machine would turn sparse at once, with predictors that are long out of date.
    assert [block["predictor_loss"] for block in trainer.attention.stages.to_json()] == [None] * 2


@pytest.mark.parametrize("fails", [False, True])
def test_the_garbage_collector_rests_during_a_step_and_only_then(fails):
    trainer, running = small_trainer(), []

    def note(*_):
        running.append(gc.isenabled())
        if fails:
            raise KeyboardInterrupt

    trainer.optimizer.register_step_pre_hook(note)
    with suppress(KeyboardInterrupt):
        take_steps(trainer, 1)
    assert running == [False]
    assert gc.isenabled()
