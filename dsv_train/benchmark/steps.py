"""Whole training steps of the real trainer, on random latents."""

import gc
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch

from dsv_train.benchmark.results import Result
from dsv_train.configs.schema import Config
from dsv_train.data import Batch
from dsv_train.parallel.mesh import Mesh
from dsv_train.sparsity.budgets import PROFILE_DENSITIES
from dsv_train.sparsity.config import AttentionConfig
from dsv_train.training.step import train_step
from dsv_train.training.trainer import Trainer, build_trainer

_TEXT_TOKENS = 128
_SECONDS_OF_STEPS = 1.0


@dataclass(frozen=True)
class _RandomData:
    """Sized like Wan's VAE and T5-XXL."""

    shapes: tuple[tuple[int, int, int], ...]
    latent_channels: int = 16
    text_dim: int = 4096

    def batch(self, device: torch.device) -> Batch:
        latents = torch.randn(1, self.latent_channels, *self.shapes[0], device=device)
        text = torch.randn(1, _TEXT_TOKENS, self.text_dim, device=device)
        mask = torch.ones(1, _TEXT_TOKENS, dtype=torch.bool, device=device)
        return Batch(latents, text, mask, [0], ["random"])


def time_steps(config: Config, part: str, tokens: int, device: torch.device) -> Iterator[Result]:
    """A dense step, then one for each density. The part "auto" lets the dispatcher decide."""
    dense_ms, _, dense_gb, _ = _time_step(config, AttentionConfig(kind="dense"), tokens, device)
    for density in config.bench.densities:
        attention = replace(
            config.attention,
            kind="window" if config.attention.kind == "window" else "dsv",
            density=density,
            dispatch="auto" if part == "auto" else "always",
            warmup_steps=0,
            threshold=1e9,
        )
        yield Result(part, tokens, density, "dense", dense_ms, 1.0, memory_gb=dense_gb)
        ms, kept, gb, observing = _time_step(config, attention, tokens, device)
        yield Result(part, tokens, density, attention.kind, ms, kept, None, gb, observing)


def _time_step(
    config: Config, attention: AttentionConfig, tokens: int, device: torch.device
) -> tuple[float, float, float | None, float]:
    """Mean milliseconds, share of keys, peak GB, and the milliseconds of it spent observing."""
    gc.collect()
    trainer, batch = _build(replace(config, attention=attention), tokens, device)
    every = attention.observe_every

    def step(number: int) -> tuple[float, dict[str, float]]:
        trainer.step, trainer.position = number - 1, 0
        _wait(device)
        start = time.perf_counter()
        row = train_step(trainer, [batch])
        _wait(device)
        return 1000 * (time.perf_counter() - start), row

    def typical(number: int) -> float:
        times: list[float] = []
        while sum(times) < 1000 * _SECONDS_OF_STEPS:
            times.append(step(number)[0])
        return median(times)

    _, row = step(2 * every)  # Compiles.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    plain = typical(2 * every + 1)
    observing = (typical(2 * every) - plain) / every if attention.kind == "dsv" else 0.0
    peak = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None
    return plain + observing, 1 - row["sparsity"], peak, observing


def _build(config: Config, tokens: int, device: torch.device) -> tuple[Trainer, Batch]:
    grid = grid_of(tokens)
    model = replace(
        config.model,
        blocks=min(config.bench.blocks or config.model.blocks, config.model.blocks),
        max_positions=max(config.model.max_positions, *grid),
    )
    one_clip = replace(config.trainer, global_batch=1, micro_batch=1, steps=10**9)
    t, h, w = (count * size for count, size in zip(grid, model.patch, strict=True))
    data = _RandomData(((t, h, w),))
    trainer = build_trainer(replace(config, model=model, trainer=one_clip), Mesh(device), data)

    # A new model is full of zeros, on which a GPU draws less power and so runs faster.
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            if parameter.ndim == 2 and not parameter.any():
                parameter.normal_(std=0.2 * parameter.shape[1] ** -0.5)
    # As if the predictors had been observed, to spare a dense step.
    profiles = np.tile(PROFILE_DENSITIES, (model.blocks, model.heads, 1))
    trainer.attention.stages.absorb([0.0] * model.blocks, profiles, tokens)
    return trainer, data.batch(device)


def grid_of(tokens: int) -> tuple[int, int, int]:
    """The grid of exactly this many tokens that is nearest to a cube."""

    def factor(number: int, root: int) -> int:
        start = round(math.pow(number, 1 / root))
        return next(n for n in range(start, 0, -1) if number % n == 0)

    t = factor(tokens, 3)
    h = factor(tokens // t, 2)
    return t, h, tokens // t // h


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
