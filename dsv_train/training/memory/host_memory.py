"""The host's memory, which offloading must fit in."""

import os
from dataclasses import replace

from dsv_train.configs.command_configs import PlanConfig
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.parallel.planning.cost import Demand
from dsv_train.peers import local_ranks
from dsv_train.simulation.offloading import host_bytes
from dsv_train.simulation.scenario import Clips, Scenario


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_host_memory(config: Config, clips: Clips, ranks: int) -> None:
    """Pinned memory cannot be swapped, so Linux would kill the run without a message."""
    if not (config.trainer.offload_weights or config.trainer.offload_activations):
        return
    scenario = Scenario(replace(config, plan=PlanConfig(gpus_per_node=1)), clips, ranks)
    dense = [Demand()] * config.model.blocks
    needed = min(ranks, local_ranks()) * host_bytes(scenario, dense, scenario.solve(dense))
    if needed > physical_bytes():
        raise UserError(
            f"Offloading needs {needed / 1e9:.0f} GB of host memory, and this machine has "
            f"{physical_bytes() / 1e9:.0f} GB. trainer.recompute=all halves the offloaded "
            "activations, and trainer.fp8_base=true halves a LoRA's offloaded weights. `dsv plan` "
            "with plan.host_memory_gb finds the fastest settings that fit."
        )
