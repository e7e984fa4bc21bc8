import pytest
import torch

from dsv_train.simulation.memory import USABLE_MEMORY, describe_modes
from dsv_train.training.block_wrapping import wrap_blocks
from tests import small_runs
from tests.parallel.peak_memory import peak_of
from tests.ranks import run_on_ranks
from tests.small_runs import RandomData, small_trainer
from tests.training.memory.lora_steps import results_of
from tests.training.memory.test_offloading import assert_same

KEYS = ["attention=dense", "trainer.global_batch=1", "model.blocks=4", "model.mlp_size=256"]
SHORT, LONG = (1, 8, 8), (4, 16, 16)


def auto_trainer(megabytes, *overrides, shapes=(SHORT, LONG)):
    keys = [*KEYS, "trainer.recompute=auto", f"plan.memory_gb={megabytes / 1000}", *overrides]
    return small_trainer(*keys, data=RandomData(shapes))


def test_the_longest_clips_fit_and_use_most_of_the_memory():
    trainer = auto_trainer(75)
    assert set(trainer.recompute) == {"keep_outputs", "none"}
    peak = peak_of(trainer, RandomData((LONG,)))
    assert 0.6 * 75e6 < peak < USABLE_MEMORY * 75e6
    assert set(auto_trainer(75, shapes=(SHORT,)).recompute) == {"none"}
    assert set(auto_trainer(1).recompute) == {"all"}


def test_the_log_does_not_read_as_if_nothing_were_chosen():
    text = describe_modes(["keep_attention", "none", "none"])
    assert text == "keep_attention in 1 block and no recomputation in 2 blocks"


def test_blocks_that_recompute_differently_give_the_same_results():
    keys, data = [*small_runs.SPARSE_FROM_STEP_2, "model.blocks=4"], small_runs.DATA
    mixed, plain = small_trainer(*keys), small_trainer(*keys)
    modes = ["all", "keep_attention", "keep_outputs", "none"]
    wrap_blocks(mixed.model.blocks, mixed.config.trainer, 1, modes, mixed.mesh.device)
    assert_same(results_of(mixed, 1, data), results_of(plain, 1, data))


def choices_with_unequal_memory():
    megabytes = [40, 1000][torch.distributed.get_rank()]
    return [auto_trainer(each, "parallel.context=2").recompute for each in (megabytes, 40, 1000)]


@pytest.mark.slow
def test_all_ranks_follow_the_one_with_the_least_memory():
    for chosen, for_least, for_most in run_on_ranks(2, choices_with_unequal_memory):
        assert chosen == for_least != for_most


@pytest.mark.gpu
def test_a_capped_gpu_is_not_overrun():
    cap, data = 5e9, RandomData(((8, 64, 64),))
    keys = ["model.blocks=12", "model.heads=4", "model.head_size=128", "model.mlp_size=1408"]
    keys += ["trainer.recompute=auto", "trainer.precision=bf16", "trainer.compile=true"]
    keys += ["trainer.global_batch=1", *small_runs.SPARSE_FROM_STEP_2, "attention.density=0.2"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        trainer = small_trainer(*keys, data=data, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        small_runs.take_steps(trainer, 3, data)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert set(trainer.recompute) == {"keep_outputs", "none"}
    assert torch.cuda.max_memory_allocated() > 0.5 * cap


def planned_passes():
    trainers = (auto_trainer(megabytes, "parallel.context=2") for megabytes in (1, 1000))
    return [trainer.attention.planning.passes.recompute for trainer in trainers]


@pytest.mark.slow
def test_the_planner_counts_the_passes_that_auto_chose():
    assert run_on_ranks(2, planned_passes) == [["all", "none"]] * 2
