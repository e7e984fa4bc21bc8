"""The loss on chosen clips, with the same noise and times whenever it is measured."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from dsv_train.data import Batch, LatentCache, validation_batches
from dsv_train.parallel.fsdp import reshard
from dsv_train.training.objective import fixed_draw, flow_inputs, flow_residuals
from dsv_train.training.trainer import Trainer

_TIMES_PER_CLIP = 2


class Passes(NamedTuple):
    loss: float  # The same on all ranks.
    total: int  # The number of passes on all ranks.
    residuals: list[Tensor]  # This rank's, scaled so that their squares sum to their loss.


def validation_loss(trainer: Trainer, cache: LatentCache) -> float | None:
    """Of the training weights, with attention as the last step had it. None without clips."""
    clips = list(validation_batches(cache, micro_batch=1, limit=trainer.config.validation.clips))
    return fixed_passes(trainer, clips, _TIMES_PER_CLIP).loss if clips else None


@torch.no_grad()
def fixed_passes(trainer: Trainer, clips: list[Batch], times_per_clip: int) -> Passes:
    """Over batches of one clip each, whose places count from 0."""
    config, mesh = trainer.config, trainer.mesh
    count = len(clips) * times_per_clip

    def run(clip: Batch, index: int) -> Tensor:
        fixed = fixed_draw(config.objective, index, count, config.model.times)
        layout = trainer.attention.prepare(config.model.token_grid(clip.latents.shape[2:]))
        # A few forward passes take less time than compiling the blocks again without gradients.
        with torch.compiler.set_stance("force_eager"):
            inputs = flow_inputs(clip, [fixed], layout)
            errors = flow_residuals(trainer.model, inputs, layout, trainer.dtype)
        return errors / (layout.total * errors.shape[2]) ** 0.5

    residuals = []
    for _, alike in groupby(clips, key=lambda clip: clip.latents.shape):
        cases = [
            (clip, clip.places[0] + turn * len(clips))
            for clip in alike
            for turn in range(times_per_clip)
        ]
        # Sharded weights need every rank in every pass, so spare ranks repeat the last case.
        for first in range(0, len(cases), mesh.data_ranks):
            mine = first + mesh.data_rank
            errors = run(*cases[min(mine, len(cases) - 1)])
            if mine < len(cases):
                residuals.append(errors)
    reshard(trainer.model)
    return Passes(mean_square(trainer, residuals, count), count, residuals)


def mean_square(trainer: Trainer, parts: list[Tensor], count: int) -> float:
    """Over `count` passes, of which each rank has some parts. The same on all ranks."""
    # In float64, because the loss guard takes the difference of two nearly equal results.
    zero = torch.zeros((), dtype=torch.float64, device=trainer.mesh.device)
    total = sum((x.square().sum(dtype=zero.dtype) for x in parts), zero)
    return trainer.mesh.world.from_first(trainer.mesh.world.sum(total).item()) / count
