"""The time of a training step."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dsv_train.configs.schema import Config
from dsv_train.kernels.selection import count_runs
from dsv_train.parallel.planning.cost import Demand, plan_seconds, rank_seconds
from dsv_train.parallel.planning.rates import Launches
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.memory import recompute_modes
from dsv_train.simulation.offloading import HOST_LINK_BYTES, offloaded_bytes
from dsv_train.simulation.scenario import Scenario
from dsv_train.sparsity.dispatcher import LAUNCH_CHARGE

# Reads and writes between the products of a compiled forward pass, of tensors as wide as the model
# and as wide as its MLP. Counted from the block's code; eager code makes about three times as many.
_WIDE_TRIPS, _MLP_TRIPS, _EAGER_FACTOR = 24, 3, 3
_FP8_SPEED = 1.4  # Of a matrix product with its casts, over bf16. Assumed, not measured.
_UPDATE_BYTES = 52  # For each parameter: clipping, AdamW and the EMA.


class StepTime(NamedTuple):
    """Seconds."""

    attention: float  # With its exchanges.
    layers: float  # The rest of the blocks.
    weights: float  # The update, and FSDP's and offloading's traffic that is not hidden.
    forward: float  # Not a part of the step: one forward pass, all that a frozen step runs.

    @property
    def total(self) -> float:
        return self.attention + self.layers + self.weights


def step_time(scenario: Scenario, demands: list[Demand], plans: list[Plan]) -> StepTime:
    job, once, traffic = scenario.job, _layer_seconds(scenario), _fsdp_seconds(scenario)
    model = scenario.config.model
    # A backward pass costs about two forward passes, or one where the weights are frozen.
    backward = 1 if model.lora_rank else 2
    # The first block's weights and its gradients have nothing to hide behind.
    attention, layers, exposed, forward = 0.0, 0.0, traffic, 0.0
    modes, offloaded = recompute_modes(scenario), offloaded_bytes(scenario, demands, plans)
    for demand, plan, mode, moved in zip(demands, plans, modes, offloaded, strict=True):
        passes = replace(job.passes, recompute=mode)
        attending = plan_seconds(replace(job, passes=passes), demand, plan)
        computing = attending + once * (passes.forwards + backward)
        if mode == "keep_outputs":
            computing -= _product_seconds(scenario, 2 * model.mlp_size * model.width)
        ahead = attending / (3 + (mode == "all")) + once
        # In the forward pass weights arrive while activations leave. Then both arrive.
        late_forward = max(0, max(moved) / HOST_LINK_BYTES - ahead)
        late_backward = max(0, sum(moved) / HOST_LINK_BYTES - (computing - ahead))
        attention += attending
        layers += computing - attending
        exposed += max(0, traffic - computing) + late_forward + late_backward
        forward += ahead
    update = _UPDATE_BYTES * scenario.trained_parameters / scenario.shards * job.rates.copied_byte
    count = scenario.passes
    return StepTime(count * attention, count * layers, count * exposed + update, forward)


def run_seconds(config: Config, sparse: StepTime, dense: StepTime) -> float:
    """Of all steps, if every block turns sparse as soon as the warm-up is over."""
    steps = config.trainer.steps
    warm_up = min(steps, config.attention.warmup_steps)
    if config.trainer.frozen_warmup and config.attention.kind == "dsv":
        return warm_up * dense.forward + (steps - warm_up) * sparse.total
    return warm_up * dense.total + (steps - warm_up) * sparse.total


def dispatcher_seconds(scenario: Scenario, demand: Demand) -> float:
    """What the trainer's dispatcher would time: one rank's whole heads, with no exchange."""
    job, rates = scenario.job, scenario.job.rates
    heads = count_runs(job.passes.clips * job.heads, job.ranks)
    one_head = replace(job, ranks=1, heads=1, passes=replace(job.passes, clips=heads))
    mean = Demand(demand.counts and (round(fmean(demand.counts)),))
    launches = Launches(calls=1, sparse_calls=demand.counts is not None)
    launching = float(np.dot(launches, np.add(rates.host_forward, rates.host_backward)))
    charge = 0 if scenario.config.trainer.cuda_graphs else LAUNCH_CHARGE * launching
    return rank_seconds(one_head, mean, Plan(1, 1, (0,)), 0) + charge


def _layer_seconds(scenario: Scenario) -> float:
    """Of one block's forward pass."""
    config, job = scenario.config, scenario.job
    width = config.model.width
    # The text's keys and values are not computed for each token, but its attention is.
    flops = 2 * (scenario.weights.block - 2 * width**2) + 4 * config.data.text_tokens * width
    if scenario.is_joint:
        # A token passes through one stream's weights. Text and video attend to each other.
        flops = 4 * width * (2 * width + config.model.mlp_size + 2 * config.data.text_tokens)
    moved = (_WIDE_TRIPS * width + _MLP_TRIPS * config.model.mlp_size) * job.passes.itemsize
    moved *= 1 if config.trainer.compile else _EAGER_FACTOR
    return _product_seconds(scenario, flops) + scenario.rows * moved * job.rates.copied_byte


def _product_seconds(scenario: Scenario, flops_per_token: float) -> float:
    speed = _FP8_SPEED if scenario.config.trainer.precision == "fp8" else 1
    return scenario.rows * flops_per_token * scenario.job.rates.matmul_flop / speed


def _fsdp_seconds(scenario: Scenario) -> float:
    """For a block: two gathers of its weights, and the reduction of its gradients in fp32."""
    network, shards = scenario.job.network, scenario.shards
    replicas = scenario.config.parallel.replicas
    near, far = network.intra_node_gbytes * 1e9, network.inter_node_gbytes * 1e9
    # NCCL's rings leave a node through all of its links at once.
    speed = near if shards <= network.node_size else min(near, far * network.node_size)
    sharded = (2 * scenario.job.passes.itemsize + 4) * (shards - 1) / shards / speed
    between = near if scenario.gpus <= network.node_size else far
    replicated = 2 * 4 * (replicas - 1) / replicas / shards / between
    return scenario.weights.block * (sharded + replicated)
