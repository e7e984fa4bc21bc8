"""Settles `trainer.recompute=auto` for the GPUs that the run has."""

import logging
import math
from dataclasses import replace

import torch

from dsv_train.configs.schema import Config
from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.parallel_config import ParallelConfig
from dsv_train.peers import local_ranks
from dsv_train.simulation.memory import describe_modes, recompute_modes
from dsv_train.simulation.scenario import Clips, Scenario
from dsv_train.training.memory.host_memory import physical_bytes

logger = logging.getLogger(__name__)


def settle_recompute(config: Config, mesh: Mesh, clips: Clips) -> tuple[list[str], ParallelConfig]:
    """What each block recomputes, and the layout with the limit on attention that this assumes.

    Call it on all ranks, before the model takes any memory. clips: the longest.
    """
    if config.trainer.recompute != "auto":
        return [config.trainer.recompute] * config.model.blocks, config.parallel
    mine = torch.tensor(_available_gb(config, mesh.device), device=mesh.device)
    memory_gb = mesh.world.stack(mine).min().item()
    plan = replace(config.plan, memory_gb=memory_gb)
    scenario = Scenario(replace(config, plan=plan), clips, mesh.world.size)
    modes = recompute_modes(scenario)
    logger.info(
        "trainer.recompute=auto chose %s, to fit clips of %s tokens in %.1f GB.",
        *(describe_modes(modes), f"{clips.tokens:,}", memory_gb),
    )
    return modes, replace(config.parallel, attention_memory_gb=scenario.attention_memory / 1e9)


def _available_gb(config: Config, device: torch.device) -> float:
    """Without what other programs hold. A CPU takes half its memory, up to plan.memory_gb."""
    if device.type != "cuda":
        return min(config.plan.memory_gb, physical_bytes() / local_ranks() / 2e9)
    free, total = torch.cuda.mem_get_info(device)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    cap = total * torch.cuda.get_per_process_memory_fraction(device.index)
    sharing = math.ceil(local_ranks() / torch.cuda.device_count())
    return min(free / sharing + unused, cap) / 1e9
