"""Sampling with a trainer's model and attention, on its ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsv_train.configs.sample import SampleConfig
from dsv_train.evaluation.sampler import Flow, Text, denoise
from dsv_train.parallel.fsdp import reshard
from dsv_train.training.objective import drop_captions
from dsv_train.training.trainer import Trainer


@dataclass(frozen=True)
class Request:
    """One video."""

    name: str
    prompt: str
    text: Tensor  # [L, E]
    seed: int
    shape: tuple[int, ...]  # Of its latents: [C, T, H, W].


def sample_latents(
    trainer: Trainer,
    requests: Sequence[Request],
    config: SampleConfig,
    negative: Tensor | None = None,
    advance: Callable[[float], object] = lambda share: None,
) -> Iterator[tuple[Request, Tensor]]:
    """All ranks call this. Each request's latents [1, C, T, H, W] come out on one of them.

    negative: the embedding [L, E] that guidance leads away from; by default a dropped caption's.
    """
    mesh = trainer.mesh
    for first in range(0, len(requests), mesh.data_ranks):
        turn = requests[first : first + mesh.data_ranks]
        # Sharded weights need every rank in every pass, so spare ranks repeat the last request.
        request = turn[min(mesh.data_rank, len(turn) - 1)]
        latents = _sample(trainer, request, config, negative, advance)
        if mesh.data_rank < len(turn) and mesh.context.rank == 0:
            yield request, latents


def guided_flow(
    trainer: Trainer, request: Request, negative: Tensor | None, guidance: float
) -> Flow:
    """Also readies the blocks' attention for the request's size."""
    layout = trainer.attention.prepare(trainer.config.model.token_grid(request.shape[1:]))
    prompt = _text(request.text)
    dropped = Text(*drop_captions(*prompt, keep=torch.tensor([False])))
    away = dropped if negative is None else _text(negative)
    return Flow(trainer.model, layout, trainer.dtype, prompt, away, guidance)


def _sample(
    trainer: Trainer,
    request: Request,
    config: SampleConfig,
    negative: Tensor | None,
    advance: Callable[[float], object],
) -> Tensor:
    flow = guided_flow(trainer, request, negative, config.guidance)
    # Drawn whole and on the CPU, so that a seed means the same on any device and layout.
    noise = torch.randn(1, *request.shape, generator=torch.Generator().manual_seed(request.seed))
    tokens = flow.layout.to_tokens(noise.to(trainer.mesh.device))
    tokens = denoise(flow, tokens, config, config.shift or trainer.config.objective.shift, advance)
    reshard(trainer.model)
    return trainer.mesh.context.sum(flow.layout.to_latents(tokens, trainer.config.model.patch))


def _text(embedding: Tensor) -> Text:
    return Text(embedding[None].float(), torch.ones(1, len(embedding), dtype=torch.bool))
