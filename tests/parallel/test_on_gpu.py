"""The sharding and exchange code with the Triton kernels, as far as one GPU can show it.

Without a GPU, the tests of one rank run on gloo.
"""

import os
from dataclasses import replace
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dsv_train.attention.context_attention import ContextAttention
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.rank_plan import Plan, Slice
from dsv_train.peers import RankGroup
from dsv_train.sparsity.attention_config import AttentionConfig
from tests.parallel.exchange_cases import Case, check_results, on_this_rank, run_cases
from tests.parallel.training_cases import DSV, Run, check_outcomes, train, train_all
from tests.small_runs import small_trainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NCCL = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
# Adam makes a full step of a gradient that is only rounding, and a GPU's rounding varies.
RUN = Run((*DSV, "optimizer.lr=1e-6"), device=DEVICE)
KEEP = "trainer.recompute=keep_attention"


def cases_for(plan):
    """In the large models' dtype and head size, so that their kernels run."""
    densities = (0.15, 0.6, 0.3)
    case = Case(plan, 1317, densities, 1, 128, AttentionConfig(), torch.bfloat16, DEVICE)
    return [case, replace(case, clips=2, recompute=True), replace(case, densities=None)]


def launch(folder, ranks, backend, function, *arguments):
    """Each rank's result. Spawned, because a forked process cannot use CUDA."""
    torch.multiprocessing.spawn(_run_rank, (ranks, folder, backend, function, arguments), ranks)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def _run_rank(rank, ranks, folder, backend, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=2)
    )
    torch.save(function(*arguments), folder / f"{rank}.pt")
    # No rank may close its connections while another still reads from them.
    dist.all_reduce(torch.zeros(1))
    dist.destroy_process_group()


def forced_attention(link, plan, tokens, device, sequence=True):
    """One rank exchanges nothing unless it is made to. A split of the sequence has one round."""
    with patch("dsv_train.parallel.rank_plan.PAIRS_PER_ROUND", 2**60 if sequence else 1):
        attention = ContextAttention(link, plan, tokens, device)
    attention.splits_heads, attention.splits_sequence = True, sequence
    return attention


def exchange_with_itself(cases):
    builds = forced_attention, partial(forced_attention, sequence=False)
    return [[on_this_rank(case, build)[0] for build in builds] for case in cases]


def test_exchanges_under_nccl(tmp_path):
    cases = cases_for(Plan(1, 1, (0, 0, 0)))
    (results,) = launch(tmp_path, 1, NCCL, exchange_with_itself, cases)
    for case, (both, heads_alone) in zip(cases, results, strict=True):
        check_results(case, [both])
        check_results(case, [heads_alone])


@pytest.mark.gpu
def test_exchanges_between_two_ranks_on_one_gpu(tmp_path):
    head_wise = cases_for(Plan(2, 1, (0, 1, 0)))
    idle_rank = cases_for(Plan(2, 1, (1, 1, 1)))[::2]
    shared = cases_for(Plan(2, 1, (0, None, 1), slices=(Slice(1, 0, 512), Slice(1, 512, 1317))))
    cases = [*head_wise, *idle_rank, *shared, *cases_for(Plan(1, 2, (0, 0, 0)))]
    by_case = zip(*launch(tmp_path, 2, "gloo", run_cases, cases), strict=True)
    for case, ranks in zip(cases, by_case, strict=True):
        check_results(case, [results for results, *_ in ranks])


def run_twice_deterministically(case):
    torch.use_deterministic_algorithms(True)
    return [results for results, *_ in run_cases([case] * 2)]


@pytest.mark.gpu
def test_fetching_among_three_ranks_repeats_bit_for_bit(tmp_path, monkeypatch):
    """Three, because the sum of two gradients does not depend on their order."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case = cases_for(Plan(1, 3, (0, 0, 0)))[1]
    first, second = zip(
        *launch(tmp_path, 3, "gloo", run_twice_deterministically, case), strict=True
    )
    check_results(case, first)
    assert all(map(torch.equal, first, second))


def build_sharded_alone(*overrides, data, device):
    """One rank shards nothing unless it is made to."""
    world, here = RankGroup(dist.group.WORLD), torch.device(device)
    mesh = Mesh(here, world, world, dist.init_device_mesh(device, (1,)))
    with patch("tests.small_runs.build_mesh", return_value=mesh):
        trainer = small_trainer(*overrides, data=data, device=device)
    assert all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    for module in trainer.attention.modules:
        module.context = forced_attention(Link(world), Plan(1, 1, (0, 0, 0)), 630, here)
    return trainer


def train_alone_and_sharded():
    return train(RUN), train(replace(RUN, layout=(KEEP,)), build_sharded_alone)


def test_fsdp_and_exchanges_under_nccl_match_plain_training(tmp_path):
    ((alone, sharded),) = launch(tmp_path, 1, NCCL, train_alone_and_sharded)
    check_outcomes([sharded], alone)


@pytest.mark.gpu
def test_training_on_two_ranks_on_one_gpu_matches_one_rank(tmp_path):
    layouts = [("parallel.context=2", f"parallel.head_ranks={n}", KEEP) for n in (2, 1)]
    runs = [replace(RUN, layout=layout) for layout in layouts]
    by_run = zip(*launch(tmp_path, 2, "gloo", train_all, runs), strict=True)
    alone = train(RUN)
    for outcomes in by_run:
        check_outcomes(outcomes, alone)
