"""Sampling with a trainer's model and attention, on its ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.parallel.fsdp import reshard
from dsv_train.sampling.defaults import with_defaults
from dsv_train.sampling.sampler import Flow, Text, denoise, drop_captions

if TYPE_CHECKING:
    from dsv_train.training.trainer import Runner


CLEAN_FRAME = "clean_frame"  # An image part [C, 1, H, W] that replaces the first latent frame.


@dataclass(frozen=True)
class Request:
    """One video."""

    name: str
    prompt: str
    text: Tensor  # [L, E]
    seed: int
    shape: tuple[int, ...]  # Of its latents: [C, T, H, W].
    image_parts: dict[str, Tensor] = field(default_factory=dict)  # For image-to-video.


def sample_latents(
    runner: Runner,
    requests: Sequence[Request],
    config: SampleConfig,
    negative: Tensor | None = None,
    advance: Callable[[float], object] = lambda share: None,
    other: Runner | None = None,
) -> Iterator[tuple[Request, Tensor]]:
    """All ranks call this. Each request's latents [1, C, T, H, W] come out on one of them.

    negative: the embedding [L, E] that guidance leads away from; by default a dropped caption's.
    other: the pipeline's other expert, if it has two.
    """
    mesh, config = runner.mesh, with_defaults(config, runner.config)
    for first in range(0, len(requests), mesh.data_ranks):
        turn = requests[first : first + mesh.data_ranks]
        # Sharded weights need every rank in every pass, so spare ranks repeat the last request.
        request = turn[min(mesh.data_rank, len(turn) - 1)]
        latents = _sample(
            [runner, other] if other else [runner], request, config, negative, advance
        )
        if mesh.data_rank < len(turn) and mesh.context.rank == 0:
            yield request, latents


def guided_flow(runner: Runner, request: Request, negative: Tensor | None, guidance: float) -> Flow:
    """Also readies the blocks' attention for the request's size."""
    layout = runner.attention.prepare(runner.config.model.token_grid(request.shape[1:]))
    prompt = _text(request.text)
    dropped = Text(*drop_captions(*prompt, keep=torch.tensor([False])))
    away = dropped if negative is None else _text(negative)
    parts = {
        kind: x[None].float().to(runner.mesh.device) for kind, x in request.image_parts.items()
    }
    first_frame = None
    if (frame := parts.pop(CLEAN_FRAME, None)) is not None:
        first_frame = layout.to_tokens(frame.expand(1, *request.shape)), layout.positions.T[:1] == 0
    return Flow(runner.model, layout, runner.dtype, prompt, away, guidance, parts, first_frame)


def _sample(
    runners: list[Runner],
    request: Request,
    config: SampleConfig,
    negative: Tensor | None,
    advance: Callable[[float], object],
) -> Tensor:
    assert config.guidance is not None and config.shift is not None
    flows = {}  # By the least timestep that each expert serves.
    for runner in runners:
        model, low = runner.config.model, config.low_noise_guidance
        guidance = low if model.expert == "low_noise" and low is not None else config.guidance
        flow = flows[model.times[0]] = guided_flow(runner, request, negative, guidance)

    def velocity(tokens: Tensor, time: float) -> Tensor:
        return flows[max(least for least in flows if least <= time)](tokens, time)

    # Drawn whole and on the CPU, so that a seed means the same on any device and layout.
    noise = torch.randn(1, *request.shape, generator=torch.Generator().manual_seed(request.seed))
    tokens = flow.layout.to_tokens(noise.to(runner.mesh.device))
    tokens = denoise(velocity, tokens, config, config.shift, advance)
    if flow.first_frame is not None:
        clean, is_clean = flow.first_frame
        tokens = torch.where(is_clean[..., None], clean, tokens)
    for runner in runners:
        reshard(runner.model)
    return runner.mesh.context.sum(flow.layout.to_latents(tokens, model.patch))


def _text(embedding: Tensor) -> Text:
    return Text(embedding[None].float(), torch.ones(1, len(embedding), dtype=torch.bool))
