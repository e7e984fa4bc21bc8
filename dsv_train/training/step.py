"""One optimiser step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dsv_train.data import Batch
from dsv_train.training.objective import draw, flow_loss
from dsv_train.training.optimizer import learning_rate, update_weights
from dsv_train.training.trainer import Trainer


def train_step(trainer: Trainer, batches: Sequence[Batch]) -> dict[str, float]:
    """Take a step on this rank's micro-batches, and return its metrics."""
    config, step = trainer.config, trainer.step + 1
    lr = learning_rate(config.optimizer, step, config.trainer.steps)
    trainer.attention.begin_step(step)

    loss = accumulate_gradients(trainer, batches)
    grad_norm = update_weights(trainer.optimizer, loss, lr, config.optimizer.max_grad_norm)
    if trainer.average is not None:
        trainer.average.update(step)

    # The step's work is all queued: only now does the host wait for the GPU.
    row = {"step": step, "loss": loss.item(), "grad_norm": grad_norm.item(), "lr": lr}
    trainer.step, trainer.position = step, trainer.position + config.trainer.global_batch
    return row | trainer.attention.end_step(sound=math.isfinite(row["loss"] + row["grad_norm"]))


def accumulate_gradients(trainer: Trainer, batches: Sequence[Batch]) -> Tensor:
    """Leave the gradient of the global batch's mean loss in the model, and return that loss."""
    config, world = trainer.config, trainer.mesh.world
    total = torch.zeros((), device=trainer.mesh.device)
    for batch in batches:
        grid = config.model.token_grid(batch.latents.shape[2:])
        first = batch.places.index(trainer.position) if trainer.position in batch.places else None
        layout = trainer.attention.prepare(grid, first)
        draws = [draw(config.objective, config.run.seed, place) for place in batch.places]
        losses = flow_loss(trainer.model, batch, draws, layout, trainer.dtype)
        loss = losses.sum() / config.trainer.global_batch
        # The ranks' losses add up to the whole, but FSDP takes the mean of their gradients.
        (loss * world.size).backward()
        total += loss.detach()
    return world.sum(total)
