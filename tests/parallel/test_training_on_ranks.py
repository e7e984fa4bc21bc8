"""Several ranks compute what one rank does."""

from functools import cache

import pytest
import torch

from dsv_train.training.step import accumulate_gradients
from tests.ranks import run_on_ranks
from tests.small_runs import SPARSE_FROM_STEP_2, RandomData, gradients_of, small_trainer, take_steps

LONG, SHORT = (7, 9, 10), (3, 5, 7)
PROFILED = (*SPARSE_FROM_STEP_2, "attention.mass=0.5", "attention.max_density=1")


def train(overrides, shape):
    """The metrics of two steps, and the gradients of a third."""
    data = RandomData((shape,))
    trainer = small_trainer(*overrides, data=data)
    rows = take_steps(trainer, 2, data)
    trainer.attention.begin_step(3)
    accumulate_gradients(trainer, data.batches(trainer))
    return rows, gradients_of(trainer)


train_alone = cache(train)


@pytest.mark.parametrize(
    "ranks, layout, attention, shape",
    [
        (2, [], PROFILED, LONG),
        (2, ["parallel.context=2", "parallel.head_ranks=2"], PROFILED, LONG),
        (3, ["parallel.context=3", "parallel.head_ranks=1"], PROFILED, LONG),
        (
            4,
            ["parallel.context=4", "parallel.head_ranks=2", "trainer.recompute=keep_attention"],
            PROFILED,
            LONG,
        ),
        (
            4,
            ["parallel.context=4", "parallel.head_ranks=4", "trainer.recompute=all"],
            PROFILED,
            LONG,
        ),
        (4, ["parallel.context=4"], PROFILED, SHORT),
        (
            4,
            ["parallel.context=2", "parallel.replicas=2"],
            ("attention=window", "attention.density=0.4"),
            LONG,
        ),
        (2, ["parallel.context=2"], ("attention=dsv_paper", *PROFILED), LONG),
    ],
)
def test_ranks_match_one_rank(ranks, layout, attention, shape):
    rows, gradients = train_alone(attention, shape)
    for their_rows, their_gradients in run_on_ranks(ranks, train, (*attention, *layout), shape):
        for theirs, ours in zip(their_rows, rows, strict=True):
            assert {key: theirs[key] for key in ours} == pytest.approx(ours, rel=1e-4)
        torch.testing.assert_close(their_gradients, gradients, rtol=1e-3, atol=1e-5)
