"""The solver against exhaustive search, and the cost model against sums done by hand."""

import json
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement, product

import numpy as np
import pytest

from dsv_train.errors import UserError
from dsv_train.parallel.parallel_config import ParallelConfig, divisors
from dsv_train.parallel.planning.cost import (
    Demand,
    Passes,
    cell_lengths,
    plan_imbalance,
    plan_seconds,
    rank_memory,
    rank_seconds,
    split_costs,
)
from dsv_train.parallel.planning.network import Network
from dsv_train.parallel.planning.planner import Planner
from dsv_train.parallel.planning.rates import Launches, Rates, Work, load_rates
from dsv_train.parallel.planning.solver import least_memory, plan_memory, solve
from dsv_train.parallel.rank_plan import Plan, Slice
from tests.parallel.jobs import make_job

TOKENS = 2**17
SHIPPED = load_rates(None, 128)


def random_problem(seed):
    random = np.random.default_rng(seed)
    ranks = int(random.choice([2, 3, 4, 6]))
    heads = int(random.integers(2, 7 if ranks == 6 else 9))
    speeds = 10 ** random.uniform([1, 0], [2.6, 1.5])
    network = Network(int(random.choice([2, 3, 8])), *speeds.tolist())
    job = make_job(int(random.integers(2**14, 2**18)), ranks, heads, network=network)
    if seed % 3 == 0:
        host = Launches(*random.uniform(0, 5e-3, len(Launches._fields)))
        job = replace(job, rates=replace(job.rates, host_forward=host, host_backward=host))
    counts = np.ceil(random.uniform(0.02, 0.5, heads) * job.tokens / 64).astype(int)
    remote = {cells: tuple(random.uniform(0.1, 1, heads)) for cells in divisors(ranks)[1:]}
    demand = Demand(tuple(counts.tolist()), remote)
    return job, demand, least_memory(job, demand, None) * random.choice([1, 1.5, 3, np.inf])


def exhaustive_seconds(job, demand, memory, sharing):
    best = np.inf
    for ranks, inside in product(divisors(job.ranks), (True, False)):
        costs = split_costs(job, demand, ranks, inside)
        fits = [sum(rank_memory(job, demand, ranks, n)) <= memory for n in range(job.heads + 1)]
        # Ranks are alike, so it is enough to give out the slices in one order.
        counts = [0, *range(2, ranks + 1)] if sharing else [0]
        for count in counts:
            for sliced in combinations_with_replacement(range(job.heads), count):
                if all(sliced.count(head) > 1 for head in sliced):
                    best = min(best, best_with_slices(costs, np.array(fits), np.array(sliced)))
    return best


def best_with_slices(costs, fits, sliced):
    """Over every deal of the other heads, where the ranks of a shared head finish together."""
    ranks, weights = costs.head_ranks, np.add(costs.of_queries, costs.of_keys)
    whole = [head for head in range(len(weights)) if head not in sliced]
    owners = np.array(list(product(range(ranks), repeat=len(whole))))
    owned = owners[:, None] == np.arange(ranks)[:, None]  # [deals, ranks, whole heads]
    loads, counts = owned @ weights[whole], owned.sum(2)
    shares = np.zeros(loads.shape)
    valid = fits[(counts + (np.arange(ranks) < len(sliced))).max(1)]
    for head in set(sliced):
        team = np.flatnonzero(sliced == head)
        level = (loads[:, team].sum(1, keepdims=True) + costs.of_queries[head]) / len(team)
        shares[:, team] = (level - loads[:, team]) / costs.of_queries[head]
        loads[:, team] = level + costs.of_keys[head]
        valid &= (shares[:, team] > 0).all(1)
    by_rank = loads, counts, shares, costs.taken(counts, shares)
    load, most, widest, taken = (x.max(1)[valid] for x in by_rank)
    finish = np.vectorize(costs.finish, otypes=[float])
    return finish(load, most, len(set(sliced)), len(sliced), widest, taken).min(initial=np.inf)


def test_solver_is_within_two_percent_of_exhaustive_search():
    splits = set()
    for seed in range(120):
        job, demand, memory = random_problem(seed)
        plan = solve(job, demand, memory, sharing=False)
        assert plan_memory(job, demand, plan) <= memory
        ratio = plan_seconds(job, demand, plan) / exhaustive_seconds(job, demand, memory, False)
        assert 1 - 1e-9 < ratio < 1.02, seed
        splits.add((plan.head_ranks > 1, plan.sequence_ranks > 1))
    assert len(splits) == 3


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 400), marks=pytest.mark.slow)])
def test_solver_is_within_two_percent_of_exhaustive_search_with_shared_heads(seeds):
    sharing = 0
    for seed in seeds:
        job, demand, memory = random_problem(seed)
        if job.ranks**job.heads < 20_000:
            plan = solve(job, demand, memory)
            assert plan_memory(job, demand, plan) <= memory
            best = exhaustive_seconds(job, demand, memory, True)
            assert plan_seconds(job, demand, plan) < 1.02 * best, seed
            sharing += bool(plan.slices)
    assert sharing > 5


def test_a_shared_head_s_slices_cover_every_cell_once():
    sharing = 0
    for seed in range(100):
        job, _, memory = random_problem(seed)
        job = replace(job, tokens=128 * job.ranks + 13 * seed, network=Network(8, np.inf, np.inf))
        job = replace(job, rates=Rates("", Work(sparse_flops=1), Work(), 0, 0))
        counts = np.random.default_rng(seed).integers(1, job.tokens // 64, job.heads)
        plan = solve(
            job,
            Demand(tuple(counts.tolist())),
            memory,
            head_ranks=job.ranks // (1 + (job.ranks > 3)),
        )
        for length in cell_lengths(job.tokens, job.ranks, plan.head_ranks):
            queries = [
                (each.head, n) for each in plan.slices for n in range(length)[slice(*each[1:])]
            ]
            shared = [head for head, owner in enumerate(plan.owners) if owner is None]
            assert queries == list(product(shared, range(length)))
            assert all(start % 128 == 0 and start < length for _, start, _ in plan.slices)
        sharing += bool(plan.slices)
    assert sharing > 30


def test_heads_are_dealt_better_than_longest_first():
    """That gives 3+2+2 against 3+2."""
    job, demand = make_job(TOKENS, 2, 5, summaries=False), Demand((600, 600, 400, 400, 400))
    plan = solve(job, demand, head_ranks=2)
    assert plan.owners == (0, 0, 1, 1, 1)
    assert plan_imbalance(job, demand, plan) == 1
    assert plan_imbalance(job, demand, Plan(2, 1, (0, 1, 0, 1, 0))) == pytest.approx(7 / 6)


def test_one_costly_head_is_shared_or_else_split_by_sequence():
    job, demand = make_job(TOKENS, 4, 4), Demand((1000, 100, 100, 100))
    assert solve(job, Demand((200,) * 4)) == Plan(4, 1, (0, 1, 2, 3))
    shared, whole = solve(job, demand), solve(job, demand, sharing=False)
    assert shared.owners == (None, 1, 2, 3) and len(shared.slices) == 4
    assert plan_imbalance(job, demand, shared) < 1.05
    assert whole.sequence_ranks > 1
    assert plan_seconds(job, demand, shared) < plan_seconds(job, demand, whole)


def test_24_equal_heads_fill_16_nodes_evenly():
    job = make_job(2**19, 128, 24, 256)
    plan = solve(job, Demand())
    assert plan_imbalance(job, Demand(), plan) == 1
    assert (plan.head_ranks, plan.most_whole_heads, plan.owners.count(None)) == (16, 1, 8)


def test_a_plan_names_each_rank_s_heads_and_slice():
    plan = Plan(4, 1, (None, 0, 2, 2), slices=(Slice(0, 0, 128), Slice(0, 128, 512)))
    assert str(plan) == "4 head x 1 sequence ranks, heads 1,25% of 0 | 75% of 0 | 2,3 | -"
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


def test_a_plan_of_checkpoint_format_1_goes_on():
    plan = {"head_ranks": 2, "sequence_ranks": 1, "owners": [0, 1, 1, 1], "heads_inside": True}
    entry = {"block": 0, "tokens": TOKENS, "plan": plan, "counts": [2000, 9, 9, 9], "remote": {}}
    planner = make_planner()
    planner.load_json({"remote": {}, "plans": [entry]})
    assert planner.review(0, TOKENS, (2000, 9, 9, 9)) == Plan(2, 1, (0, 1, 1, 1))


def test_more_heads_are_never_taken_to_need_less_memory():
    """The solver bisects it. Three heads are fetched as one part here, and four as two."""
    job = make_job(2**18, 16, 12)
    sizes = [sum(rank_memory(job, Demand(), 2, heads)) for heads in range(13)]
    assert sizes == sorted(sizes)


def test_the_heavier_traffic_stays_inside_a_node():
    job = make_job(TOKENS, 16, 2)
    everything, nothing = (Demand((200, 200), {8: (share, share)}) for share in (1.0, 0.0))
    assert not solve(job, everything, head_ranks=2).heads_inside
    assert solve(job, nothing, head_ranks=2).heads_inside


def test_a_memory_cap_limits_the_heads_of_a_rank():
    job, demand = make_job(TOKENS, 2, 6), Demand((1500,) + (200,) * 5)
    whole = partial(solve, job, demand, head_ranks=2, sharing=False)
    assert whole().most_heads == 5
    assert whole(sum(rank_memory(job, demand, 2, 4))).most_heads == 4
    assert whole(1).most_heads == 3
    assert solve(job, demand, head_ranks=2).slices
    assert solve(job, demand, 1, 2) == whole(1)


def test_a_clip_too_short_to_split_by_sequence_runs_head_wise():
    assert solve(make_job(384, 4, 2), Demand(), head_ranks=1).head_ranks == 4
    assert solve(make_job(385, 4, 2), Demand(), head_ranks=1).head_ranks == 1


@pytest.mark.parametrize("recompute, runs", [("none", 1), ("keep_attention", 1), ("all", 2)])
def test_seconds_of_two_ranks_by_hand(recompute, runs):
    rates = Rates("", Work(sparse_flops=1e-12), Work(sparse_flops=3e-12), 0, 0)
    job = make_job(4096, 2, 3, network=Network(1, 99, 1e-3), passes=Passes(1, 2, recompute))
    job, demand = (
        replace(job, rates=rates, predictor_rank=16),
        Demand((8, 4, 4), {2: (0.5, 0.5, 0.5)}),
    )
    trips = 2 if recompute == "none" else 3
    # Each head scores its tiles' keys, and all 128 summaries.
    compute = 4 * 128 * 4096 * (8 * 64 + 2 * 128) * (runs + 3) * 1e-12
    # The rank with two heads takes half of their q, k and v, and returns half of their output.
    traded = trips * 4 * 2 * 2048 * 256 / 1e6
    assert plan_seconds(job, demand, Plan(2, 1, (0, 1, 1))) == pytest.approx(
        compute + traded, abs=1e-3
    )
    compute = 4 * 128 * 2048 * (16 * 64 + 3 * 128) * (runs + 3) * 1e-12
    # Besides 1,024 keys and values, a cell takes 64 summaries and 128 rows of moments.
    fetched = 3 * (trips * 2 * (1024 + 64 + 128) * 256 + (trips - 1) * (2048 * 32 + 32)) / 1e6
    assert plan_seconds(job, demand, Plan(1, 2, (0, 0, 0))) == pytest.approx(
        compute + fetched, abs=1e-3
    )
    # The first rank has a light head and three quarters of the heavy one. It is charged
    # for the other rank's half of both heads, which is the most that such a slice can need.
    shared = Plan(2, 1, (None, 0, 1), slices=(Slice(0, 0, 3072), Slice(0, 3072, 4096)))
    compute = 4 * 128 * (4096 * 6 * 64 + 3072 * 10 * 64) * (runs + 3) * 1e-12
    traded = trips * 4 * 2 * 2048 * 256 / 1e6
    assert plan_seconds(job, demand, shared) == pytest.approx(compute + traded, abs=1e-3)


def test_under_a_sequence_split_heads_and_slices_take_one_exchange():
    rates = Rates("", Work(), Work(), 0, 0)
    job = replace(make_job(4096, 4, 2, network=Network(1, 99, 1e-3)), rates=rates)
    job = replace(job, passes=Passes(1, 2, "none"))
    apart, moved = Plan(2, 2, (0, 1)), Plan(2, 2, (None, 1), slices=(Slice(0, 0, 2048),))
    # The same rows reach the same ranks. In two exchanges, each rank would wait for the other.
    seconds = plan_seconds(job, Demand(), moved)
    assert plan_seconds(job, Demand(), apart) <= seconds < 1.2 * plan_seconds(job, Demand(), apart)


def make_planner(**config):
    config = ParallelConfig(context=2, **config)
    return Planner(config, partial(make_job, ranks=2, heads=4), config.attention_memory(np.inf))


def test_only_a_sparse_split_of_the_sequence_picks_keys():
    job = replace(make_job(4096, 2, 2), rates=Rates("", Work(), Work(), 0, 0))
    picking = replace(job, rates=Rates("", Work(), Work(picked_bytes=1), 0, 0))

    def picked(demand, plan):
        return plan_seconds(picking, demand, plan) - plan_seconds(job, demand, plan)

    sparse, by_sequence = Demand((8, 4), {2: (0.5, 0.25)}), Plan(1, 2, (0, 0))
    # K and V of each head: the rank's own 2,048 tokens, and its share of the other's.
    assert picked(sparse, by_sequence) == pytest.approx(2 * 256 * (3072 + 2560))
    assert picked(Demand(), by_sequence) == picked(sparse, Plan(2, 1, (0, 1))) == 0


def test_a_rank_takes_the_longer_of_its_launches_and_its_work():
    host = {
        "host_forward": Launches(1, 2, 4, 8, 16, 32),
        "host_backward": Launches(filled_parts=1000),
    }
    job = make_job(2**18, 4, 6, passes=Passes(recompute="all"))
    slow_host = replace(job, rates=replace(job.rates, **host))
    sparse, hybrid = Demand((100,) * 6), Plan(2, 2, (0, 1) * 3)
    # Three heads of 131,072 queries make three parts.
    assert rank_seconds(slow_host, sparse, hybrid, 0) == 31 + 3 * 32 + 3000
    assert plan_seconds(slow_host, sparse, hybrid) == 2 * (31 + 3 * 32) + 3000
    lopsided = Plan(2, 2, (0, 1, 1, 1, 1, 1))
    assert rank_seconds(slow_host, sparse, lopsided, 0) == 31 + 4 * 32 + 1000
    assert plan_seconds(slow_host, sparse, lopsided) == 2 * (31 + 4 * 32) + 4000
    assert rank_seconds(slow_host, Demand(), Plan(1, 4, (0,) * 6), 0) == 1 + 8
    assert rank_seconds(slow_host, sparse, Plan(4, 1, (0, 1, 2, 3, 0, 1)), 0) == 1 + 2 + 4
    sliced = Plan(2, 2, (0, 1, 0, 1, 0, None), slices=(Slice(5, 0, 128), Slice(5, 128, 2**17)))
    assert rank_seconds(slow_host, sparse, sliced, 1) == 2 * 31 + 4 * 32 + 3000
    assert plan_seconds(slow_host, sparse, sliced) == 2 * (2 * 31 + 4 * 32) + 4000
    assert solve(job, sparse).slices and solve(slow_host, sparse) == Plan(4, 1, (0, 1, 2, 3, 0, 1))

    quick_host = replace(job, rates=replace(job.rates, host_forward=Launches(calls=1e-3)))
    assert plan_seconds(quick_host, sparse, hybrid) == plan_seconds(job, sparse, hybrid) > 2e-3
    alone = Plan(1, 1, (0,) * 6)
    assert plan_seconds(replace(slow_host, ranks=1), sparse, alone) < 1


def test_an_uneven_deal_must_be_worth_the_part_that_it_adds():
    job, demand = make_job(2**18, 4, 4), Demand((1200, 400, 400, 400))
    assert solve(job, demand, head_ranks=2).most_heads == 3
    slow_host = replace(job, rates=replace(job.rates, host_forward=Launches(parts=1)))
    assert solve(slow_host, demand, head_ranks=2).most_heads == 2


def test_the_replayed_seconds_are_those_that_the_solver_weighs(monkeypatch):
    monkeypatch.setattr("dsv_train.parallel.planning.cost._EXCHANGE_SECONDS", 0)
    for seed in range(30):
        job, demand, _ = random_problem(seed)
        free = Network(8, np.inf, np.inf)
        job = replace(job, network=free, passes=Passes(recompute="none"), rates=SHIPPED)
        plan = solve(job, demand)
        slowest = max(rank_seconds(job, demand, plan, rank) for rank in range(job.ranks))
        assert plan_seconds(job, demand, plan) == pytest.approx(slowest)


def test_a_plan_changes_only_when_the_gain_is_worth_it():
    planner = make_planner(head_ranks=2)
    first = planner.review(0, TOKENS, (1000, 1000, 960, 960))
    slightly = tuple(1000 if owner == 0 else 960 for owner in first.owners)
    assert solve(planner.job(TOKENS), Demand(slightly), head_ranks=2) != first
    assert planner.review(0, TOKENS, slightly) == first
    much = tuple(1000 if owner == 0 else 500 for owner in first.owners)
    changed = planner.review(0, TOKENS, much)
    assert plan_imbalance(planner.job(TOKENS), Demand(much), changed) == 1
    assert planner.plan(0, TOKENS, much) == changed


def test_measured_shares_can_change_the_split():
    job = partial(make_job, ranks=2, heads=4, network=Network(1, 300, 5))
    planner = Planner(ParallelConfig(context=2), job, np.inf)
    assert planner.review(0, TOKENS, (100,) * 4).head_ranks == 2
    planner.absorb(TOKENS, {2: np.full((1, 4), 0.05)})
    assert planner.review(0, TOKENS, (100,) * 4).head_ranks == 1
    assert planner.review(0, 2 * TOKENS, (100,) * 4).head_ranks == 2


def test_a_planner_resumes_exactly():
    random = np.random.default_rng(0)
    unbroken, resumed = make_planner(), make_planner()
    for _ in range(40):
        saved, resumed = json.dumps(resumed.to_json()), make_planner()
        resumed.load_json(json.loads(saved))
        shares, counts = random.random((1, 4)), tuple(random.integers(400, 460, 4).tolist())
        for planner in (unbroken, resumed):
            planner.absorb(TOKENS, {2: shares})
        assert resumed.review(0, TOKENS, counts) == unbroken.review(0, TOKENS, counts)
    assert resumed.to_json() == unbroken.to_json()


def test_an_impossible_memory_cap_is_refused_with_one_that_works():
    with pytest.raises(UserError, match=r"parallel\.attention_memory_gb=0\.01") as caught:
        make_planner(attention_memory_gb=0.01).check_memory(TOKENS)
    enough = float(str(caught.value).split("Set it to ")[1].split()[0])
    make_planner(attention_memory_gb=enough).check_memory(TOKENS)


def test_a_calibration_file_may_lack_kinds_of_work_but_may_not_be_newer(tmp_path):
    costs = {"forward": {"scores": 3}, "backward": {}}
    saved = {"source": "", "matmul_flop": 1, "copied_byte": 2, "head_sizes": {"64": costs}}
    saved |= {"format_version": 1, "host": {"forward": {}, "backward": {}}}
    (path := tmp_path / "rates.json").write_text(json.dumps(saved))
    assert load_rates(str(path), 64) == Rates("", Work(scores=3), Work(), 1, 2)
    path.write_text(json.dumps(saved | {"format_version": 2}))
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        load_rates(str(path), 64)


@pytest.mark.parametrize("text", [None, "", "[]", "{}", '{"head_sizes": {"128": {"forward": 1}}}'])
def test_a_bad_calibration_file_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "rates.json").write_text(text)
    with pytest.raises(UserError, match=r"parallel\.rates=.* is not a calibration file"):
        load_rates(str(tmp_path / "rates.json"), 128)


def test_a_saved_plan_is_kept_only_where_it_still_fits():
    job, counts = partial(make_job, ranks=2, heads=4), (900, 300, 300, 300)
    roomy = Planner(ParallelConfig(context=2, head_ranks=2), job, np.inf)
    assert roomy.review(0, TOKENS, counts).most_heads == 3
    for memory, most_heads in (1e12, 3), (0, 2):
        resumed = Planner(roomy.config, job, memory)
        resumed.load_json(roomy.to_json())
        assert resumed.review(0, TOKENS, counts).most_heads == most_heads
