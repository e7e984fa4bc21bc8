"""`dsv plan`: the layout, memory and duration of a run on a cluster, by simulation."""

import math
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.kernels.selection import count_runs
from dsv_train.parallel.planning.cost import plan_imbalance
from dsv_train.simulation.layout_search import (
    Forecast,
    best_of,
    forecast,
    forecasts,
    valid_contexts,
)
from dsv_train.simulation.memory import USABLE_MEMORY, StepMemory, describe_modes, recompute_modes
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Clips, Scenario, cache_used_alone, find_clips
from dsv_train.simulation.timing import run_seconds
from dsv_train.training.checkpoint.saved_profile import read_profile
from dsv_train.training.memory.memory_checks import check_frozen_base

_MOST_GPUS_TRIED = 1024


def run(config: Config) -> None:
    clips, gpus, path = find_clips(config), config.plan.gpus, config.plan.profile
    if config.trainer.cuda_graphs and gpus > 1:
        raise UserError(
            f"trainer.cuda_graphs=true works on one GPU, and plan.gpus is {gpus}. "
            "Set trainer.cuda_graphs=false."
        )
    check_frozen_base(config.trainer, config.model)
    profile = read_profile(Path(path).expanduser()) if path else Profile.unobserved()
    options = list(forecasts(config, clips, gpus, profile))
    if not options:
        raise UserError(
            f"trainer.global_batch={config.trainer.global_batch} clips of {clips.tokens} tokens "
            f"cannot be shared among plan.gpus={gpus}. Set trainer.global_batch={gpus}."
        )
    best = best_of(options, config)
    print(_describe_run(best, profile), _table(options, best), sep="\n\n")
    if config.parallel.context > 1 or _savers(config):
        print(f"\nAs configured: {_describe_configured(config, clips, profile)}")
    if not best.fits:
        raise UserError(_explain_misfit(config, best, profile))
    print(f"\n{_describe_best(best)}\n{_describe_total(best)}\n")
    if best.time.total > best.dense_time.total:
        print("Sparse attention would be slower than dense here. Set attention.dispatch=auto.")
    print(*_reminders(config, best), _launch_line(best, sys.argv[2:]), sep="\n")


def _describe_run(best: Forecast, profile: Profile) -> str:
    scenario, job = best.scenario, best.scenario.job
    config, network = scenario.config, job.network
    count = scenario.parameters
    size = f"{count / 1e9:.1f}B" if count > 1e8 else f"{count:,}"
    return (
        f"Model:     {size} parameters, {config.trainer.global_batch} x {job.tokens:,} tokens "
        "in a step\n"
        f"Cluster:   {scenario.gpus} x {config.plan.memory_gb:g} GB, {network.node_size} to a "
        f"node; {network.intra_node_gbytes:g} GB/s inside a node, "
        f"{network.inter_node_gbytes:g} GB/s between nodes\n"
        f"Attention: {_describe_attention(best, profile)}\n"
        f"Rates:     {job.rates.source}\n"
        "All times and sizes below are simulated."
    )


def _describe_attention(best: Forecast, profile: Profile) -> str:
    config, job = best.scenario.config, best.scenario.job
    counts = [demand.counts for demand in best.demands if demand.counts is not None]
    if not counts:
        why = "no block has a predictor that is ready and would be faster sparse"
        return "dense" if config.attention.kind == "dense" else f"dense, because {why}"
    density = fmean(map(fmean, counts)) / count_runs(job.tokens, job.tile_size)
    text = f"{len(counts)} of {len(best.demands)} blocks keep {density:.0%} of the keys"
    if config.attention.density is None and config.plan.profile:
        text += f", by the profile of {config.plan.profile}"
    elif config.attention.density is None:
        text += ", by assumption. Set plan.profile or attention.density to assume another share."
    if best.scenario.gpus > 1 and not profile.remote:
        text += "\n           Sequence-parallel ranks are assumed to fetch every remote key."
    return text


def _table(options: list[Forecast], best: Forecast) -> str:
    lines = ["context  replicas  recompute        memory/GPU        step   dense step"]
    for option in options:
        config = option.scenario.config
        remark = "  does not fit" if not option.fits else "  recommended" * (option is best)
        lines.append(
            f"{config.parallel.context:7}{config.parallel.replicas:10}  "
            f"{config.trainer.recompute:15}{_size(option.memory.total):>12}"
            f"{_time(option.time.total):>12}{_time(option.dense_time.total):>13}{remark}"
        )
        if savers := _savers(config):
            lines.append(f"{'':9}with {' '.join(savers)}")
    return "\n".join(lines)


def _describe_configured(config: Config, clips: Clips, profile: Profile) -> str:
    gpus, parallel = config.plan.gpus, config.parallel
    valid = valid_contexts(config, clips, gpus)
    if parallel.context not in valid:
        return (
            f"parallel.context={parallel.context} cannot share {config.trainer.global_batch} clips "
            f"among {gpus} GPUs. These can: {', '.join(map(str, valid))}."
        )
    if gpus % parallel.replicas:
        return f"parallel.replicas={parallel.replicas} does not divide {gpus} GPUs."
    given = forecast(Scenario(config, clips, gpus), profile)
    host = f", {_size(given.host_memory)} on the host" if given.host_memory else ""
    return (
        f"{' '.join(_layout_overrides(config))} takes {_size(given.memory.total)}{host} and "
        f"{_time(given.time.total)}{'' if given.fits else ', and does not fit'}."
    )


def _describe_memory(memory: StepMemory) -> str:
    return (
        f"{_size(memory.state)} of weights, gradients and optimiser state, "
        f"{_size(memory.kept)} kept for the backward pass, "
        f"{_size(memory.working)} for the block that is running"
    )


def _describe_best(best: Forecast) -> str:
    time, job = best.time, best.scenario.job
    text = (
        f"Memory:    {_describe_memory(best.memory)}\n"
        f"Step:      {_time(time.attention)} in attention and its exchanges, "
        f"{_time(time.layers)} in other layers, {_time(time.weights)} on the weights and transfers"
    )
    if best.host_memory:
        text += (
            f"\nHost:      {_size(best.host_memory)} of pinned memory on each node, for offloading."
            " plan.host_memory_gb limits it"
        )
    if best.scenario.config.trainer.recompute == "auto":
        text += f"\nRecompute: {describe_modes(recompute_modes(best.scenario))}"
    if job.ranks == 1:
        return text
    splits = Counter((plan.head_ranks, plan.sequence_ranks) for plan in best.plans).most_common()
    listed = ", ".join(f"{heads} x {cells} in {blocks}" for (heads, cells), blocks in splits)
    blocks = zip(best.demands, best.plans, strict=True)
    imbalance = fmean(plan_imbalance(job, demand, plan) for demand, plan in blocks)
    return f"{text}\nBlocks:    head x sequence ranks {listed}; load imbalance {imbalance:.2f}"


def _describe_total(best: Forecast) -> str:
    config, gpus = best.scenario.config, best.scenario.gpus

    def describe(seconds: float) -> str:
        units = ("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
        name, unit = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
        hours = gpus * seconds / 3600
        rounded = f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
        return f"{seconds / unit:,.1f} {name} and {rounded} GPU-hours"

    total, dense = (run_seconds(config, x, best.dense_time) for x in (best.time, best.dense_time))
    text = f"Run:       {config.trainer.steps:,} steps take {describe(total)}"
    text += f" (dense: {describe(dense)})" * (best.time != best.dense_time)
    return f"{text},\n           without encoding, compilation, validation and the loss guard"


def _explain_misfit(config: Config, least: Forecast, profile: Profile) -> str:
    clips, gpus = least.scenario.clips, config.plan.gpus
    fix = "Use shorter clips, a smaller model or trainer.micro_batch=1."
    while (gpus := 2 * gpus) <= _MOST_GPUS_TRIED:
        if any(option.fits for option in forecasts(config, clips, gpus, profile)):
            fix = f"It fits with plan.gpus={gpus}."
            break
    if least.host_memory > 1e9 * (config.plan.host_memory_gb or math.inf):
        fix = f"It offloads {_size(least.host_memory)}, more than plan.host_memory_gb. {fix}"
    return (
        f"No layout fits on plan.gpus={config.plan.gpus}. The smallest takes "
        f"{_size(least.memory.total)} on each, and {USABLE_MEMORY:.0%} of plan.memory_gb="
        f"{config.plan.memory_gb:g} can be used: {_describe_memory(least.memory)}. {fix}"
    )


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1e3 * seconds:.1f} ms"


def _layout_overrides(config: Config) -> list[str]:
    return [
        f"parallel.context={config.parallel.context}",
        f"parallel.replicas={config.parallel.replicas}",
        f"trainer.recompute={config.trainer.recompute}",
        *_savers(config),
    ]


def _savers(config: Config) -> list[str]:
    """The settings that save GPU memory, beside recomputation."""
    keys = ("offload_weights", "offload_activations", "fp8_base")
    savers = [f"trainer.{key}=true" for key in keys if getattr(config.trainer, key)]
    return savers + ["optimizer.kind=adamw8bit"] * (config.optimizer.kind == "adamw8bit")


def _reminders(config: Config, best: Forecast) -> Iterator[str]:
    if config.trainer.recompute == "auto" != (mode := best.scenario.config.trainer.recompute):
        yield (
            f"The line below replaces your trainer.recompute=auto with {mode}. That fits here, but "
            "without auto's margin for larger budgets."
        )
    if config.data.source is None and cache_used_alone(config.data) is None:
        yield "Add data.path and run.dir, or this trains on the built-in clips."
    if config.plan.tokens:
        yield "plan.tokens does not size the clips: set data.frames, data.height and data.width."


def _launch_line(best: Forecast, typed: list[str]) -> str:
    """typed: the user's own overrides."""
    config, gpus = best.scenario.config, best.scenario.gpus
    layout = _layout_overrides(config)
    dropped = ("plan.", *(word.partition("=")[0] + "=" for word in layout))
    dropped += ("parallel.head_ranks=",) * (config.parallel.head_ranks is None)
    words = shlex.join(
        [word for word in typed if not word.lstrip("+").startswith(dropped)] + layout
    )
    nodes = gpus // config.plan.gpus_per_node
    if nodes <= 1:
        return f"torchrun --standalone --nproc-per-node={gpus} -m dsv_train train {words}"
    return (
        "On every node, with FIRST_NODE set to one node's name:\n"
        f"torchrun --nnodes={nodes} --nproc-per-node={config.plan.gpus_per_node} "
        f"--rdzv-backend=c10d --rdzv-endpoint=$FIRST_NODE:29500 -m dsv_train train {words}"
    )
