import json
import logging
import math
from functools import partial

import numpy as np
import pytest

from dsv_train.attention.context_plans import describe_job
from dsv_train.attention.stages import Stages
from dsv_train.configs.load import load_config
from dsv_train.parallel.planning.cost import Passes
from dsv_train.parallel.planning.network import assumed_network
from dsv_train.parallel.planning.planner import Planner
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import PROFILE_DENSITIES
from dsv_train.sparsity.schedule import DensityLimit

TOKENS = 64_000


def profiles(*needs):
    """One head a block, which keeps 90% of its mass at the given density."""
    return np.array([[PROFILE_DENSITIES ** math.log(0.9, need)] for need in needs])


def stages_of(blocks=1, limit=0.6, **config):
    config = AttentionConfig(**{"warmup_steps": 0, "mass": 0.9, "max_density": 1} | config)
    return Stages(config, blocks, 1, {TOKENS: DensityLimit(limit, "the cause")})


def settle(stages, loss, need):
    for _ in range(40):
        stages.absorb([loss], profiles(need), TOKENS)
        stages.advance(100)
    return stages.states[0].sparse


@pytest.mark.parametrize("step, expected", [(3, [True, True, False]), (9, [True, False, False])])
def test_sampling_is_sparse_where_training_was_or_had_no_chance(step, expected):
    stages = stages_of(blocks=3, warmup_steps=3)
    stages.absorb([0.1] * 3, profiles(0.2, 0.2, 0.9), TOKENS)
    stages.restore(step, [{"sparse": sparse} for sparse in (True, False, True)])
    assert [state.sparse for state in stages.states] == expected


def test_a_block_turns_sparse_right_after_the_warm_up_and_not_unobserved():
    stages = stages_of(warmup_steps=3)
    stages.advance(4)
    assert not stages.states[0].sparse
    stages.absorb([0.1], profiles(0.2), TOKENS)
    for step, sparse in (3, False), (4, True):
        stages.advance(step)
        assert stages.states[0].sparse == sparse


def test_hysteresis_on_the_predictor_loss():
    stages = stages_of(threshold=0.2)
    seen = [settle(stages, loss, 0.2) for loss in (0.25, 0.19, 0.25, 0.31, 0.25, 0.19)]
    assert seen == [False, True, True, False, False, True]


def test_hysteresis_on_the_density():
    stages = stages_of(limit=0.6)
    seen = [settle(stages, 0.1, need) for need in (0.59, 0.55, 0.59, 0.62, 0.59)]
    assert seen == [False, True, True, False, False]


def test_one_bad_observation_does_not_send_a_block_back():
    stages = stages_of(threshold=0.2)
    assert settle(stages, 0.1, 0.2)
    stages.absorb([0.6], profiles(0.2), TOKENS)
    stages.advance(100)
    assert stages.states[0].sparse


def test_the_log_says_which_block_turns_sparse_and_why_the_others_do_not(caplog):
    stages = stages_of(blocks=3, warmup_steps=1)
    stages.absorb([0.1, 0.5, 0.1], profiles(0.2, 0.2, 0.8), TOKENS)
    with caplog.at_level(logging.INFO, "dsv_train"):
        for step in range(1, 5):
            stages.advance(step)
    warm_up, sparse, loss, density = caplog.messages
    assert "Step 1, blocks 0-2" in warm_up
    assert "attention.warmup_steps=1" in warm_up
    assert "Step 2, block 0: now sparse, keeping 20% of the keys" in sparse
    assert "and 90% of the attention mass" in sparse
    assert "block 1: dense, because the predictor loss is 0.5, not under 0.3" in loss
    assert (
        "block 2: dense, because the budget is 80.1% of the keys, above the limit of 57%" in density
    )
    assert "the cause" in density

    row = stages.metrics([TOKENS])
    assert (row["sparse_blocks"], row["block_0/sparse"], row["block_2/sparsity"]) == (1, 1, 0)
    assert row["sparsity"] == pytest.approx(0.8 / 3, abs=1e-3)
    assert row["predictor_loss"] == pytest.approx(0.7 / 3)


def test_budgets_carry_to_other_lengths_which_may_be_faster_dense():
    limits = {n: DensityLimit(limit, "") for n, limit in [(64_000, 0.6), (6400, 0.5), (640, 0)]}
    stages = Stages(AttentionConfig(warmup_steps=0, mass=0.9, max_density=0.5), 1, 1, limits)
    settle(stages, 0.1, 0.292)
    stages.absorb([0.1], profiles(0.9), 640)
    assert stages.counts(0, 6400).tolist() == [30]
    assert stages.counts(0, 640) is None


def test_state_survives_json():
    stages, restored = stages_of(), stages_of()
    settle(stages, 0.1, 0.2)
    restored.load_json(json.loads(json.dumps(stages.to_json())))
    assert restored.metrics([TOKENS]) == stages.metrics([TOKENS])


@pytest.mark.parametrize("density, is_window", [(0.03, True), (0.1, False)])
def test_the_log_says_when_the_near_tiles_leave_the_predictor_no_choice(density, is_window, caplog):
    caplog.set_level("INFO", "dsv_train")
    settle(stages_of(density=density), 0.1, 0.2)
    assert "now sparse" in caplog.text
    assert ("only the nearest tiles" in caplog.text) == is_window


@pytest.mark.parametrize("needed, is_capped", [(0.1, False), (0.8, True)])
def test_the_log_names_the_bound_that_overrules_the_mass(needed, is_capped, caplog):
    caplog.set_level("INFO", "dsv_train")
    settle(stages_of(max_density=0.2), 0.1, needed)
    assert ("attention.max_density=0.2, rounded up" in caplog.text) == is_capped


@pytest.mark.parametrize("timed", [True, False])
def test_on_a_gpu_a_block_stays_dense_where_its_exchanges_undo_the_gain(timed, caplog):
    """At 1,024 tokens a rank, launching the sparse kernels takes longer than dense attention."""
    caplog.set_level(logging.INFO)
    config = load_config(["model=moviegen_2_7b", "parallel.context=128", "attention.density=0.2"])
    network = assumed_network(config.parallel, 8)
    job = partial(describe_job, config.parallel, config.model, config.attention, network, Passes())
    planner = Planner(config.parallel, job, math.inf)

    def pays(block, tokens, counts):
        return planner.gain(block, tokens, tuple(counts.tolist())) > 1

    for lengths in [2**17], [2**17, 2**19]:
        limits = dict.fromkeys(lengths, DensityLimit(0.6, "the cause", timed))
        stages = Stages(config.attention, 1, 16, limits, pays)
        stages.absorb([0.1], np.tile(PROFILE_DENSITIES, (1, 16, 1)), max(lengths))
        stages.advance(1000)
        for tokens in lengths:
            assert (stages.counts(0, tokens) is None) == (timed and tokens == 2**17)
    assert ("once the exchanges between ranks are counted" in caplog.text) == timed
