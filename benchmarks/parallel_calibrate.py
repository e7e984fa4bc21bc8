"""Fit the planner's rates on one GPU, then check them on ranks' shares of other plans.

    python benchmarks/parallel_calibrate.py DIR           # measure, fit and check
    python benchmarks/parallel_calibrate.py DIR --refit   # from DIR/measurements.json, with no GPU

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
from dsv_train.parallel.cost import Demand, Job, Passes, rank_work
from dsv_train.parallel.network import Network
from dsv_train.parallel.plan import Plan
from dsv_train.parallel.rates import Work, load_rates
from dsv_train.parallel.solver import solve
from dsv_train.simulation.fitting import fit_costs
from dsv_train.simulation.replay import random_selector, replay
from dsv_train.sparsity.config import AttentionConfig

Counts = tuple[int, ...] | None
Json = dict[str, Any]

K = 1024
# Tokens, ranks, head ranks, and the density of each of a rank's heads; None is dense. Every kind of
# work must vary apart from the others. A much smaller share would time the host, and not the GPU.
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
]
# Tokens, ranks, head ranks (None lets the solver choose), selection, and ranks to replay.
CHECKED = [
    (128 * K, 8, 8, "predicted", 8),
    (256 * K, 32, None, "predicted", 4),
    (512 * K, 128, None, "predicted", 3),
    (128 * K, 16, 1, "predicted", 1),
    (128 * K, 32, 8, "dense", 1),
    (256 * K, 16, 4, "window", 1),
]
MODEL_HEADS = {128: 16, 256: 24, 96: 12}
TARGET = 0.10
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_job(tokens: int, ranks: int, heads: int, head_size: int, kind: str) -> Job:
    job = Job(tokens, ranks, heads, head_size, Network(8, 300, 20), load_rates(None, head_size))
    job = replace(job, passes=Passes(itemsize=2 if DEVICE.type == "cuda" else 4))
    return replace(job, probes=0, predictor_rank=0) if kind == "window" else job


def list_cases(head_size: int) -> Iterator[tuple[str, str, Job, Counts, Plan, int]]:
    """(role, selection, job, counts, plan, rank) for each measurement."""

    def shrunk(tokens: int, ranks: int) -> int:
        return tokens if DEVICE.type == "cuda" else max(tokens // 256, 128 * ranks)

    def tiles(densities: Iterable[float], tokens: int) -> Counts:
        return tuple(max(2, round(density * tokens / 64)) for density in densities)

    for tokens, ranks, head_ranks, own in FITTED:
        kind, heads = "dense" if None in own else "predicted", len(own) * head_ranks
        job = make_job(shrunk(tokens, ranks), ranks, heads, head_size, kind)
        counts = None if None in own else tiles(np.repeat(own, head_ranks), job.tokens)
        owners = tuple(head % head_ranks for head in range(heads))
        yield "fit", kind, job, counts, Plan(head_ranks, ranks // head_ranks, owners), 0

    random, heads = np.random.default_rng(0), MODEL_HEADS.get(head_size, 16)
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


def work_of(case: Json) -> Work:
    job = make_job(**case["shape"], kind=case["kind"])
    job = replace(job, passes=Passes(itemsize=case["itemsize"]))
    plan = Plan(**case["plan"] | {"owners": tuple(case["plan"]["owners"])})
    demand = Demand(case["counts"], {plan.sequence_ranks: case["remote"]})
    return rank_work(job, demand, plan, case["rank"])


def fit(measured: Json) -> Json:
    """A head size is left out unless nearly all of its cases ran, a dense one among them."""
    sizes = {}
    for size in dict.fromkeys(case["shape"]["head_size"] for case in measured["cases"]):
        cases = [c for c in measured["cases"] if c["shape"]["head_size"] == size]
        cases = [case for case in cases if case["role"] == "fit"]
        if len(cases) >= len(FITTED) - 3 and any(case["kind"] == "dense" for case in cases):
            work = [work_of(case) for case in cases]
            sizes[str(size)] = {
                name: fit_costs(work, [case[name] for case in cases])._asdict()
                for name in ("forward", "backward")
            }
    return {"source": measured["source"], **measured["ceilings"], "head_sizes": sizes}


def report(measured: Json, rates: Json) -> list[float]:
    """Print each case, and return the errors of those that the fit has not seen."""
    print("role  selection size  tokens  split rank  measured  predicted   error")
    errors = []
    for case in measured["cases"]:
        shape, plan = case["shape"], case["plan"]
        if costs := rates["head_sizes"].get(str(shape["head_size"])):
            predicted = sum(np.dot(work_of(case), list(each.values())) for each in costs.values())
            seconds = case["forward"] + case["backward"]
            errors += [abs(predicted / seconds - 1)] * (case["role"] == "check")
            print(
                f"{case['role']:6}{case['kind']:10}{shape['head_size']:4}{shape['tokens']:8}"
                f"{plan['head_ranks']:4}x{plan['sequence_ranks']:<3}{case['rank']:4}"
                f"{1e3 * seconds:7.1f} ms{1e3 * predicted:8.1f} ms{predicted / seconds - 1:+8.1%}"
            )
    return errors


def measure_all(path: Path, head_sizes: list[int], deadline: float) -> None:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    source = f"calibrated on one {name} with torch {torch.__version__}"
    measured = {"source": source, "ceilings": measure_ceilings(), "cases": [], "failures": []}
    for head_size in head_sizes:
        for case in list_cases(head_size):
            if time.monotonic() > deadline:
                print(f"Out of time at head size {head_size}. --seconds allows more.")
                return
            try:
                measured["cases"].append(measure(*case))
            except Exception:  # The other cases are still worth the GPU's time.
                measured["failures"].append(f"{case[2:]}\n{traceback.format_exc()}")
            path.write_text(json.dumps(measured))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("dir", type=Path)
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--seconds", type=float, default=300, help="start no case after this long")
    default = list(MODEL_HEADS) if DEVICE.type == "cuda" else [16]
    parser.add_argument("--head-sizes", type=int, nargs="+", default=default)
    arguments = parser.parse_args()
    path = arguments.dir / "measurements.json"
    if not arguments.refit:
        arguments.dir.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        measure_all(path, arguments.head_sizes, time.monotonic() + arguments.seconds)
    if not path.exists():
        sys.exit(f"error: {path} does not exist. Run without --refit, and with enough --seconds.")

    measured = json.loads(path.read_text())
    for failure in measured["failures"][:3]:
        print(failure, file=sys.stderr)
    rates = fit(measured)
    if not rates["head_sizes"]:
        sys.exit(f"error: too few cases ran to fit any head size. See {path}.")
    (arguments.dir / "rates.json").write_text(json.dumps(rates, indent=1) + "\n")
    if errors := report(measured, rates):
        within = sum(error <= TARGET for error in errors)
        print(
            f"{within} of {len(errors)} unseen shares are within {TARGET:.0%}: "
            f"median {np.median(errors):.1%}, worst {max(errors):.1%}."
        )
    print(f"{len(measured['failures'])} cases failed. Rates: {arguments.dir / 'rates.json'}")
    sys.exit(bool(measured["failures"]))


if __name__ == "__main__":
    main()
