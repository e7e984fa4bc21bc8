"""Tries every layout of a run on a cluster, and ranks those that fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import mode

from dsv_train.configs.schema import Config
from dsv_train.configs.training_config import RECOMPUTE_MODES
from dsv_train.parallel.parallel_config import contexts_for, divisors
from dsv_train.parallel.planning.cost import Demand, plan_seconds
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.memory import USABLE_MEMORY, StepMemory, recompute_modes, step_memory
from dsv_train.simulation.offloading import host_bytes, with_less_precision, with_offloading
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Clips, Scenario
from dsv_train.simulation.timing import StepTime, dispatcher_seconds, step_time
from dsv_train.sparsity.dispatcher import LEAST_GAIN

# Layouts this close in time are alike as far as the model can tell.
_AS_FAST = 1.02


@dataclass(frozen=True)
class Forecast:
    scenario: Scenario
    demands: list[Demand]  # These two are each block's, once the run has turned sparse.
    plans: list[Plan]
    time: StepTime
    dense_time: StepTime
    memory: StepMemory  # Of the stage that takes more.
    host_memory: float  # The bytes that offloading takes on a node.

    @property
    def fits(self) -> bool:
        plan = self.scenario.config.plan
        if plan.host_memory_gb is not None and self.host_memory > plan.host_memory_gb * 1e9:
            return False
        return self.memory.total <= USABLE_MEMORY * plan.memory_gb * 1e9

    @property
    def roundings(self) -> int:
        """The settings that save memory by changing the result."""
        config = self.scenario.config
        return config.trainer.fp8_base + (config.optimizer.kind == "adamw8bit")


def forecast(scenario: Scenario, profile: Profile) -> Forecast:
    scenario = replace(scenario, settled=mode(recompute_modes(scenario)))
    config, job = scenario.config, scenario.job
    dense = [Demand()] * config.model.blocks
    demands = profile.demands(config, job.tokens)
    if config.attention.dispatch == "auto":
        limit = dispatcher_seconds(scenario, Demand()) / LEAST_GAIN
        demands = [d if dispatcher_seconds(scenario, d) <= limit else Demand() for d in demands]
    plans, dense_plans = scenario.solve(demands), scenario.solve(dense)
    if config.attention.dispatch == "auto" and job.ranks > 1:
        limit = plan_seconds(job, Demand(), dense_plans[0]) / LEAST_GAIN
        for block, (demand, plan) in enumerate(zip(demands, plans, strict=True)):
            if plan_seconds(job, demand, plan) > limit:
                demands[block], plans[block] = Demand(), dense_plans[0]
    stages = (demands, plans), (dense, dense_plans)
    time, dense_time = (step_time(scenario, *stage) for stage in stages)
    memory = max((step_memory(scenario, *stage) for stage in stages), key=sum)
    host_memory = max(host_bytes(scenario, *stage) for stage in stages)
    return Forecast(scenario, demands, plans, time, dense_time, memory, host_memory)


def with_layout(config: Config, context: int, replicas: int, recompute: str) -> Config:
    head_ranks = config.parallel.head_ranks
    head_ranks = head_ranks if head_ranks in divisors(context) else None
    parallel = replace(config.parallel, context=context, replicas=replicas, head_ranks=head_ranks)
    return replace(config, parallel=parallel, trainer=replace(config.trainer, recompute=recompute))


def valid_contexts(config: Config, clips: Clips, gpus: int) -> list[int]:
    return [n for n in contexts_for(gpus, config.trainer.global_batch) if n <= clips.tokens]


def forecasts(config: Config, clips: Clips, gpus: int, profile: Profile) -> Iterator[Forecast]:
    """One for each valid number of context ranks: its best, or its smallest if none fits."""
    for context in valid_contexts(config, clips, gpus):
        options = list(_layouts(config, clips, gpus, profile, context))
        # Offloading can be faster only than repeating attention.
        if not any(o.fits and "all" not in recompute_modes(o.scenario) for o in options):
            for offloaded in with_offloading(config):
                options += _layouts(offloaded, clips, gpus, profile, context)
        if not any(option.fits for option in options):
            for rounded in with_less_precision(config):
                for each in rounded, *with_offloading(rounded):
                    options += _layouts(each, clips, gpus, profile, context)
        yield best_of(options, config)


def _layouts(
    config: Config, clips: Clips, gpus: int, profile: Profile, context: int
) -> Iterator[Forecast]:
    nodes = max(1, gpus // config.plan.gpus_per_node)
    # A block that is not recomputed cannot offload its activations.
    for recompute in (*RECOMPUTE_MODES[config.trainer.offload_activations :], "auto"):
        for replicas in divisors(nodes):
            scenario = Scenario(with_layout(config, context, replicas, recompute), clips, gpus)
            option = forecast(scenario, profile)
            yield option
            # Replicas take more memory, and save only time that FSDP's traffic costs.
            time = option.time
            if not option.fits or time.total < _AS_FAST * (time.total - time.weights):
                break


def best_of(options: list[Forecast], config: Config) -> Forecast:
    """The layout with the least memory among those that fit and are near the best step time.

    Exact results come before time, and the host's memory before the GPU's. A config with
    trainer.recompute=auto keeps it unless that is slower. If none fits, the one with the least
    memory.
    """
    fitting = [option for option in options if option.fits]
    if not fitting:
        return min(options, key=lambda option: option.memory.total)
    fewest = min(option.roundings for option in fitting)
    fitting = [option for option in fitting if option.roundings == fewest]
    fastest = min(option.time.total for option in fitting)
    fitting = [option for option in fitting if option.time.total <= _AS_FAST * fastest]

    def preference(option: Forecast) -> tuple[float, bool, float]:
        drops_auto = config.trainer.recompute == "auto" != option.scenario.config.trainer.recompute
        return option.host_memory, drops_auto, option.memory.total

    return min(fitting, key=preference)
