"""Fit the planner's rates on one GPU, then check them on ranks' shares of other plans.

    python benchmarks/parallel_calibrate.py DIR           # measure, fit and check
    python benchmarks/parallel_calibrate.py DIR --refit   # from DIR/measurements.json, with no GPU
    python benchmarks/parallel_calibrate.py DIR --check   # only check the shipped rates, or RATES

DIR/rates.json is the file for parallel.rates. Without a GPU the sizes are tiny: a rehearsal.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsv_train.attention.selectors import WindowSelector
from dsv_train.benchmark.kernels import time_call
from dsv_train.errors import UserError
from dsv_train.parallel.cost import Demand, Job, Passes, count_launches, rank_seconds, rank_work
from dsv_train.parallel.network import Network
from dsv_train.parallel.plan import Plan
from dsv_train.parallel.rates import (
    FORMAT_VERSION,
    PASSES,
    SHIPPED_RATES,
    Launches,
    load_rates,
    parse_rates,
)
from dsv_train.parallel.solver import solve
from dsv_train.simulation.fitting import fit_costs
from dsv_train.simulation.replay import random_selector, replay
from dsv_train.sparsity.config import AttentionConfig

Counts = tuple[int, ...] | None
Case = tuple[str, str, Job, Counts, Plan, int]
Json = dict[str, Any]

K = 1024
# Tokens, ranks, head ranks, and the density of each of a rank's heads; None is dense. Every kind of
# work must vary apart from the others. These shares are so small that they time the host.
LAUNCHED = [
    (2 * K, 2, 2, [None] * 2),
    (2 * K, 4, 1, [None] * 4),
    (2 * K, 8, 2, [None] * 2),
    (8 * K, 2, 2, [0.05] * 2),
    (8 * K, 8, 8, [0.1]),
    (16 * K, 8, 1, [0.05] * 8),
    (32 * K, 16, 4, [0.05] * 2),
    (64 * K, 4, 1, [0.002] * 8),
    (128 * K, 8, 4, [0.002] * 2),
    (128 * K, 4, 2, [0.002] * 3),
    (64 * K, 2, 1, [0.002] * 8),
    (128 * K, 4, 2, [0.002] * 4),
]
# These time the GPU. One that the host holds up all the same is left out of the fit.
FITTED = [
    (32 * K, 2, 2, [None] * 8),
    (64 * K, 4, 4, [None] * 4),
    (64 * K, 16, 2, [None] * 4),
    (128 * K, 64, 4, [None] * 4),
    (32 * K, 2, 2, [0.4] * 8),
    (64 * K, 2, 2, [0.05] * 12),
    (64 * K, 4, 4, [0.05, 0.1, 0.2, 0.4]),
    (64 * K, 8, 8, [0.3] * 6),
    (128 * K, 4, 4, [0.03] * 5),
    (128 * K, 4, 4, [0.05, 0.1, 0.3]),
    (128 * K, 8, 8, [0.25] * 2),
    (128 * K, 16, 16, [0.2]),
    (256 * K, 8, 8, [0.03, 0.12]),
    (256 * K, 16, 16, [0.08]),
    (64 * K, 16, 1, [0.3] * 20),
    (128 * K, 4, 1, [0.1] * 8),
    (128 * K, 16, 2, [0.2] * 8),
    (256 * K, 8, 2, [0.06] * 4),
    (256 * K, 32, 2, [0.1] * 6),
    (256 * K, 32, 4, [0.05, 0.15, 0.4]),
    (256 * K, 32, 8, [0.04, 0.1]),
    (256 * K, 64, 8, [0.3] * 2),
    (256 * K, 64, 16, [0.3]),
    (512 * K, 64, 16, [0.05]),
    (512 * K, 128, 8, [0.12]),
    (256 * K, 8, 2, [0.2] * 4),
    (256 * K, 16, 4, [0.4, 0.1]),
    (512 * K, 32, 4, [0.04, 0.08, 0.15]),
    (512 * K, 64, 8, [0.1, 0.2]),
]
WINDOWS = [(128 * K, 4, 4, [0.1] * 4), (256 * K, 32, 4, [0.2] * 4), (128 * K, 4, 1, [0.2] * 8)]
# Tokens, ranks, head ranks (None lets the solver choose), selection, and ranks to replay.
CHECKED = [
    (128 * K, 8, 8, "predicted", 8),
    (256 * K, 32, None, "predicted", 4),
    (512 * K, 128, None, "predicted", 3),
    (128 * K, 16, 1, "predicted", 1),
    (128 * K, 32, 8, "dense", 1),
    (256 * K, 16, 4, "window", 1),
]
ROLES = {"host": "tiny shares", "fit": "fitted shares", "check": "unseen shares"}
MODEL_HEADS = {128: 16, 256: 24, 96: 12}
TARGET = 0.10
CLEAR_OF_THE_HOST = 1.15
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_job(tokens: int, ranks: int, heads: int, head_size: int, kind: str) -> Job:
    job = Job(tokens, ranks, heads, head_size, Network(8, 300, 20), load_rates(None, head_size))
    job = replace(job, passes=Passes(itemsize=2 if DEVICE.type == "cuda" else 4))
    return replace(job, probes=0, predictor_rank=0) if kind == "window" else job


def list_cases(head_size: int, seed: int, host: bool) -> Iterator[Case]:
    """(role, selection, job, counts, plan, rank) for each measurement."""

    def shrunk(tokens: int, ranks: int) -> int:
        return tokens if DEVICE.type == "cuda" else max(tokens // 256, 128 * ranks)

    def tiles(densities: Iterable[float], tokens: int) -> Counts:
        return tuple(max(2, round(density * tokens / 64)) for density in densities)

    for role, sparse, shares in (
        ("host", "predicted", LAUNCHED * host),
        ("fit", "predicted", FITTED),
        ("fit", "window", WINDOWS),
    ):
        for tokens, ranks, head_ranks, own in shares:
            kind, heads = "dense" if None in own else sparse, len(own) * head_ranks
            job = make_job(shrunk(tokens, ranks), ranks, heads, head_size, kind)
            counts = None if None in own else tiles(np.repeat(own, head_ranks), job.tokens)
            owners = tuple(head % head_ranks for head in range(heads))
            yield role, kind, job, counts, Plan(head_ranks, ranks // head_ranks, owners), 0

    random, heads = np.random.default_rng(seed), MODEL_HEADS.get(head_size, 16)
    for tokens, ranks, head_ranks, kind, replayed in CHECKED:
        job = make_job(shrunk(tokens, ranks), ranks, heads, head_size, kind)
        densities = np.exp(random.uniform(np.log(0.04), np.log(0.4), heads))
        counts = tiles([0.125] * heads if kind == "window" else densities, job.tokens)
        counts = None if kind == "dense" else counts
        plan = solve(job, Demand(counts), head_ranks=head_ranks)
        busy = sorted(set(plan.owners))
        # The other head sizes get fewer, to leave them time at all.
        for owner in busy[: replayed if head_size == 128 else min(replayed, 2)]:
            yield "check", kind, job, counts, plan, plan.rank_at(owner, plan.sequence_ranks // 2)


def measure(role: str, kind: str, job: Job, counts: Counts, plan: Plan, rank: int) -> Json:
    selector = None
    if kind == "predicted":
        selector = random_selector(job, counts, DEVICE)
    elif kind == "window":
        width, tiles = counts[0], job.tokens // 64
        first = (torch.arange(0, tiles, 2) + 1 - width // 2).clamp(0, tiles - width)
        nearest = (first[:, None] + torch.arange(width)).int().to(DEVICE)
        selector = WindowSelector(AttentionConfig(), nearest)
    shape = {name: getattr(job, name) for name in ("tokens", "ranks", "heads", "head_size")}
    described = {"role": role, "kind": kind, "shape": shape, "itemsize": job.passes.itemsize}
    described |= {"counts": counts, "plan": asdict(plan), "rank": rank}
    return described | asdict(replay(job, plan, rank, selector, DEVICE))


def measure_ceilings() -> dict[str, float]:
    """Seconds for a flop of a block's widest product, and for a byte read or written."""
    rows, dtype = (32 * K, torch.bfloat16) if DEVICE.type == "cuda" else (16, torch.float32)
    x = torch.randn(rows, 2048, dtype=dtype, device=DEVICE)
    weight = torch.randn(8192, 2048, dtype=dtype, device=DEVICE)
    wide = x @ weight.T
    return {
        "matmul_flop": time_call(lambda: x @ weight.T, DEVICE) / 1e3 / (2 * x.numel() * 8192),
        "copied_byte": time_call(lambda: wide * wide, DEVICE) / 1e3 / (2 * wide.nbytes),
    }


def join_rounds(measured: Json) -> list[Json]:
    """Each case once, with the median of its rounds."""
    rounds: dict[int, list[Json]] = {}
    for case in measured["cases"]:
        rounds.setdefault(case["number"], []).append(case)
    return [
        same[0] | {name: float(np.median([case[name] for case in same])) for name in PASSES}
        for same in rounds.values()
    ]


def share_of(case: Json, rates: Json | None = None) -> tuple[Job, Demand, Plan, int]:
    job = make_job(**case["shape"], kind=case["kind"])
    job = replace(job, passes=Passes(itemsize=case["itemsize"]))
    job = replace(job, rates=parse_rates(rates, job.head_size)) if rates else job
    plan = Plan(**case["plan"] | {"owners": tuple(case["plan"]["owners"])})
    return job, Demand(case["counts"], {plan.sequence_ranks: case["remote"]}), plan, case["rank"]


def seconds_of(case: Json) -> float:
    return sum(case[name] for name in PASSES)


def launches_of(case: Json) -> Launches:
    job, demand, plan, _ = share_of(case)
    return count_launches(job, demand, plan.head_ranks)


def fit(measured: Json) -> Json:
    """A head size is left out unless nearly all of its cases ran, a dense one among them."""

    def fit_passes(amounts: list[Any], cases: list[Json]) -> Json:
        return {name: fit_costs(amounts, [c[name] for c in cases])._asdict() for name in PASSES}

    cases, sizes = join_rounds(measured), {}
    small = [case for case in cases if case["role"] == "host"]
    # On a CPU, the host does the work as well as the launches.
    host = fit_passes(list(map(launches_of, small)), small) if small and measured["gpu"] else {}
    launch_costs = sum(
        (np.array(Launches(**costs)) for costs in host.values()), np.array(Launches())
    )
    for size in dict.fromkeys(case["shape"]["head_size"] for case in cases):
        ours = [c for c in cases if c["shape"]["head_size"] == size and c["role"] == "fit"]
        complete = len(ours) >= len(FITTED) + len(WINDOWS) - 3
        ours = [
            c for c in ours if seconds_of(c) > CLEAR_OF_THE_HOST * launch_costs @ launches_of(c)
        ]
        if complete and any(case["kind"] == "dense" for case in ours):
            sizes[str(size)] = fit_passes([rank_work(*share_of(case)) for case in ours], ours)
    heading = {"format_version": FORMAT_VERSION, "source": measured["source"]}
    return heading | measured["ceilings"] | {"host": host, "head_sizes": sizes}


def report(measured: Json, rates: Json) -> None:
    print("role  selection size  tokens  split rank  measured  predicted   error")
    errors: dict[str, list[float]] = {}
    for case in join_rounds(measured):
        shape, plan = case["shape"], case["plan"]
        seconds, predicted = seconds_of(case), rank_seconds(*share_of(case, rates))
        errors.setdefault(case["role"], []).append(abs(predicted / seconds - 1))
        print(
            f"{case['role']:6}{case['kind']:10}{shape['head_size']:4}{shape['tokens']:8}"
            f"{plan['head_ranks']:4}x{plan['sequence_ranks']:<3}{case['rank']:4}"
            f"{1e3 * seconds:7.1f} ms{1e3 * predicted:8.1f} ms{predicted / seconds - 1:+8.1%}"
        )
    for role, some in errors.items():
        print(
            f"{sum(error <= TARGET for error in some)} of {len(some)} {ROLES[role]} are within "
            f"{TARGET:.0%}: median {np.median(some):.1%}, worst {max(some):.1%}."
        )


def measure_all(path: Path, cases: list[Case], rounds: int, deadline: float) -> None:
    """A host's speed drifts within a minute, so a case's rounds lie far apart."""
    gpu = DEVICE.type == "cuda"
    name = torch.cuda.get_device_name() if gpu else "CPU"
    measured = {"source": f"calibrated on one {name} with torch {torch.__version__}", "gpu": gpu}
    measured |= {"ceilings": measure_ceilings(), "cases": [], "failures": []}
    for turn in range(rounds):
        for number, case in enumerate(cases):
            if time.monotonic() > deadline:
                print(f"Out of time in round {turn + 1}. --seconds allows more.")
                return
            try:
                measured["cases"].append(measure(*case) | {"number": number})
            except Exception:  # The other cases are still worth the GPU's time.
                measured["failures"].append(f"{case[2:]}\n{traceback.format_exc()}")
            path.write_text(json.dumps(measured))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("dir", type=Path)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--refit", action="store_true")
    mode.add_argument("--check", nargs="?", const=SHIPPED_RATES, type=Path, metavar="RATES")
    parser.add_argument("--seconds", type=float, default=600, help="start no case after this long")
    parser.add_argument("--rounds", type=int, default=3 if DEVICE.type == "cuda" else 1)
    parser.add_argument("--seed", type=int, default=0, help="draws the unseen shares' budgets")
    default = list(MODEL_HEADS) if DEVICE.type == "cuda" else [16]
    parser.add_argument("--head-sizes", type=int, nargs="+", default=default)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    path, sizes = arguments.dir / "measurements.json", arguments.head_sizes
    if arguments.check:
        load_rates(str(arguments.check), sizes[0])
        path = path.with_name("checked.json")
    if not arguments.refit:
        arguments.dir.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        cases = [c for size in sizes for c in list_cases(size, arguments.seed, size == sizes[0])]
        cases = [case for case in cases if case[0] == "check" or not arguments.check]
        measure_all(path, cases, arguments.rounds, time.monotonic() + arguments.seconds)
    if not path.exists():
        sys.exit(f"error: {path} does not exist. Run without --refit, and with enough --seconds.")

    measured = json.loads(path.read_text())
    for failure in measured["failures"][:3]:
        print(failure, file=sys.stderr)
    rates_path = arguments.check or arguments.dir / "rates.json"
    if not arguments.check:
        rates = fit(measured)
        if not rates["head_sizes"]:
            sys.exit(f"error: too few cases ran to fit any head size. See {path}.")
        rates_path.write_text(json.dumps(rates, indent=1) + "\n")
    report(measured, json.loads(rates_path.expanduser().read_text()))
    print(f"{len(measured['failures'])} cases failed. Rates: {rates_path}")
    sys.exit(bool(measured["failures"]))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
