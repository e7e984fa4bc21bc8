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
from dsv_train.bench.kernel_timing import time_call
from dsv_train.errors import UserError, check_range
from dsv_train.parallel.planning.cost import Demand, Job, Passes, query_shares, rank_seconds
from dsv_train.parallel.planning.network import Network
from dsv_train.parallel.planning.rates import (
    FORMAT_VERSION,
    PASSES,
    SHIPPED_RATES,
    Launches,
    load_rates,
    parse_rates,
)
from dsv_train.parallel.planning.solver import solve
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.fitting import Timed, fit_gpu, fit_host
from dsv_train.simulation.replay import random_selector, replay
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import USUAL_KNEE

Counts = tuple[int, ...] | None
Case = tuple[str, str, Job, Counts, Plan, int]
Json = dict[str, Any]

K = 1024
# Tokens, ranks, head ranks, and the density of each of a rank's heads; None is dense, and 0
# gives the head to another rank. Every kind of work must vary apart from the others.
# These shares are so small that they time the host.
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
    (128 * K, 4, 2, [0.002, 0]),
    (128 * K, 4, 2, [0.002, 0, 0]),
    (128 * K, 4, 2, [0.002, 0.002, 0]),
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
ROLES = {"host": "tiny shares", "fit": "shares offered to the fit", "check": "unseen shares"}
MODEL_HEADS = {128: 16, 256: 24, 96: 12}
TARGET = 0.10
TIMED_SECONDS = 0.08  # Of each case in each round, by the shipped rates.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_job(tokens: int, ranks: int, heads: int, head_size: int, kind: str) -> Job:
    job = Job(tokens, ranks, heads, head_size, Network(8, 300, 20), load_rates(None, head_size))
    job = replace(job, passes=Passes(itemsize=2 if DEVICE.type == "cuda" else 4))
    return replace(job, probes=0, predictor_rank=0) if kind == "window" else job


def list_cases(head_size: int, seed: int, host: bool, tiny: bool) -> Iterator[Case]:
    """(role, selection, job, counts, plan, rank) for each measurement."""

    def shrunk(tokens: int, ranks: int) -> int:
        return max(tokens // 256, 128 * ranks) if tiny else tokens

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
            owners = tuple(
                rank or int(density == 0) for density in own for rank in range(head_ranks)
            )
            yield role, kind, job, counts, Plan(head_ranks, ranks // head_ranks, owners), 0

    random, heads = np.random.default_rng(seed), MODEL_HEADS.get(head_size, 16)
    for tokens, ranks, head_ranks, kind, replayed in CHECKED:
        job = make_job(shrunk(tokens, ranks), ranks, heads, head_size, kind)
        densities = np.exp(random.uniform(np.log(0.04), np.log(0.4), heads))
        counts = tiles([0.125] * heads if kind == "window" else densities, job.tokens)
        counts = None if kind == "dense" else counts
        plan = solve(job, Demand(counts), head_ranks=head_ranks)
        busy = np.flatnonzero(query_shares(plan).any(1)).tolist()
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
        knees = torch.full((job.heads,), USUAL_KNEE, device=DEVICE)
        selector = WindowSelector(AttentionConfig(), nearest, knees)
    shape = {name: getattr(job, name) for name in ("tokens", "ranks", "heads", "head_size")}
    described = {"role": role, "kind": kind, "shape": shape, "itemsize": job.passes.itemsize}
    described |= {"counts": counts, "plan": plan.to_json(), "rank": rank}
    repeats = round(TIMED_SECONDS / rank_seconds(job, Demand(counts), plan, rank))
    repeats = min(20, max(3, repeats)) if DEVICE.type == "cuda" else 1
    return described | asdict(replay(job, plan, rank, selector, DEVICE, repeats))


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


def timed(case: Json, rates: Json | None = None) -> Timed:
    job = make_job(**case["shape"], kind=case["kind"])
    job = replace(job, passes=Passes(itemsize=case["itemsize"]))
    job = replace(job, rates=parse_rates(rates, job.head_size)) if rates else job
    plan = Plan.from_json(case["plan"])
    demand = Demand(case["counts"], {plan.sequence_ranks: case["remote"]})
    return Timed((job, demand, plan, case["rank"]), case["forward"], case["backward"])


def fit(measured: Json, cases: list[Json]) -> Json:
    """A head size is left out unless nearly all of its cases ran."""

    def by_pass(costs: tuple[Any, Any]) -> Json:
        return {name: each._asdict() for name, each in zip(PASSES, costs, strict=True)}

    tiny, sizes = [timed(case) for case in cases if case["role"] == "host"], {}
    # On a CPU, the host does the work as well as the launches.
    host = fit_host(tiny) if tiny and measured["gpu"] else (Launches(), Launches())
    for size in dict.fromkeys(case["shape"]["head_size"] for case in cases):
        ours = [timed(c) for c in cases if c["shape"]["head_size"] == size and c["role"] == "fit"]
        if len(ours) >= len(FITTED) + len(WINDOWS) - 3:
            sizes[str(size)] = by_pass(fit_gpu(ours, host))
    if not sizes:
        raise UserError("Too few cases ran to fit any head size. Allow more --seconds.")
    heading = {"format_version": FORMAT_VERSION, "source": measured["source"]}
    return heading | measured["ceilings"] | {"host": by_pass(host), "head_sizes": sizes}


def report(cases: list[Json], rates: Json) -> int:
    """Returns how many unseen shares are within the target."""
    print("role  selection size  tokens  split rank  measured  predicted   error")
    errors: dict[str, list[float]] = {}
    for case in cases:
        shape, plan, (share, *passes) = case["shape"], case["plan"], timed(case, rates)
        seconds, predicted = sum(passes), rank_seconds(*share)
        errors.setdefault(case["role"], []).append(abs(predicted / seconds - 1))
        print(
            f"{case['role']:6}{case['kind']:10}{shape['head_size']:4}{shape['tokens']:8}"
            f"{plan['head_ranks']:4}x{plan['sequence_ranks']:<3}{case['rank']:4}"
            f"{1e3 * seconds:7.1f} ms{1e3 * predicted:8.1f} ms{predicted / seconds - 1:+8.1%}"
        )
    within = {role: sum(error <= TARGET for error in some) for role, some in errors.items()}
    for role, some in errors.items():
        print(
            f"{within[role]} of {len(some)} {ROLES[role]} are within {TARGET:.0%}: "
            f"median {np.median(some):.1%}, worst {max(some):.1%}."
        )
    return within.get("check", 0)


def measure_all(path: Path, cases: list[Case], rounds: int, seconds: float) -> None:
    """A host's speed drifts within a minute, so a case's rounds lie far apart."""
    gpu = DEVICE.type == "cuda"
    name = torch.cuda.get_device_name() if gpu else "CPU"
    measured = {"source": f"calibrated on one {name} with torch {torch.__version__}", "gpu": gpu}
    measured |= {"ceilings": measure_ceilings(), "cases": [], "failures": []}
    deadline, draft = time.monotonic() + seconds, path.with_suffix(".draft")
    for turn in range(rounds):
        for number, case in enumerate(cases):
            if time.monotonic() > deadline:
                print(f"Out of time in round {turn + 1}. --seconds allows more.")
                return
            try:
                measured["cases"].append(measure(*case) | {"number": number})
            except Exception:  # The other cases are still worth the GPU's time.
                measured["failures"].append(f"{case[2:]}\n{traceback.format_exc()}")
            draft.write_text(json.dumps(measured))
            draft.replace(path)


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
    for name, least in ("rounds", 1), ("seed", 0), ("seconds", 1):
        check_range(f"--{name}", getattr(arguments, name), least=least)
    path, sizes, seed = arguments.dir / "measurements.json", arguments.head_sizes, arguments.seed
    check_range("--head-sizes", min(sizes), least=16)
    if arguments.check:
        load_rates(str(arguments.check), sizes[0])
        path = path.with_name("checked.json")
    if not arguments.refit:
        if tiny := DEVICE.type != "cuda":
            print("There is no GPU, so this is a rehearsal and its figures mean nothing.")
        arguments.dir.mkdir(parents=True, exist_ok=True)
        wanted = [c for size in sizes for c in list_cases(size, seed, size == sizes[0], tiny)]
        wanted = [case for case in wanted if case[0] == "check" or not arguments.check]
        measure_all(path, wanted, arguments.rounds, arguments.seconds)
    try:
        measured = json.loads(path.read_text())
        cases = join_rounds(measured)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} holds no measurements ({error!r}). Run without --refit.") from None

    for failure in measured["failures"][:3]:
        print(failure, file=sys.stderr)
    rates_path = arguments.check or arguments.dir / "rates.json"
    if not arguments.check:
        rates_path.write_text(json.dumps(fit(measured, cases), indent=1) + "\n")
    within = report(cases, json.loads(rates_path.expanduser().read_text()))
    print(f"{len(measured['failures'])} cases failed. Rates: {rates_path}")
    if arguments.check and within < len(wanted):
        sys.exit(
            f"The rates held for {within} of {len(wanted)} shares. Fit your own, without --check."
        )
    sys.exit(bool(measured["failures"]))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
