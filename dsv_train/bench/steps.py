"""Whole training and sampling steps of the real trainer, on random latents."""

import gc
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch

from dsv_train.bench.kernel_timing import time_call
from dsv_train.bench.results import PLAIN, Result
from dsv_train.configs.schema import Config
from dsv_train.configs.training_config import TrainerConfig
from dsv_train.data import Batch
from dsv_train.errors import UserError
from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.parallel_config import ParallelConfig
from dsv_train.sampling.generate import Request, guided_flow
from dsv_train.simulation.memory import describe_modes, recompute_modes
from dsv_train.simulation.scenario import Clips, Scenario
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import PROFILE_DENSITIES
from dsv_train.training.step import train_step
from dsv_train.training.trainer import Trainer, build_trainer, peak_memory

_SECONDS_OF_STEPS = 1.0
_CLOSE_RACE = 10
_DENSE = AttentionConfig(kind="dense")


@dataclass(frozen=True)
class RandomData:
    """Sized like a 16-channel video VAE and T5-XXL."""

    shapes: tuple[tuple[int, int, int], ...]
    latent_channels: int = 16
    text_dim: int = 4096
    text_tokens: int = 128

    def batch(self, device: torch.device) -> Batch:
        latents = torch.randn(1, self.latent_channels, *self.shapes[0], device=device)
        text = torch.randn(1, self.text_tokens, self.text_dim, device=device)
        mask = torch.ones(1, self.text_tokens, dtype=torch.bool, device=device)
        return Batch(latents, text, mask, [0], ["random"])


class Stepper:
    """A compiled, warmed-up trainer whose steps can be timed, observed or not."""

    def __init__(self, config: Config, tokens: int, device: torch.device) -> None:
        gc.collect()
        self.trainer, self.batch = _build(config, tokens, device)
        self.recompute = describe_modes(self.trainer.recompute)
        self.kept, attention = 1.0, self.trainer.attention
        self.observes = attention.observer is not None and not attention.stages.futile
        self.milliseconds(observed=True)
        if self.trainer.graphs is not None:
            self.milliseconds(observed=False)  # Records the graph.

    def milliseconds(self, observed: bool) -> float:
        trainer = self.trainer
        trainer.step, trainer.position = 2 * trainer.config.attention.observe_every - observed, 0
        _wait(trainer.mesh.device)
        start = time.perf_counter()
        self.kept = 1 - whole_step(trainer, self.batch)["sparsity"]
        _wait(trainer.mesh.device)
        return 1000 * (time.perf_counter() - start)


def whole_step(trainer: Trainer, batch: Batch) -> dict[str, float]:
    """A step that must not skip its update, since it would then seem faster than it is."""
    row = train_step(trainer, [batch])
    if not math.isfinite(row["loss"] + row["grad_norm"]):
        raise UserError(
            f"A timed step has a loss of {row['loss']} and a gradient norm of {row['grad_norm']}, "
            "so its time would mean nothing. Try another trainer.precision, a lower "
            "optimizer.lr or trainer.compile=false."
        )
    return row


def time_steps(config: Config, tokens: int, device: torch.device) -> Iterator[Result]:
    """Dense, then always sparse at each density. One at a time, so that each has all the memory."""

    def alone(attention: AttentionConfig, density: float, trainer: TrainerConfig) -> Result:
        stepper = Stepper(replace(config, attention=attention, trainer=trainer), tokens, device)
        peak_memory(stepper.trainer)
        (result,) = time_in_turns([stepper], "step", tokens, density)
        peak = peak_memory(stepper.trainer) / 1e9 if device.type == "cuda" else None
        return replace(result, memory_gb=peak, recompute=stepper.recompute)

    dense = [alone(_DENSE, 1, config.trainer)]
    if (plain := plain_trainer(config.trainer)) != config.trainer:
        dense.insert(0, replace(alone(_DENSE, 1, plain), name=PLAIN))
    for density in config.bench.densities:
        yield from (replace(result, density=density) for result in dense)
        yield alone(past_warmup(config.attention, density, "always"), density, config.trainer)


def plain_trainer(config: TrainerConfig) -> TrainerConfig:
    """Without the speed-ups that dense attention can have too: fp8, and less recomputation."""
    precision = "bf16" if config.precision == "fp8" else config.precision
    recompute = "keep_attention" if config.recompute == "auto" else config.recompute
    return replace(config, precision=precision, recompute=recompute)


def stand_in_modes(config: Config, tokens: int, blocks: int) -> list[str] | None:
    """What a few blocks recompute, if they have only their share of the whole model's memory.

    That model is on the cluster of the `plan` section. None if the trainer can choose for itself.
    """
    if config.trainer.recompute != "auto" or blocks == config.model.blocks:
        return None
    gpus = max(config.plan.gpus, config.parallel.context, config.parallel.replicas)
    one_clip = replace(config.trainer, global_batch=gpus, micro_batch=1)
    # Always for sparse attention, so that a dense step recomputes the same.
    whole = replace(config, trainer=one_clip, attention=AttentionConfig())
    modes = recompute_modes(Scenario(whole, Clips(tokens), gpus))
    # Each stands for a run of blocks, of which the first recomputes the most.
    return [modes[block * len(modes) // blocks] for block in range(blocks)]


def time_dispatch(config: Config, tokens: int, device: torch.device) -> Iterator[Result]:
    """Dense against the dispatcher's choice. They may be close, so their steps take turns."""
    dense = Stepper(replace(config, attention=_DENSE), tokens, device)
    for density in config.bench.densities:
        auto = replace(config, attention=past_warmup(config.attention, density, "auto"))
        yield from time_in_turns([dense, Stepper(auto, tokens, device)], "auto", tokens, density)


def time_sampling(config: Config, tokens: int, device: torch.device) -> Iterator[Result]:
    """One pass of the sampler. A guided step is two."""

    def alone(attention: AttentionConfig, density: float) -> Result:
        gc.collect()
        passes = replace(config.trainer, recompute="none", offload_activations=False, ema_decay=0)
        trainer, batch = _build(
            replace(config, attention=attention, trainer=passes), tokens, device
        )
        trainer.attention.stages.advance(1)
        request = Request("", "", batch.text[0].cpu(), 0, batch.latents.shape[1:])
        flow = guided_flow(trainer, request, None, guidance=1)
        noise = flow.layout.to_tokens(batch.latents)
        kept = trainer.attention.stages.mean_density(tokens)
        milliseconds = time_call(lambda: flow(noise, 0.5), device)
        return Result("sample", tokens, density, attention.kind, milliseconds, kept, milliseconds)

    dense = alone(_DENSE, 1)
    for density in config.bench.densities:
        yield replace(dense, density=density)
        yield alone(past_warmup(config.attention, density, "always"), density)


def past_warmup(attention: AttentionConfig, density: float, dispatch: str) -> AttentionConfig:
    """Ready to be sparse at this density from the first step."""
    kind = "dsv" if attention.kind == "dense" else attention.kind
    return replace(
        attention, kind=kind, density=density, dispatch=dispatch, warmup_steps=0, threshold=1e9
    )


def time_in_turns(
    steppers: list[Stepper], part: str, tokens: int, density: float
) -> Iterator[Result]:
    """The median step, plus its share of what the occasional observed step adds."""
    times: dict[tuple[Stepper, bool], list[float]] = {(each, False): [] for each in steppers}
    times |= {(each, True): [] for each in steppers if each.observes}
    # Telling close times apart on a noisy host takes more steps.
    seconds = _SECONDS_OF_STEPS * (len(times) if len(steppers) == 1 else _CLOSE_RACE)
    while sum(map(sum, times.values())) < 1000 * seconds:
        for (stepper, observed), seen in times.items():
            seen.append(stepper.milliseconds(observed))
    for stepper in steppers:
        attention = stepper.trainer.config.attention
        plain = median(times[stepper, False])
        added = max(0.0, median(times.get((stepper, True), [plain])) - plain)
        added /= attention.observe_every
        yield Result(
            part, tokens, density, attention.kind, plain + added, stepper.kept, observing_ms=added
        )


def _build(config: Config, tokens: int, device: torch.device) -> tuple[Trainer, Batch]:
    grid = grid_of(tokens)
    model = replace(
        config.model,
        blocks=min(config.bench.blocks or config.model.blocks, config.model.blocks),
        max_positions=max(config.model.max_positions, *grid),
    )
    one_clip = replace(config.trainer, global_batch=1, micro_batch=1, steps=10**9)
    t, h, w = (count * size for count, size in zip(grid, model.patch, strict=True))
    data = RandomData(((t, h, w),))
    modes = stand_in_modes(config, tokens, model.blocks)
    config = replace(config, model=model, trainer=one_clip, parallel=ParallelConfig())
    trainer = build_trainer(config, Mesh(device), data, modes)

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
