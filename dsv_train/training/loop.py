"""A training run from start, or from its last checkpoint, to finish."""

import logging
import math
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch
import yaml

from dsv_train.configs.schema import Config
from dsv_train.data import Batch, LatentCache, Loader, prepare
from dsv_train.errors import UserError
from dsv_train.parallel.mesh import Mesh, build_mesh
from dsv_train.training.checkpoint import list_checkpoints, load_checkpoint, save_checkpoint
from dsv_train.training.metrics import open_metrics
from dsv_train.training.step import train_step
from dsv_train.training.trainer import Trainer, build_trainer
from dsv_train.training.validation import validation_loss

logger = logging.getLogger(__name__)


def train(config: Config, device: torch.device) -> None:
    mesh = build_mesh(config.parallel, device)
    _check_batch(config, mesh)
    run_dir = Path(config.run.dir)
    run_dir.mkdir(parents=True, exist_ok=True)
    cache = prepare(config.data, patch=config.model.patch, device=device)
    trainer = build_trainer(config, mesh, cache)
    if checkpoints := list_checkpoints(run_dir):
        load_checkpoint(trainer, checkpoints[-1])
        logger.info("Resumed from %s.", checkpoints[-1])
    if trainer.step >= config.trainer.steps:
        logger.info(
            "%s is complete at step %d. Raise trainer.steps to go on, or set another run.dir.",
            run_dir,
            trainer.step,
        )
        return
    if mesh.world.rank == 0:
        text = yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
        (run_dir / "config.yaml").write_text(text, encoding="utf-8")
    _describe(trainer, cache)
    _run_steps(trainer, cache, run_dir)
    if config.attention.kind != "dense":
        trainer.attention.stages.log_summary()
    logger.info("Finished. The metrics and checkpoints are in %s.", run_dir)


def _run_steps(trainer: Trainer, cache: LatentCache, run_dir: Path) -> None:
    config, mesh = trainer.config, trainer.mesh
    loader = Loader(
        cache,
        seed=config.run.seed,
        global_batch=config.trainer.global_batch,
        micro_batch=config.trainer.micro_batch,
        data_rank=mesh.data_rank,
        data_ranks=mesh.data_ranks,
    )
    steps = loader.steps(trainer.position)
    with ExitStack() as stack:
        first = mesh.world.rank == 0
        record = stack.enter_context(open_metrics(config, trainer.step)) if first else None
        while trainer.step < config.trainer.steps:
            row = _timed_step(trainer, steps)
            if _is_due(trainer.step, config.validation.every):
                loss = validation_loss(trainer, cache)
                row |= {} if loss is None else {"val_loss": loss}
            if record is not None:
                record(row)
            if (
                _is_due(trainer.step, config.checkpoint.every)
                or trainer.step == config.trainer.steps
            ):
                save_checkpoint(trainer, run_dir)


def _timed_step(trainer: Trainer, steps: Iterator[list[Batch]]) -> dict[str, float]:
    start = time.perf_counter()
    batches = next(steps)
    waited = time.perf_counter() - start
    row = train_step(trainer, batches)
    seconds = time.perf_counter() - start
    cells = sum(batch.latents[:, 0].numel() for batch in batches) * trainer.mesh.data_ranks
    return row | {
        "tokens_per_second": cells / math.prod(trainer.config.model.patch) / seconds,
        "step_seconds": seconds,
        "data_seconds": waited,
        "memory_gb": _peak_memory(trainer.mesh.device) / 1e9,
    }


def _peak_memory(device: torch.device) -> int:
    """In bytes: a GPU's since the last call, or else the process's since it began."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _check_batch(config: Config, mesh: Mesh) -> None:
    batch, ranks = config.trainer.global_batch, mesh.data_ranks
    if batch % ranks:
        raise UserError(
            f"trainer.global_batch={batch} cannot be shared among {ranks} data-parallel ranks. "
            f"Set it to a multiple of {ranks}, such as {math.ceil(batch / ranks) * ranks}, "
            "or raise parallel.context."
        )


def _describe(trainer: Trainer, cache: LatentCache) -> None:
    config, mesh = trainer.config, trainer.mesh
    lengths = sorted({math.prod(config.model.token_grid(shape)) for shape in cache.shapes})
    logger.info(
        "Training %.1fM parameters on clips of %s tokens, with %s attention, in %s on %s "
        "(%d data x %d context ranks).",
        sum(p.numel() for p in trainer.model.parameters()) / 1e6,
        " or ".join(f"{tokens:,}" for tokens in lengths),
        config.attention.kind,
        str(trainer.dtype).removeprefix("torch."),
        torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "the CPU",
        mesh.data_ranks,
        mesh.context.size,
    )
