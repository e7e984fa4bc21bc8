"""Print the simulated comparison of docs/parallelism.md. Needs no GPU.

    python benchmarks/parallel_table.py PROFILE [key=value ...]

PROFILE is a run's folder, or a JSON file such as the quality study's profile-0.json. Overrides
apply to both models, as in parallel.rates=DIR/rates.json.
"""

import json
import math
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

from dsv_train.configs.load import load_config
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.parallel.planning.cost import Demand, Job, plan_imbalance, rank_gpu_seconds
from dsv_train.parallel.planning.solver import solve
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.layout_search import forecast, with_layout
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Clips, Scenario
from dsv_train.simulation.timing import step_time
from dsv_train.training.checkpoint.saved_profile import read_profile

MODELS = {"2.7B": "moviegen_2_7b", "30B": "moviegen_30b"}


def compare(config: Config, tokens: int, gpus: int, profile: Profile) -> list[str]:
    """The table's cells, for one clip on all the GPUs."""
    ours = forecast(Scenario(with_layout(config, gpus, 1, "auto"), Clips(tokens), gpus), profile)
    if not ours.fits:
        return ["does not fit", f"{ours.memory.total / 1e9:.0f}", *[""] * 10]

    scenario = ours.scenario
    job, heads, blocks = scenario.job, config.model.heads, config.model.blocks
    head_ranks = math.gcd(heads, gpus)
    owners = tuple(head * head_ranks // heads for head in range(heads))
    sparse = profile.demands(scenario.config, tokens)
    gathering = [Demand(demand.counts) for demand in sparse], [Plan(1, gpus, (0,) * heads)] * blocks
    even = sparse, [Plan(head_ranks, gpus // head_ranks, owners)] * blocks
    whole = [solve(job, d, scenario.attention_memory, sharing=False) for d in ours.demands]
    compared = even, (ours.demands, whole), (ours.demands, ours.plans)
    times = [
        ours.dense_time.total,
        *(step_time(scenario, *x).total for x in (gathering, *compared)),
    ]
    imbalances = [fmean(map(partial(plan_imbalance, job), *each)) for each in compared]
    slowest = fmean(map(partial(slowest_over_mean, job), ours.demands, ours.plans))
    figures = *times, times[0] / times[-1], *imbalances, slowest
    memory = f"{ours.memory.total / 1e9:.0f}"
    return [f"`{scenario.settled}`", memory, *(f"{x:.2f}" for x in figures)]


def slowest_over_mean(job: Job, demand: Demand, plan: Plan) -> float:
    """Of the time that the ranks' GPUs compute, without any transfer or wait."""
    ranks = (plan.rank_at(head_rank, 0) for head_rank in range(plan.head_ranks))
    seconds = [rank_gpu_seconds(job, demand, plan, rank) for rank in ranks]
    return max(seconds) / fmean(seconds)


def open_profile(path: Path) -> Profile:
    if not path.is_file():
        return read_profile(path)
    try:
        return Profile.of_run(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a profile. Name a run or its state.json.") from error


def main(source: str, *overrides: str) -> None:
    profile = open_profile(Path(source))
    rows, notes = [], []
    for name, model in MODELS.items():
        config = load_config([f"model={model}", "trainer.global_batch=1", *overrides])
        for tokens in (2**17, 2**18, 2**19):
            for gpus in (8, 16, 32, 64, 128):
                rows.append(
                    [name, f"{tokens:,}", str(gpus), *compare(config, tokens, gpus, profile)]
                )
        counts = [demand.counts for demand in profile.demands(config, tokens) if demand.counts]
        kept = sum(map(sum, counts)) / max(1, len(counts)) / config.model.heads
        density = kept * config.attention.tile_size / tokens
        notes.append(f"{name}: {len(counts)} sparse blocks keep {density:.0%} of the keys.")

    job = Scenario(config, Clips(tokens), 1).job
    measured = ", ".join(f"{x.mean():.0%} at {n} sequence ranks" for n, x in profile.remote.items())
    print(
        f"Simulated seconds for one clip. Rates: {job.rates.source}.",
        f"Network: {job.network.intra_node_gbytes:g} GB/s inside a node of "
        f"{job.network.node_size}, {job.network.inter_node_gbytes:g} GB/s between nodes.",
        *notes,
        f"Share of the remote keys fetched: {measured or 'not measured, so taken as all'}.\n",
        sep="\n",
    )
    titles = ["Model", "Tokens", "GPUs", "Recompute", "GB per GPU", "Dense", "Full gather"]
    titles += ["Even heads", "Whole heads", "Our plan", "Dense / ours"]
    titles += ["Imbalance: even", "Imbalance: whole", "Imbalance: ours", "Slowest / mean"]
    for row in (titles, ["---"] * len(titles), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")
