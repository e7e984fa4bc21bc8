"""From noise to latents, with classifier-free guidance and diffusers' schedulers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.models.layout import TokenLayout

TRAINING_TIMESTEPS = 1000  # A scheduler's timestep, divided by this, is our time.


class Text(NamedTuple):
    embedding: Tensor  # [1, L, E]
    mask: Tensor  # Bool [1, L].


@dataclass(frozen=True)
class Flow:
    """A model's guided velocity, on this rank's tokens of one clip."""

    model: nn.Module
    layout: TokenLayout
    dtype: torch.dtype
    prompt: Text
    negative: Text
    guidance: float
    image_parts: dict[str, Tensor] = field(default_factory=dict)  # As in a batch, on the device.
    first_frame: tuple[Tensor, Tensor] | None = None  # As `give_first_frame` takes it.

    def __call__(self, tokens: Tensor, time: float) -> Tensor:
        wanted = self._velocity(tokens, time, self.prompt)
        if self.guidance == 1:
            return wanted
        # Two passes, not a batch of two, which would double the memory that a long clip needs.
        return self._velocity(tokens, time, self.negative).lerp(wanted, self.guidance)

    @torch.no_grad()
    def _velocity(self, tokens: Tensor, time: float, text: Text) -> Tensor:
        times, device = tokens.new_full((1,), time), tokens.device
        if self.first_frame is not None:
            tokens, times = give_first_frame(tokens, times, *self.first_frame)
        embedding, mask = (x.to(device) for x in text)
        enabled = self.dtype != torch.float32
        # Autocast's cache would hold a second copy of all weights, each of which is used once.
        with torch.autocast(device.type, self.dtype, enabled, cache_enabled=False):
            velocity = self.model(tokens, times, embedding, mask, self.layout, **self.image_parts)
        return velocity.float()


def denoise(
    flow: Callable[[Tensor, float], Tensor],
    tokens: Tensor,
    config: SampleConfig,
    shift: float,
    advance: Callable[[float], object] = lambda share: None,
) -> Tensor:
    """Follow the flow from noise. The schedulers act on each value alone, so any tokens will do.

    advance: is told the share of the work that each step was.
    """
    assert config.scheduler is not None and config.steps is not None
    scheduler = make_scheduler(config.scheduler, config.steps, shift)
    # Or it would look its place up by the first timestep, which rounding can give to several steps.
    scheduler.set_begin_index(0)
    for timestep in scheduler.timesteps:
        velocity = flow(tokens, float(timestep) / TRAINING_TIMESTEPS)
        tokens = scheduler.step(velocity, timestep, tokens).prev_sample
        advance(1 / len(scheduler.timesteps))
    return tokens


def make_scheduler(name: str, steps: int, shift: float) -> Any:
    """A new scheduler, ready for one video."""
    import diffusers

    if name in ("euler", "linear_quadratic"):
        is_even = name == "euler"
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift if is_even else 1.0)
        # Left to choose its own levels, this scheduler shifts the last ones twice.
        times = np.linspace(1, 0, steps, endpoint=False) if is_even else linear_quadratic(steps)
        scheduler.set_timesteps(sigmas=times.tolist())
        return scheduler
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    if name == "heun":
        scheduler = diffusers.FlowMatchHeunDiscreteScheduler(shift=shift)
    elif name == "unipc":
        scheduler = diffusers.UniPCMultistepScheduler(**flow)
    else:
        scheduler = diffusers.DPMSolverMultistepScheduler(**flow)
    scheduler.set_timesteps(steps)
    return scheduler


def linear_quadratic(steps: int) -> np.ndarray:
    """MovieGen's times: half of the steps are those of 1,000 even ones, and the rest speed up."""
    index = np.arange(steps)
    late = np.maximum(index - steps // 2, 0) / (steps - steps // 2)
    return 1 - index / TRAINING_TIMESTEPS - (1 - steps / TRAINING_TIMESTEPS) * late**2


def give_first_frame(
    tokens: Tensor, time: Tensor, clean: Tensor, is_clean: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens with the clean ones put in, and a timestep [B, S] that is 0 at those.

    tokens, clean: [B, S, values]. time: [B]. is_clean: bool [B, S].
    """
    return torch.where(is_clean[..., None], clean, tokens), time[:, None] * ~is_clean


def drop_captions(text: Tensor, mask: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """A dropped caption is one token of zeros. A pretrained model reads its empty prompt."""
    first = torch.arange(mask.shape[1], device=mask.device) == 0
    return text * keep[:, None, None], torch.where(keep[:, None], mask, first)
