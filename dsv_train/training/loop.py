"""A training run from its start, or from its last checkpoint, to its finish or a stop."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from dsv_train.configs.schema import Config
from dsv_train.data import Batch, LatentCache, Loader, prepare
from dsv_train.parallel.mesh import build_mesh
from dsv_train.parallel.parallel_config import check_layout
from dsv_train.peers import Peers, world_size
from dsv_train.training.checkpoint import Saver
from dsv_train.training.checkpoint.snapshot import Snapshot, describe_data, take_snapshot
from dsv_train.training.determinism import deterministic
from dsv_train.training.loss_guard import check_gap
from dsv_train.training.memory.memory_checks import check_memory_settings
from dsv_train.training.previews import Previews, own_prompts
from dsv_train.training.run.faults import SkippedSteps, memory_advice, report_held_out
from dsv_train.training.run.metric_rows import INITIAL_LOSS, origin_of_row, origin_of_start
from dsv_train.training.run.metrics import as_json, open_metrics
from dsv_train.training.run.phases import announcing_compilation, phase
from dsv_train.training.run.run_folder import claim
from dsv_train.training.run.settling import follow_cache
from dsv_train.training.run.speed import Speedometer
from dsv_train.training.run.start import (
    Start,
    check_keys,
    find_start,
    load_start,
    ready_folder,
    settle_clips,
)
from dsv_train.training.run.stop_coordinator import Watch
from dsv_train.training.run.traces import traced
from dsv_train.training.step import train_step
from dsv_train.training.trainer import Trainer, build_trainer, count_tokens, peak_memory
from dsv_train.training.validation import validation_loss

logger = logging.getLogger(__name__)

Row = dict[str, float]


def train(config: Config, device: torch.device) -> int:
    """Returns the exit code, which docs/checkpoints.md lists."""
    deadline = time.monotonic() + 3600 * (config.trainer.max_hours or math.inf)
    check_layout(config.parallel.context, world_size(), config.trainer.global_batch)
    mesh = build_mesh(config.parallel, device)
    run_dir, peers = Path(config.run.dir), Peers(mesh.world)
    # On NFS, a node that looks for a folder before it is made goes on finding it missing.
    peers.first(lambda: check_keys(config))
    peers.each(lambda: check_memory_settings(config, device))
    with claim(run_dir, peers), memory_advice(config, mesh), ExitStack() as holds:
        config, start = find_start(config, peers, holds)
        done = start.state.get("step", 0)
        if done >= config.trainer.steps and not start.unfinished_row:
            logger.info(
                "%s is complete at step %d. Raise trainer.steps, or set another run.dir.",
                *(run_dir, done),
            )
            return 0
        peers.first(lambda: own_prompts(config))  # A mistake in them shows before the encoding.
        fits = partial(count_tokens, config)
        saved = start.continued.data if start.continued else None
        patch, validates = config.model.patch, config.validation.every > 0
        cache = prepare(
            config.data, patch=patch, device=device, check=fits, saved=saved, validates=validates
        )
        settle_clips(config, start, cache, peers)
        config = follow_cache(config, cache)
        previews = Previews(config, cache, device, peers)
        with deterministic(config.trainer.deterministic):
            with phase("Building the model and loading its weights"):
                trainer = build_trainer(config, mesh, cache)
                load_start(trainer, start)
            peers.first(lambda: ready_folder(config, start))
            holds.close()
            _describe(trainer, cache)
            exit_code = _run_steps(trainer, cache, start, previews, peers, deadline)
    if exit_code is not None:
        return exit_code
    if config.attention.kind != "dense":
        trainer.attention.stages.log_summary()
    if config.trainer.steps > config.frozen_steps:
        logger.info("Finished. The metrics and checkpoints are in %s.", run_dir)
    else:
        logger.warning(
            "No weight was trained, only the predictors: all %d steps were in the frozen warm-up. "
            "To train the weights, raise trainer.steps above %d. The checkpoints are in %s.",
            *(config.trainer.steps, config.frozen_steps, run_dir),
        )
    return 0


def _run_steps(
    trainer: Trainer,
    cache: LatentCache,
    start: Start,
    previews: Previews,
    peers: Peers,
    deadline: float,
) -> int | None:
    """Returns None if the run came to its end, and else the exit code."""
    config, mesh, data = trainer.config, trainer.mesh, describe_data(cache)
    in_a_row = start.state.get("skipped_in_a_row", 0)
    skipped = SkippedSteps(config.trainer.max_skipped_steps, in_a_row, peers)
    speedometer, starts_trained = Speedometer(trainer, cache), start.is_trained
    validated = partial(_validated, trainer, cache, previews)

    def snapshot(row: Row, unfinished: bool = False) -> Snapshot:
        return take_snapshot(
            trainer,
            data=data,
            skipped_in_a_row=skipped.in_a_row,
            unfinished_row=as_json(row) if unfinished else None,
            origin=origin_of_row(as_json(row)),
            weights_trained=starts_trained or trainer.step > config.frozen_steps,
        )

    with ExitStack() as stack:
        metrics = stack.enter_context(open_metrics(config, trainer.step, mesh.world.rank))
        saver = stack.enter_context(closing(Saver(trainer, before_publishing=metrics.sync)))
        if config.trainer.compile:
            stack.enter_context(announcing_compilation(lambda: trainer.step + 1))
        with Watch(trainer, saver, deadline, stack.close) as watch, memory_advice(config, mesh):
            steps, before = _batches(trainer, cache), {}
            if start.unfinished_row is not None:
                metrics.record(validated(start.unfinished_row))
            elif trainer.step == 0 and config.validation.every:
                metrics.record(before := validated({"step": 0}))
            while trainer.step < config.trainer.steps:
                row, batches = _timed_step(trainer, cache, speedometer, steps)
                if row["step"] == 1 and "val_loss" in before:
                    row[INITIAL_LOSS] = before["val_loss"]
                row["skipped"] = int(skipped.note(row, batches))
                if _is_due(trainer.step, config.validation.every) or previews.are_due(trainer.step):
                    # Validation can take as long as many steps, and a stop cannot wait for that.
                    watch.settle(snapshot(row, unfinished=True))
                    row = validated(row)
                metrics.record(row)
                skipped.check(trainer.step)
                watch.settle(settled := snapshot(row))
                chosen = trainer.step in (config.trainer.steps, *config.checkpoint.milestones)
                if chosen or _is_due(trainer.step, config.checkpoint.every):
                    saver.save(settled)
            saver.wait()
    return watch.exit_code


def _batches(trainer: Trainer, cache: LatentCache) -> Iterator[list[Batch]]:
    config, mesh = trainer.config, trainer.mesh
    loader = Loader(
        cache,
        seed=config.run.seed,
        global_batch=config.trainer.global_batch,
        micro_batch=config.trainer.micro_batch,
        data_rank=mesh.data_rank,
        data_ranks=mesh.data_ranks,
    )
    return loader.steps(trainer.position)


def _validated(trainer: Trainer, cache: LatentCache, previews: Previews, row: Row) -> Row:
    """The row with its held-out loss, if that is due. Also makes the videos that are due."""
    step = trainer.step
    if _is_due(step, trainer.config.validation.every):
        with phase(f"Step {step}: computing the held-out loss"):
            loss = validation_loss(trainer, cache)
        if loss is not None and not math.isfinite(loss) and trainer.mesh.world.rank == 0:
            report_held_out(step, cache, trainer.config.validation.clips)
        row = row if loss is None else row | {"val_loss": loss}
    if previews.are_due(step):
        figures, seed = as_json(row), trainer.config.run.seed
        origin = origin_of_row(figures) if step else origin_of_start(seed, figures.get("val_loss"))
        with phase(f"Step {step}: sampling the validation videos"):
            previews.write(trainer, origin)
    return row


def _timed_step(
    trainer: Trainer, cache: LatentCache, speedometer: Speedometer, steps: Iterator[list[Batch]]
) -> tuple[Row, list[Batch]]:
    start = time.perf_counter()
    batches = next(steps)
    waited = time.perf_counter() - start
    speedometer.prepare(batches[0])
    with traced(trainer):
        start = time.perf_counter()
        # Before the step, so that a stop in the middle of a check loses nothing.
        guarded = check_gap(trainer, cache)
        if guarded:
            guarded["guard_seconds"] = time.perf_counter() - start
        row = train_step(trainer, batches) | guarded
        seconds = waited + time.perf_counter() - start
    costs = {
        "step_seconds": seconds,
        "data_seconds": waited,
        "memory_gb": peak_memory(trainer) / 1e9,
    }
    return row | speedometer.metrics(row, batches, seconds) | costs, batches


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _describe(trainer: Trainer, cache: LatentCache) -> None:
    config, mesh = trainer.config, trainer.mesh
    lengths = sorted({math.prod(config.model.token_grid(shape)) for shape in cache.shapes})
    logger.info(
        "Training %s parameters on clips of %s tokens, with %s attention, in %s on %s "
        "(%d data x %d context ranks).",
        f"{sum(p.numel() for p in trainer.model.parameters() if p.requires_grad):,}",
        " or ".join(f"{tokens:,}" for tokens in lengths),
        config.attention.kind,
        str(trainer.dtype).removeprefix("torch."),
        torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "the CPU",
        mesh.data_ranks,
        mesh.context.size,
    )
    if trainer.step < (frozen := config.frozen_steps):
        logger.info(
            "Steps up to %d are a frozen warm-up, in which only the predictors learn. That leaves "
            "%d steps that train the weights.",
            *(frozen, max(0, config.trainer.steps - frozen)),
        )
