"""Several ranks compute what one rank does: the loss, every gradient and the selections."""

import json
import math
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from dsv_train.errors import UserError
from dsv_train.parallel.fsdp import local
from dsv_train.parallel.planning.cost import Passes, plan_bytes
from tests.parallel.jobs import RATES
from tests.parallel.training_cases import (
    DSV,
    LONG,
    SHORT,
    Run,
    check_outcomes,
    set_budgets,
    standing_plans,
    train,
    train_all,
)
from tests.ranks import run_on_ranks
from tests.small_runs import RandomData, small_trainer, take_steps

DENSE = ("attention=dense",)
WINDOW = ("attention=window", "attention.density=0.4")
PAPER = ("attention=dsv_paper", *DSV)
KL = (*DSV, "attention.predictor_objective=kl", "attention.near_density=0.4")
KEEP, REDO = "trainer.recompute=keep_attention", "trainer.recompute=all"


def split(context, head_ranks, *others):
    return f"parallel.context={context}", f"parallel.head_ranks={head_ranks}", *others


# The model has 3 heads. Every run with DSV takes a dense step first.
RUNS = {
    2: {
        "data-parallel": Run(),
        "head-wise": Run(layout=split(2, 2)),
        "sequence-wise": Run(layout=split(2, 1, KEEP)),
        "dense, head-wise": Run(DENSE, split(2, 2, KEEP)),
        "the paper's selection": Run(PAPER, split(2, 1)),
    },
    3: {
        "head-wise": Run(layout=split(3, 3, KEEP)),
        "sequence-wise": Run(layout=split(3, 1, REDO)),
        "dense, sequence-wise": Run(DENSE, split(3, 1)),
    },
    4: {
        "hybrid": Run(layout=split(4, 2, KEEP)),
        "dense, hybrid": Run(DENSE, split(4, 2, REDO)),
        "more ranks than heads": Run(layout=split(4, 4, REDO)),
        "long and short clips": Run(layout=split(4, 1), shapes=(LONG, SHORT)),
        "pooled, hybrid": Run(("attention=pooled", "attention.density=0.4"), split(4, 2)),
        "the KL loss and near tiles": Run(KL, split(2, 1)),
        "window, HSDP": Run(WINDOW, split(2, 1, "parallel.replicas=2")),
    },
    8: {
        "hybrid": Run(layout=split(8, 2, KEEP), shapes=((11, 10, 11),)),
        "more ranks than heads": Run(layout=split(8, 8), shapes=((11, 10, 11),)),
        "sequence-wise": Run(layout=split(8, 1, REDO), shapes=((11, 10, 11),)),
        "dense, hybrid": Run(DENSE, split(8, 4, KEEP), shapes=((11, 10, 11),)),
        "hybrid, HSDP": Run(layout=split(4, 2, "parallel.replicas=2")),
    },
}
train_alone = cache(train)


def outcomes_on(ranks):
    by_run = zip(*run_on_ranks(ranks, train_all, list(RUNS[ranks].values())), strict=True)
    return dict(zip(RUNS[ranks], by_run, strict=True))


@pytest.mark.parametrize("ranks", [2, 3, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_ranks_match_one_rank(ranks):
    outcomes = outcomes_on(ranks)
    for name, run in RUNS[ranks].items():
        print("Checking", name)
        alone = train_alone(run.alone)
        assert bool(alone.selections) == (run.overrides != DENSE)
        check_outcomes(outcomes[name], alone)
        if name == "hybrid":
            assert all(plan.sequence_ranks == ranks // 2 for plan in outcomes[name][0].plans[1])


@pytest.fixture
def slow_device(tmp_path):
    """Rates at which the balance of so small a model is worth a plan."""
    costs = RATES.forward._replace(sparse_flops=1e-8, dense_flops=1e-8)._asdict()
    rates = {"format_version": 1, "source": "a test", "matmul_flop": 1e-8, "copied_byte": 1e-8}
    rates["head_sizes"] = {"32": {"forward": costs, "backward": costs}}
    (tmp_path / "rates.json").write_text(json.dumps(rates))
    return f"parallel.rates={tmp_path / 'rates.json'}"


def test_plans_change_in_mid_run_and_the_result_does_not(slow_device):
    runs = [Run(layout=split(2, 2, slow_device, KEEP)), Run(layout=split(2, "null", slow_device))]
    fixed, free = zip(*run_on_ranks(2, train_all, runs), strict=True)
    for outcomes in (fixed, free):
        check_outcomes(outcomes, train_alone(Run()))
    # The costly head moves on by one with each block and step, and the two ranks share it.
    shared = [[plan.owners.index(None) for plan in step] for step in fixed[0].plans]
    assert shared == [[0, 1], [1, 2]]
    # Three equal dense heads balance on two ranks if one of them is shared.
    assert [row["block_0/head_ranks"] for row in free[0].rows] == [2, 2]
    assert free[0].rows[0]["block_0/load_imbalance"] == pytest.approx((630 + 374) / 945)
    costly, middle, light = (tiles * 64 + 20 for tiles in (9, 4, 2))  # With 20 summaries each.
    # The rank with the light head takes 384 of the costly head's 630 queries.
    imbalance = fixed[0].rows[1]["block_0/load_imbalance"]
    assert imbalance == pytest.approx(2 * (light + costly * 384 / 630) / (costly + middle + light))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shared_heads_on_a_split_sequence_match_one_rank(slow_device, compiled):
    layout = split(4, 2, slow_device, KEEP, f"trainer.compile={compiled}")
    runs = [Run(overrides, layout, shapes=((8, 8, 16),)) for overrides in (DSV, DENSE, WINDOW)]
    runs = runs[:1] if compiled else runs
    for run, *outcomes in zip(runs, *run_on_ranks(4, train_all, runs), strict=True):
        assert all(plan.slices for plan in outcomes[0].plans[1])
        check_outcomes(outcomes, train_alone(run.alone))


def count_and_predict_bytes():
    data, found = RandomData((LONG,)), []
    for head_ranks, recompute in (1, "keep_attention"), (2, "all"), (2, "none"), (4, "all"):
        overrides = [*split(4, head_ranks), f"trainer.recompute={recompute}"]
        overrides += ["attention.observe_every=1", "attention.density=0.3"]
        trainer = small_trainer(*DSV, *overrides, "trainer.global_batch=1", data=data)
        planning = trainer.attention.planning
        for step in (1, 2):
            # Forgotten, so that the shares are this step's and not a moving average.
            planning.planner.remote.clear()
            (row,) = take_steps(trainer, 1, data)
            job = replace(planning.planner.job(630), passes=Passes(1, 4, recompute))
            for block, plan in enumerate(standing_plans(trainer)):
                demand = planning.planner.demand(block, 630, (3, 3, 3) if step == 2 else None)
                share = min(demand.remote[4])
                found.append(
                    (row[f"block_{block}/bytes_sent"], plan_bytes(job, demand, plan), share)
                )
            assert row["bytes_sent"] == sum(counted for counted, *_ in found[-2:])
    return found


def test_a_run_sends_the_bytes_that_its_survey_predicts():
    for found in run_on_ranks(4, count_and_predict_bytes):
        counted, predicted, shares = zip(*found, strict=True)
        assert counted == predicted
        # Measured in the dense step and under a head-wise plan too.
        assert all(0 < share < 1 for share in shares)


def resume_plans(rates):
    def start(*others):
        trainer = small_trainer(*DSV, *split(2, 2, rates), *others)
        take_steps(trainer, 1)
        return trainer, trainer.attention.planning

    trainer, planning = start()
    set_budgets(trainer, 0)
    take_steps(trainer, 1)
    saved = json.loads(json.dumps(planning.to_json()))
    states = []
    # trainer.recompute=auto sets the memory cap anew at each launch.
    again = start("run.seed=1", "parallel.attention_memory_gb=7")
    for _, other in again, start("parallel.head_ranks=1"):
        states.append(other.to_json())
        other.load_json(saved)
        states.append(other.to_json())
    return saved, *states


def test_plans_resume_in_the_same_layout_and_start_afresh_in_another(slow_device):
    saved, fresh, resumed, other, other_loaded = run_on_ranks(2, resume_plans, slow_device)[0]
    assert len(saved["plans"]) == 2 and saved["remote"]
    assert fresh != saved == resumed
    assert other == other_loaded != saved


def held_and_refused():
    def shard_while_empty(module, **options):
        assert all(parameter.is_meta for parameter in module.parameters())
        return fully_shard(module, **options)

    with patch("dsv_train.parallel.fsdp.fully_shard", shard_while_empty):
        trainer = small_trainer(*DENSE, "parallel.context=2", "trainer.ema_decay=0.9")
    take_steps(trainer, 1)
    parameters = list(trainer.model.parameters())
    kinds = [parameters, trainer.average.weights.values()]
    kinds += [
        [trainer.optimizer.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq")
    ]
    whole = 4 * sum(math.prod(p.shape) for p in parameters)
    held = [sum(local(x).untyped_storage().nbytes() for x in kind) / whole for kind in kinds]
    refusals = []
    for override in ("parallel.context=3", "parallel.replicas=8"):
        with pytest.raises(UserError) as caught:
            small_trainer(override)
        refusals.append(str(caught.value))
    return held, refusals


def test_ranks_hold_only_their_shard_and_refuse_layouts_that_do_not_divide_them():
    for held, refusals in run_on_ranks(4, held_and_refused):
        assert held == pytest.approx([0.25] * 4, abs=0.01)
        assert refusals[0].startswith("parallel.context=3 does not divide")
        assert refusals[1].startswith("parallel.replicas=8 does not divide")
        assert all(text.endswith("one of: 1, 2, 4.") for text in refusals)


def test_head_ranks_must_divide_the_context_ranks():
    with pytest.raises(UserError, match=r"parallel\.head_ranks=4 .* one of: 1, 2, 3, 6\."):
        small_trainer(*split(6, 4))


def losses_and_norms(*overrides):
    """Of a dense step and two sparse ones, which barely move the weights."""
    trainer = small_trainer(*DSV, "attention.density=0.5", "optimizer.lr=1e-9", *overrides)
    return [(row["loss"], row["grad_norm"]) for row in take_steps(trainer, 3)]


def test_bf16_on_ranks_stays_close_to_fp32():
    found = run_on_ranks(2, losses_and_norms, *split(2, 1, KEEP), "trainer.precision=bf16")[0]
    torch.testing.assert_close(found, losses_and_norms(), rtol=2e-2, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("head_ranks", [1, 2])
def test_compiled_blocks_on_ranks_match_one_rank(head_ranks):
    layout = split(2, head_ranks, KEEP, "trainer.compile=true")
    found = run_on_ranks(2, losses_and_norms, *layout)[0]
    torch.testing.assert_close(found, losses_and_norms(), rtol=1e-4, atol=0)


def count_graphs(rates):
    """After each step, the compiled graphs so far and the first block's plan."""
    graphs, history = [], []

    def backend(graph, _inputs, **_options):
        graphs.append(graph)
        return graph.forward

    overrides = [*DSV, *split(2, 2, rates, KEEP), "trainer.compile=true", "model.blocks=12"]
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        trainer = small_trainer(*overrides, "trainer.global_batch=1")
    for step in range(4):
        take_steps(trainer, 1)
        history.append((len(graphs), standing_plans(trainer)[0]))
        set_budgets(trainer, step)
    return history, any("silu" in graph.code for graph in graphs)


@pytest.mark.slow
def test_blocks_share_their_compiled_graphs_and_a_new_plan_needs_none(slow_device):
    history, has_mlp = run_on_ranks(2, count_graphs, slow_device)[0]
    counts, plans = zip(*history, strict=True)
    assert len(set(plans[1:])) == 3
    assert counts[1] == counts[3] < 12, counts
    assert has_mlp
