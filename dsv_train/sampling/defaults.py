"""Fills in the `sample` keys that a command leaves out."""

import math
from dataclasses import asdict, replace
from typing import Any

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.configs.schema import Config
from dsv_train.configs.training_config import PIXEL_SHIFT
from dsv_train.models.families import family_of

# These say how to sample and not what, so they pass from a run to its samples and exports.
INHERITED = (
    *("negative_prompt", "steps", "guidance", "scheduler", "shift", "seed", "weights"),
    *("frames", "height", "width", "fps", "low_noise_guidance"),
)
_USUAL: dict[str, Any] = {
    "steps": 25,
    "guidance": 4.0,
    "scheduler": "euler",
    "seed": 0,
    "weights": "ema",
}


def inherited(config: SampleConfig) -> dict[str, Any]:
    """Those of the inherited keys that are set."""
    return {key: x for key, x in asdict(config).items() if key in INHERITED and x is not None}


def with_defaults(
    asked: SampleConfig, trained: Config, data: dict[str, Any] | None = None
) -> SampleConfig:
    """Each key as the command gives it, or else the run, the model's family or the training data.

    data: the description of the training data, as a cache or a checkpoint has it.
    """
    keys: dict[str, Any] = _USUAL | {"shift": trained.objective.shift or PIXEL_SHIFT}
    given = inherited(trained.sample) | inherited(asked)
    if data is not None:
        frames, height, width = max(data["buckets"], key=math.prod)
        keys |= {"frames": frames, "height": height, "width": width, "fps": data["fps"]}
        if (model := trained.model).pretrained:
            pixels = given.get("height", height) * given.get("width", width)
            keys |= family_of(model.kind).sampling(model, bool(data.get("first_frame")), pixels)
    if "guidance" in given:
        keys.pop("low_noise_guidance", None)  # As in diffusers, it then serves both experts.
    return replace(asked, **keys | given)


def describe(config: SampleConfig) -> str:
    """For the log."""
    negative, low = config.negative_prompt, config.low_noise_guidance
    return (
        f"sample.scheduler={config.scheduler}, sample.steps={config.steps}, "
        f"sample.guidance={config.guidance:g}, sample.shift={config.shift:g}, "
        + ("" if low is None else f"sample.low_noise_guidance={low:g}, ")
        + f"sample.seed={config.seed} and "
        + ("no negative prompt" if negative is None else f"sample.negative_prompt={negative!r}")
    )
