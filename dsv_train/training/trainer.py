"""Everything that a step works on, and how it is put together."""

import math
import resource
import sys
from dataclasses import dataclass
from statistics import mode

import torch

from dsv_train.attention.controller import AttentionController
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.planning.cost import Passes
from dsv_train.simulation.scenario import Clips
from dsv_train.sparsity.dispatcher import Workload, density_limits
from dsv_train.sparsity.schedule import DensityLimit
from dsv_train.training.cuda_graphs import CudaGraphs
from dsv_train.training.memory.auto_recompute import settle_recompute
from dsv_train.training.memory.host_memory import check_host_memory
from dsv_train.training.model_building import DataShape, Model, build_model, trained_parameters
from dsv_train.training.optimizer import WeightAverage, build_optimizer


@dataclass
class Runner:
    """A model and its attention on some ranks: all that a forward pass needs."""

    config: Config
    mesh: Mesh
    dtype: torch.dtype
    model: Model
    attention: AttentionController
    recompute: list[str]  # For each block.


@dataclass
class Trainer(Runner):
    optimizer: torch.optim.Optimizer
    average: WeightAverage | None
    graphs: CudaGraphs | None = None
    step: int = 0  # Steps taken.
    position: int = 0  # Clips taken from the global sample order.


def build_trainer(
    config: Config, mesh: Mesh, data: DataShape, recompute: list[str] | None = None
) -> Trainer:
    """A trainer at step 0. recompute: for each block, in place of trainer.recompute."""
    runner, decay = build_runner(config, mesh, data, True, recompute), config.trainer.ema_decay
    average = WeightAverage(runner.model, decay) if decay else None
    optimizer = build_optimizer(runner.model, config.optimizer)
    trainer = Trainer(**vars(runner), optimizer=optimizer, average=average)
    if config.trainer.cuda_graphs and mesh.device.type == "cuda":
        parameters = trained_parameters(runner.model).values()
        trainer.graphs = CudaGraphs(parameters, runner.attention.modules)
    return trainer


def build_runner(
    config: Config,
    mesh: Mesh,
    data: DataShape,
    backward: bool = True,
    recompute: list[str] | None = None,
) -> Runner:
    """backward: whether its passes keep anything for a backward pass."""
    dtype = compute_dtype(config.trainer.precision, mesh.device)
    lengths = sorted({count_tokens(config, shape) for shape in data.shapes})
    held = config.model.blocks if backward and config.trainer.recompute != "all" else 1
    replayed = backward and config.trainer.cuda_graphs
    limits = _agreed_limits(config, mesh, lengths, dtype, held, replayed)
    parallel, clips = config.parallel, Clips(lengths[-1], data.latent_channels, data.text_dim)
    check_host_memory(config, clips, mesh.world.size)
    if recompute is None:
        recompute, parallel = settle_recompute(config, mesh, clips)
    passes = Passes(_clips_in_a_pass(config, mesh), dtype.itemsize, mode(recompute))
    attention = AttentionController(
        config.attention, config.model, parallel, mesh, limits, config.run.seed, passes
    )
    model = build_model(config, mesh, data, attention.modules, dtype, recompute, backward)
    return Runner(config, mesh, dtype, model, attention, recompute)


def count_tokens(config: Config, shape: tuple[int, int, int]) -> int:
    """In latents of this shape. Refuses one that the model or the layout cannot take."""
    tokens, ranks = math.prod(config.model.token_grid(shape)), config.parallel.context
    if tokens < ranks:
        raise UserError(
            f"parallel.context={ranks} is more than the {tokens} tokens of the smallest clips. "
            "Lower it, or raise data.height and data.width."
        )
    return tokens


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    use_bf16 = precision in ("bf16", "fp8") or (precision == "auto" and has_bf16)
    return torch.bfloat16 if use_bf16 else torch.float32


def peak_memory(trainer: Trainer) -> int:
    """In bytes: a GPU's since the last call, or else the process's since it began."""
    device = trainer.mesh.device
    if device.type == "cuda":
        # What a graph works in counts as reserved only.
        measure = (
            torch.cuda.max_memory_reserved if trainer.graphs else torch.cuda.max_memory_allocated
        )
        peak = measure(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _clips_in_a_pass(config: Config, mesh: Mesh) -> int:
    return max(1, min(config.trainer.micro_batch, config.trainer.global_batch // mesh.data_ranks))


def _agreed_limits(
    config: Config, mesh: Mesh, lengths: list[int], dtype: torch.dtype, held: int, replayed: bool
) -> dict[int, DensityLimit]:
    """The first rank's measurements, since all ranks must dispatch alike.

    held: the blocks whose selections are in memory at once.
    """
    limits = {}
    if mesh.world.rank == 0:
        heads = math.ceil(_clips_in_a_pass(config, mesh) * config.model.heads / mesh.context.size)
        works = [Workload(n, heads, config.model.head_size, dtype, replayed) for n in lengths]
        limits = density_limits(config.attention, works, held, mesh.device)
    return mesh.world.from_first(limits)
