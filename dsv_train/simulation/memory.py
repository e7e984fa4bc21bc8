"""The most memory that tensors take on one GPU during a training step."""

import math
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from dsv_train.configs.training_config import RECOMPUTE_MODES
from dsv_train.kernels.summaries import SUMMARIES_PER_TILE
from dsv_train.parallel.parallel_config import divisors
from dsv_train.parallel.planning.cost import Demand, Memory, rank_memory
from dsv_train.parallel.planning.solver import least_memory
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.scenario import Scenario
from dsv_train.sparsity.budgets import HARM_DENSITIES
from dsv_train.sparsity.profiler import MEASURED_QUERIES, SAMPLED_ROWS

# The rest goes to CUDA's context, NCCL's buffers and gaps between the allocator's blocks.
USABLE_MEMORY = 0.9
# On the activations, for the error of their counts, where trainer.recompute=auto relies on them.
_AUTO_MARGIN = 1.15


class _Tensors(NamedTuple):
    """A count of activations: those as wide as the model, and those as wide as its MLP."""

    wide: float
    mlp: float


class _Footprint(NamedTuple):
    """Of a block, without what `rank_memory` counts for its attention."""

    saved: _Tensors  # From its forward pass to its backward pass.
    in_mlp: _Tensors  # Besides those, at the height of the MLP's backward pass.
    in_attention: _Tensors  # All that is left when the backward pass reaches attention.


# Counted in the allocator's record of real steps on a CPU.
_COMPILED = _Footprint(_Tensors(12, 3), _Tensors(0.5, 1), _Tensors(6, 0))
_EAGER = _Footprint(_Tensors(19, 4), _Tensors(0, 2), _Tensors(9, 0))
_EAGER_BF16 = _Footprint(_Tensors(28, 4), _Tensors(0, 2), _Tensors(13, 0))  # Norms save fp32.
# fp8 against bf16, in the GPU allocator's record. A compiled block without adapters saves its
# products' inputs in fp8, and not its MLP's activation. Its casts need room in the backward pass.
_FP8_SPARED, _FP8_WORKING = _Tensors(0.5, 1), 1.2
# Counted in a compiled step on a GPU: adapters add this many gradients as wide as the MLP.
_ADAPTER_GRADIENTS = 2
_LAST_NORM_COPIES = 5  # In fp32. The norm after the blocks is never compiled.


class StepMemory(NamedTuple):
    """Bytes."""

    state: float  # Weights, gradients, moments and the average, with FSDP's buffers.
    kept: float  # The clips, and what the blocks keep for the backward pass.
    working: float  # The block that is in its backward pass.

    @property
    def total(self) -> float:
        return sum(self)


def step_memory(scenario: Scenario, demands: list[Demand], plans: list[Plan]) -> StepMemory:
    return _peak(scenario, attention_memories(scenario, demands, plans), recompute_modes(scenario))


def attention_memories(
    scenario: Scenario, demands: list[Demand], plans: list[Plan]
) -> list[Memory]:
    blocks = zip(demands, plans, strict=True)
    return [rank_memory(scenario.job, d, plan.head_ranks, plan.most_heads) for d, plan in blocks]


def recompute_modes(scenario: Scenario) -> list[str]:
    """For each block. With auto, the least recomputation that fits plan.memory_gb at any step.

    That is for the longest clips, an observed step, and the largest selections and plans that may
    come. Validation and the loss guard run between steps, when nothing is kept.
    """
    config, blocks = scenario.config, scenario.config.model.blocks
    if config.trainer.recompute != "auto":
        return [config.trainer.recompute] * blocks
    attention = [_largest_attention(scenario)] * blocks

    def modes(level: int) -> list[str]:
        """Each mode saves less time for a byte than the last, which all blocks take first."""
        return [RECOMPUTE_MODES[-1 - (level + block) // blocks] for block in range(blocks)]

    def overflows(level: int) -> bool:
        peak = _peak(scenario, attention, modes(level))
        needed = peak.state + _AUTO_MARGIN * (peak.kept + peak.working)
        return needed > USABLE_MEMORY * config.plan.memory_gb * 1e9

    highest = blocks * (1 if config.trainer.offload_activations else len(RECOMPUTE_MODES) - 1)
    return modes(bisect_left(range(1, highest + 1), True, key=overflows))


def describe_modes(modes: list[str]) -> str:
    names = {"none": "no recomputation", "all": "full recomputation"}
    return " and ".join(
        f"{names.get(mode, mode)} in {count} block{'s' * (count != 1)}"
        for mode, count in Counter(modes).items()
    )


def kept_by_block(scenario: Scenario, attention: Memory, mode: str) -> float:
    """By a block that is recomputed: its input, and the results that its mode keeps."""
    job = scenario.job
    wide = scenario.rows * scenario.config.model.width * job.passes.itemsize
    if mode != "keep_outputs":
        return wide + attention.results * (mode == "keep_attention")
    # Against attention's output: the summaries of the keys and the values, and each key's side.
    summaries = 2 * SUMMARIES_PER_TILE / job.tile_size + 4 / (job.head_size * job.passes.itemsize)
    return 2 * wide + attention.results * (1 + job.summaries * summaries)


def frozen_block_bytes(scenario: Scenario) -> float:
    """A block's frozen matrices, if they are held apart from FSDP, in fp8 or on the host."""
    trainer, weights = scenario.config.trainer, scenario.weights
    if not (trainer.fp8_base or trainer.offload_weights):
        return 0
    in_fp8 = trainer.fp8_base * (weights.matrices - weights.modulation)
    return in_fp8 + scenario.job.passes.itemsize * (weights.matrices - in_fp8)


def _largest_attention(scenario: Scenario) -> Memory:
    """Each part at its largest, over every plan that the solver may choose."""
    job, fixed = scenario.job, scenario.config.parallel.head_ranks
    allowed = []
    for demand in Demand(), scenario.widest_demand:
        limit = max(scenario.attention_memory, least_memory(job, demand, fixed))
        for ranks in [fixed] if fixed else divisors(job.ranks):
            counts = range(math.ceil(job.heads / ranks), job.heads + 1)
            sizes = (rank_memory(job, demand, ranks, heads) for heads in counts)
            allowed += [size for size in sizes if sum(size) <= limit]
    return Memory(*map(max, zip(*allowed, strict=True)))


def _peak(scenario: Scenario, attentions: list[Memory], modes: list[str]) -> StepMemory:
    """The backward pass frees activations and makes gradients, so it is tried at every block."""
    config, job, itemsize = scenario.config, scenario.job, scenario.job.passes.itemsize
    footprint, shared = _footprint(scenario)
    wide = scenario.rows * config.model.width * itemsize

    def size(tensors: _Tensors) -> float:
        return tensors.wide * wide + tensors.mlp * scenario.rows * config.model.mlp_size * itemsize

    saved = size(footprint.saved) + _cast_bytes(scenario)
    # Every rank holds the whole clip and its noise.
    values = job.passes.clips * job.tokens * scenario.clips.latent_channels
    kept = 4.0 * 2 * values * math.prod(config.model.patch)
    kept += shared * wide
    if config.attention.kind == "dsv" and config.attention.measures_harm:
        # In an observed step, the profiler's errors wait for their gradients.
        heads = config.model.blocks * math.ceil(job.heads / job.ranks)
        vectors = (2 * len(HARM_DENSITIES) + 1) * MEASURED_QUERIES
        kept += heads * vectors * job.head_size * itemsize
        # In fp32: those gradients, and the predictors' queries and K^T K.
        kept += 4 * heads * (MEASURED_QUERIES + SAMPLED_ROWS + job.head_size) * job.head_size

    moments, always, in_fp8 = [], kept, config.trainer.precision == "fp8"
    is_lean = in_fp8 and config.trainer.compile and not config.model.lora_rank
    for block, (attention, mode) in enumerate(zip(attentions, modes, strict=True)):
        held = attention.results + attention.inputs
        in_mlp = saved + size(footprint.in_mlp)
        in_attention = size(footprint.in_attention) + attention.backward
        state = _state_bytes(scenario, finished=len(modes) - block)
        working = (held + max(in_mlp, in_attention)) * (_FP8_WORKING if in_fp8 else 1)
        moments.append(StepMemory(state, kept, working))
        if config.trainer.offload_activations:
            kept = always  # Only the next block's tensors are on their way back.
        whole = saved + held - is_lean * size(_FP8_SPARED)
        kept += whole if mode == "none" else kept_by_block(scenario, attention, mode)
    last_norm = _LAST_NORM_COPIES * 4 * scenario.rows * config.model.width
    moments.append(StepMemory(_state_bytes(scenario, finished=0), kept, last_norm))
    peak = max(moments, key=sum)
    if config.trainer.cuda_graphs and scenario.gpus == 1:
        # A graph has its own gradients and activations, beside those of an observed step.
        gradients = 4 * scenario.trained_parameters
        return StepMemory(peak.state + gradients, 2 * peak.kept, 2 * peak.working)
    return peak


def _footprint(scenario: Scenario) -> tuple[_Footprint, float]:
    """A block's, and the tensors as wide as the model that all blocks share."""
    config = scenario.config
    mode = 0 if config.trainer.compile else 1 if scenario.job.passes.itemsize == 4 else 2
    ours = (_COMPILED, _EAGER, _EAGER_BF16)[mode]
    if scenario.family is None:
        return ours, 2 * (config.model.positions == "learned")  # With their gradient.
    counts = scenario.family.activations()
    # As in our own block, about half is saved before the attention.
    saved = _Tensors(counts[mode], 2)
    adapters = _ADAPTER_GRADIENTS * (config.trainer.compile and config.model.lora_rank > 0)
    in_mlp = ours.in_mlp._replace(mlp=ours.in_mlp.mlp + adapters)
    return _Footprint(saved, in_mlp, _Tensors(saved.wide / 2, 0)), counts.shared


def _cast_bytes(scenario: Scenario) -> float:
    """Without FSDP, autocast makes a bf16 copy of each float32 weight for the backward pass."""
    weights = scenario.weights
    if scenario.gpus > 1 or scenario.job.passes.itemsize == 4:
        return 0
    in_bf16 = weights.matrices if frozen_block_bytes(scenario) else weights.adapted
    return 2 * (weights.block + weights.adapters - in_bf16)


def _state_bytes(scenario: Scenario, finished: int) -> float:
    """finished: the blocks that have their gradients."""
    config, weights, itemsize = scenario.config, scenario.weights, scenario.job.passes.itemsize
    blocks, trained = config.model.blocks, scenario.trained_parameters
    trained_in_block = weights.adapters or weights.block
    moments = 2 if config.optimizer.kind == "adamw8bit" else 8
    graded = trained if scenario.passes > 1 else finished * trained_in_block
    sharded = (4 + moments + 4 * (config.trainer.ema_decay > 0)) * trained + 4 * graded

    apart = frozen_block_bytes(scenario)
    block = weights.block - (weights.matrices if apart else 0)
    if config.model.lora_rank:
        adapted = 0 if apart else weights.adapted
        sharded += 4 * weights.outside + blocks * (itemsize * adapted + 4 * (block - adapted))
    total = sharded / scenario.shards + apart * (2 if config.trainer.offload_weights else blocks)
    if scenario.gpus == 1:
        return total
    # Gathered: what lies outside the blocks, this block and the next. Then this block's gradients,
    # and in fp32 those of the block before, which are being reduced.
    gathered = weights.outside + 2 * (block + weights.adapters)
    return total + itemsize * (gathered + trained_in_block) + 4 * trained_in_block
