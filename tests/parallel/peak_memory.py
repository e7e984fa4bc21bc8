"""The most memory that a real trainer holds in a step, as the CPU's allocator reports it."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

from dsv_train.parallel.fsdp import local
from dsv_train.parallel.planning.cost import Demand
from dsv_train.simulation.memory import step_memory
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Scenario
from tests.small_runs import RandomData, small_trainer, take_steps


def predict_peak(config, clips, sparse=True, gpus=1):
    """For a step with every block at one stage."""
    scenario = Scenario(config, clips, gpus)
    dense = [Demand()] * config.model.blocks
    demands = Profile.unobserved().demands(config, clips.tokens) if sparse else dense
    return step_memory(scenario, demands, scenario.solve(demands)).total


def measure_peak(overrides, shape):
    """The trainer's config, and the peak of its second step in bytes."""
    data = RandomData((shape,))
    trainer = small_trainer(*overrides, data=data)
    return trainer.config, peak_of(trainer, data)


def peak_of(trainer, data):
    take_steps(trainer, 1, data)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        take_steps(trainer, 1, data)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]

    state = [*trainer.model.parameters(), *trainer.average.weights.values()]
    state += [moment for moments in trainer.optimizer.state.values() for moment in moments.values()]
    return sum(local(x).nbytes for x in state) + max(accumulate(changes))
