"""One optimiser step."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dsv_train.data import Batch
from dsv_train.models.layout import TokenLayout
from dsv_train.parallel.fsdp import reshard
from dsv_train.training.objective import Inputs, draw, flow_errors, flow_inputs
from dsv_train.training.optimizer import learning_rate, update_weights
from dsv_train.training.trainer import Trainer


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python would take a step's many objects for long-lived ones.

    Every few dozen steps it would then walk all that it has, which stalls every rank.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def train_step(trainer: Trainer, batches: Sequence[Batch]) -> dict[str, float]:
    """Take a step on this rank's micro-batches, and return its metrics."""
    config, step = trainer.config, trainer.step + 1
    frozen = config.frozen_steps
    trainer.attention.begin_step(step)

    if step <= frozen:
        loss = _show_first_clip(trainer, batches[0])
        lr, grad_norm = 0.0, torch.zeros(())
        # No weight changes, but the optimiser's hook blocks the predictors' update in a shutdown.
        trainer.optimizer.step()
    else:
        lr = learning_rate(config.optimizer, step - frozen, config.trainer.steps - frozen)
        loss = accumulate_gradients(trainer, batches)
        grad_norm = update_weights(trainer.optimizer, loss, lr, config.optimizer.max_grad_norm)
        if trainer.average is not None:
            trainer.average.update(step - frozen)

    row = {"step": step, "loss": loss.item(), "grad_norm": grad_norm.item(), "lr": lr}
    trainer.step, trainer.position = step, trainer.position + config.trainer.global_batch
    return row | trainer.attention.end_step(finite=math.isfinite(row["loss"] + row["grad_norm"]))


def accumulate_gradients(trainer: Trainer, batches: Sequence[Batch]) -> Tensor:
    """Leave the gradient of the global batch's mean loss in the model, and return that loss."""
    total = torch.zeros((), device=trainer.mesh.device)
    for batch in batches:
        total += _add_gradients(trainer, *_prepare(trainer, batch))
    return trainer.mesh.world.sum(total)


def _add_gradients(trainer: Trainer, inputs: Inputs, layout: TokenLayout) -> Tensor:
    def loss_of(inputs: Inputs) -> Tensor:
        errors = flow_errors(trainer.model, inputs, layout, trainer.dtype)
        return errors.sum() / trainer.config.trainer.global_batch

    if trainer.graphs is not None and trainer.graphs.can_run:
        return trainer.graphs.accumulate(loss_of, inputs, layout)
    loss = loss_of(inputs)
    # The ranks' losses add up to the whole, but FSDP takes the mean of their gradients.
    (loss * trainer.mesh.world.size).backward()
    return loss.detach()


@torch.no_grad()
def _show_first_clip(trainer: Trainer, batch: Batch) -> Tensor:
    """Returns the loss of the step's first clip, which is the only one that predictors see.

    Sharded weights need every rank in the pass, so each runs its first micro-batch.
    """
    losses = flow_errors(trainer.model, *_prepare(trainer, batch), trainer.dtype)
    reshard(trainer.model)
    mine = batch.places[0] == trainer.position
    return trainer.mesh.world.sum(losses[0] if mine else torch.zeros_like(losses[0]))


def _prepare(trainer: Trainer, batch: Batch) -> tuple[Inputs, TokenLayout]:
    config = trainer.config
    grid = config.model.token_grid(batch.latents.shape[2:])
    first = batch.places.index(trainer.position) if trainer.position in batch.places else None
    layout = trainer.attention.prepare(grid, first)
    times = config.model.times
    draws = [draw(config.objective, config.run.seed, place, times) for place in batch.places]
    return flow_inputs(batch, draws, layout), layout
