"""Every kind of plan computes whole-clip attention, and sends the bytes that were predicted."""

from functools import partial
from itertools import pairwise
from statistics import fmean

import numpy as np
import pytest
import torch

from dsv_train.attention.context_attention import ContextAttention
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.mesh import build_mesh
from dsv_train.parallel.parallel_config import ParallelConfig, divisors
from dsv_train.parallel.planning.cost import Demand, Passes, cell_lengths, plan_bytes
from dsv_train.parallel.planning.network import measured_network
from dsv_train.parallel.rank_plan import Plan, Slice, token_bounds
from dsv_train.parallel.rows import take_rows
from dsv_train.peers import RankGroup
from dsv_train.simulation.replay import _LoneRank, _NoiseLink
from dsv_train.sparsity.attention_config import AttentionConfig
from tests.parallel.exchange_cases import Case, check_results, run_cases, whole_clip
from tests.parallel.jobs import make_job
from tests.ranks import run_on_ranks

DENSITIES = (0.1, 0.6, 0.2, 0.35, 0.1)
SINGLE_KEYS = AttentionConfig(group_size=32, tile_size=1, probes=1, keep_own=False, rank=8)


def sharing_cases(head_ranks, ranks, inside, tokens):
    """Cells differ in length, so a head's last slice is cut short in some."""
    longest = max(cell_lengths(tokens, ranks, head_ranks))

    def plan(owners, *teams):
        slices = [
            Slice(head, *span) for head, starts in teams for span in pairwise((*starts, longest))
        ]
        return Plan(head_ranks, ranks // head_ranks, owners, inside, tuple(slices))

    teams = [(3, (0, 128)), (1, (0, 256))][: head_ranks // 2]
    shared = dict(teams)
    owners = tuple(None if head in shared else head % 3 % head_ranks for head in range(5))
    mixed, alone = plan(owners, *teams), plan((None,), (0, range(0, 128 * head_ranks, 128)))
    return [
        Case(mixed, tokens, None, clips=2),
        Case(mixed, tokens, DENSITIES, clips=2, recompute=True),
        Case(mixed, tokens, DENSITIES, dtype=torch.bfloat16, in_parts=False),
        Case(alone, tokens, (0.1,), config=SINGLE_KEYS),
        # The last ranks have no slice.
        Case(plan((None, 1), (0, (0,))), tokens, (0.3, 0.2)),
    ]


def cases_for(ranks):
    """Random owners leave some ranks with several heads and others with none."""
    random, tokens, cases = np.random.default_rng(ranks), 128 * (ranks + 1) + 37, []
    for head_ranks in divisors(ranks):
        for inside in (True, False) if 1 < head_ranks < ranks else (True,):
            owners = tuple(random.integers(head_ranks, size=len(DENSITIES)).tolist())
            plan = Plan(head_ranks, ranks // head_ranks, owners, inside)
            idle = Plan(head_ranks, ranks // head_ranks, (head_ranks - 1,) * 2, inside)
            cases += [
                Case(plan, tokens, None, clips=2),
                Case(plan, tokens, DENSITIES, recompute=True),
                Case(plan, tokens - 37, DENSITIES, clips=2, in_parts=False),
                Case(plan, tokens, DENSITIES, clips=2, dtype=torch.bfloat16),
                Case(idle, tokens, None, recompute=True),
                Case(idle, tokens, (0.02, 0.1), config=SINGLE_KEYS),
            ]
            if head_ranks > 1:
                cases += sharing_cases(head_ranks, ranks, inside, tokens)
    short = Plan(ranks, 1, (1, None, 1, 1, 0), slices=(Slice(1, 0, 128), Slice(1, 128, 131)))
    shorts = short, Plan(ranks, 1, (1, 0, 1, 1, 0))
    return cases + [Case(plan, 131, DENSITIES, clips=2) for plan in shorts]


@pytest.fixture(scope="module", params=[2, 3, 4, pytest.param(8, marks=pytest.mark.slow)])
def runs(request):
    """Each case with its ranks' results, bytes and surveys."""
    cases = cases_for(request.param)
    by_case = zip(*run_on_ranks(request.param, run_cases, cases), strict=True)
    return [(case, *zip(*ranks, strict=True)) for case, ranks in zip(cases, by_case, strict=True)]


def remote_shares(case, selection, cells, queries=slice(None)):
    """[B, H], from the mask of every query against every key. queries: those of each cell."""
    ranks = case.plan.head_ranks * case.plan.sequence_ranks
    mask, keys = selection.token_mask(case.tokens, case.tokens), 0
    for start, stop in pairwise(token_bounds(case.tokens, ranks)[:: ranks // cells]):
        needed = mask[:, :, start:stop][:, :, queries].any(2)
        needed[..., case.tokens - case.tokens % selection.tile_size :] = True
        keys += needed[..., :start].sum(2) + needed[..., stop:].sum(2)
    return keys.double() / ((cells - 1) * case.tokens)


def fetched_shares(case):
    """[H]. That of a shared head is the mean of its slices'."""
    shares = partial(remote_shares, case, whole_clip(case)[1], case.plan.sequence_ranks)
    by_head = []
    for head in range(len(case.plan.owners)):
        spans = [slice(*span) for each, *span in case.plan.slices if each == head] or [slice(None)]
        by_head.append(fmean(shares(span)[:, head].mean() for span in spans))
    return by_head


def test_outputs_and_gradients_match_the_whole_clip(runs):
    for case, results, _, _ in runs:
        check_results(case, results)


def test_survey_measures_the_union_for_every_split(runs):
    below_one = 0
    for case, _, _, surveys in runs:
        if surveys[0]:
            _, selection = whole_clip(case)
            assert all(survey == surveys[0] for survey in surveys)
            assert list(surveys[0]) == divisors(len(surveys))[1:]
            for cells, shares in surveys[0].items():
                assert list(shares) == remote_shares(case, selection, cells)[0].tolist()
                below_one += min(shares) < 1
    assert below_one


def test_predicted_bytes_equal_counted_bytes(runs):
    for case, _, sent, _ in runs:
        config, cells, remote = case.config, case.plan.sequence_ranks, {}
        if case.counts is not None and cells > 1:
            remote[cells] = fetched_shares(case)
        job = make_job(
            case.tokens,
            len(sent),
            len(case.plan.owners),
            case.head_size,
            passes=Passes(case.clips, case.dtype.itemsize, "all" if case.recompute else "none"),
            tile_size=config.tile_size,
            predictor_rank=config.rank,
            summaries=config.summarises,
        )
        assert plan_bytes(job, Demand(case.counts, remote), case.plan) == sum(sent), case


def test_other_rounds_of_heads_travel_while_one_is_computed_in_both_passes(monkeypatch):
    monkeypatch.setattr("dsv_train.parallel.rank_plan.PAIRS_PER_ROUND", 1)
    travelling, during = set(), []

    class LoneLink(Link):
        def launch(self, rows, send, receive):
            travelling.add(transfer := object())
            return lambda: travelling.remove(transfer) or rows

    def attend(q, k, v, text):
        during.append(len(travelling))
        out = q + k + v
        out.register_hook(lambda _: during.append(len(travelling)))
        return out

    monkeypatch.setattr("dsv_train.attention.context_attention._dense_attention", attend)
    module = ContextAttention(LoneLink(RankGroup(None)), Plan(1, 1, (0, 0)), 8, torch.device("cpu"))
    module.splits_heads = True
    qkv = torch.randn(3, 1, 2, 8, 4, requires_grad=True)
    out = module(*qkv, None)
    out.sum().backward()
    assert torch.equal(out, qkv[0] + qkv[1] + qkv[2])
    # The next round's q, k and v, then the last one's output. Their gradients mirror that.
    assert during == [3, 1, 1, 3]


def test_under_a_sequence_split_no_round_waits_for_another_s_output(monkeypatch):
    """Or a rank with a light head could not start its slice before the heaviest head is done."""
    events = []

    class NotingLink(_NoiseLink):
        def launch(self, rows, send, receive):
            events.append("heads" if rows.ndim == 2 else "keys")
            return super().launch(rows, send, receive)

    def attend(q, k, v, text):
        events.append("attend")
        return q

    monkeypatch.setattr("dsv_train.attention.context_attention._dense_attention", attend)
    plan = Plan(2, 2, (0, 1, None), slices=(Slice(2, 0, 128), Slice(2, 128, 256)))
    link = NotingLink(_LoneRank(size=4), torch.zeros(2**20))
    ContextAttention(link, plan, 512, torch.device("cpu"))(*torch.zeros(3, 1, 3, 128, 4), None)
    assert events == [*["heads"] * 3, *["keys", "keys", "attend"] * 2, "heads"]


def test_returning_gradients_are_added_in_fp32():
    """In bf16, 256 + 1 is 256."""
    rows = torch.zeros(1, 4, dtype=torch.bfloat16, requires_grad=True)
    taken = take_rows(rows, torch.zeros(65, dtype=torch.int64))
    taken.backward(torch.tensor([256.0] + [1.0] * 64).bfloat16()[:, None].expand(-1, 4))
    assert rows.grad.tolist() == [[320] * 4]


def measure_networks():
    mesh = build_mesh(ParallelConfig(context=2), torch.device("cpu"))
    given = ParallelConfig(context=2, intra_node_gbytes=7.0)
    return [measured_network(ParallelConfig(context=2), size, mesh) for size in (1, 2)] + [
        measured_network(given, 2, mesh)
    ]


def test_ranks_agree_on_the_bandwidths_that_the_config_leaves_open():
    first, second = run_on_ranks(2, measure_networks)
    assert first == second
    apart, together, given = first
    # A measurement is a power of the root of 2, which no assumed figure is.
    assert apart.intra_node_gbytes == 300 and apart.inter_node_gbytes != 20
    assert together.intra_node_gbytes != 300 and together.inter_node_gbytes == 20
    assert given.intra_node_gbytes == 7
