"""Small trainers on random latents, for tests that need no cache."""

from dataclasses import dataclass

import torch

from dsv_train.configs.load import load_config
from dsv_train.data import Batch
from dsv_train.parallel.fsdp import fill, whole
from dsv_train.parallel.mesh import build_mesh
from dsv_train.training.checkpoint import open_checkpoint
from dsv_train.training.checkpoint.loading import restore
from dsv_train.training.step import train_step
from dsv_train.training.trainer import build_trainer

SMALL = [
    "model.blocks=2",
    "model.heads=3",
    "model.head_size=32",
    "model.mlp_size=32",
    "model.patch=[1,1,1]",
    "model.positions=rope",
    "objective.shift=1",
    "optimizer.warmup_steps=0",
    "trainer.precision=fp32",
    "wandb.mode=disabled",
]
SPARSE_FROM_STEP_2 = [
    "attention.warmup_steps=1",
    "attention.threshold=100",
    "attention.dispatch=always",
]


@dataclass(frozen=True)
class RandomData:
    shapes: tuple = ((5, 9, 10),)  # 450 tokens: the last group and the last tile are partial.
    latent_channels: int = 4
    text_dim: int = 8

    def batches(self, trainer):
        """This rank's micro-batches of the next step. The steps take the shapes in turn."""
        config, mesh = trainer.config.trainer, trainer.mesh
        share = config.global_batch // mesh.data_ranks
        first = trainer.position + mesh.data_rank * share
        shape = self.shapes[trainer.step % len(self.shapes)]
        places = torch.arange(first, first + share).split(config.micro_batch)
        return [self.batch(some.tolist(), shape) for some in places]

    def batch(self, places, shape):
        latents, text, mask = [], [], []
        for place in places:
            generator = torch.Generator().manual_seed(place)
            latents.append(torch.randn(self.latent_channels, *shape, generator=generator))
            text.append(torch.randn(4, self.text_dim, generator=generator))
            mask.append(torch.arange(4) <= place % 4)
        names = [f"clip_{place}" for place in places]
        return Batch(torch.stack(latents), torch.stack(text), torch.stack(mask), places, names)


DATA = RandomData()


def small_trainer(*overrides, data=DATA, device="cpu"):
    """Its weights are all random: a new model's zeros would hide most faults."""
    config = load_config([*SMALL, *overrides])
    trainer = build_trainer(config, build_mesh(config.parallel, torch.device(device)), data)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in trainer.model.named_parameters():
        value = torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5
        fill(parameter, (value + 1.5 * name.endswith("gain")).to(device))
    return trainer


def take_steps(trainer, count, data=DATA):
    return [train_step(trainer, data.batches(trainer)) for _ in range(count)]


def weights_of(trainer):
    return {name: whole(p).detach().cpu().clone() for name, p in trainer.model.named_parameters()}


def gradients_of(trainer):
    return {name: whole(p.grad).cpu().clone() for name, p in trainer.model.named_parameters()}


def load_checkpoint(trainer, path):
    restore(trainer, open_checkpoint(path))
