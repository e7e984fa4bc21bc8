"""When a block is dense and when it is sparse (DSV section 4.2). Pure functions of numbers."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import HARM_DENSITIES, KNEES, PROFILE_DENSITIES

# Hysteresis: it takes more to change a block's stage than to keep it.
_RELEASE_LOSS_RATIO = 1.5
_ENTRY_DENSITY_RATIO = 0.95
_NEWEST_WEIGHT = 0.25  # In the moving averages.
_HARM_DECAY = 0.1  # Harms are noisier, so they are remembered for longer.


@dataclass(frozen=True)
class BlockState:
    sparse: bool
    predictor_loss: float | None  # None until the block has been observed.
    profiles: np.ndarray  # [H, knots]
    harms: np.ndarray  # [H, knees, J]: a decaying sum, on one scale in all blocks.

    @staticmethod
    def unobserved(heads: int) -> "BlockState":
        harms = np.zeros((heads, len(KNEES), len(HARM_DENSITIES)))
        return BlockState(False, None, np.tile(PROFILE_DENSITIES, (heads, 1)), harms)


class DensityLimit(NamedTuple):
    """The mean density above which a block is better off dense, and why."""

    density: float
    cause: str
    timed: bool = False  # On a GPU, so that the planner's rates can be set beside it.


NO_LIMIT = DensityLimit(math.inf, "")


class Hindrance(NamedTuple):
    """Why a block is dense. The kind stays the same while the figures in the text move."""

    kind: str
    text: str


def absorb(
    state: BlockState, loss: float, profiles: np.ndarray, harms: np.ndarray, weight: float = 1
) -> BlockState:
    """Add an observation to the moving averages. A weight under 1 makes it count for less."""
    state = replace(state, harms=(1 - _HARM_DECAY * weight) * state.harms + weight * harms)
    if state.predictor_loss is None:
        return replace(state, predictor_loss=loss, profiles=profiles)
    newest = _NEWEST_WEIGHT * weight
    return replace(
        state,
        predictor_loss=state.predictor_loss + newest * (loss - state.predictor_loss),
        profiles=state.profiles + newest * (profiles - state.profiles),
    )


def in_warm_up(config: AttentionConfig, step: int) -> bool:
    """Predictors get a first step even without a warm-up, since they must be measured."""
    return step <= max(1, config.warmup_steps)


def is_observed(config: AttentionConfig, step: int) -> bool:
    """Whether the predictors and the profiler see this step, counted from 1."""
    return in_warm_up(config, step) or step % config.observe_every == 0


def hindrance(
    config: AttentionConfig, step: int, state: BlockState, density: float, limit: DensityLimit
) -> Hindrance | None:
    """What keeps the block from being sparse in this step, if anything does."""
    if step <= config.warmup_steps:
        return Hindrance(
            "warm-up", f"the run is warming up (attention.warmup_steps={config.warmup_steps})"
        )
    if config.kind == "dsv" and state.predictor_loss is None:
        return Hindrance("warm-up", "the predictor has not been measured yet")
    settled = state.sparse or config.density is not None
    bar = limit.density * (1 if settled else _ENTRY_DENSITY_RATIO)
    if density > bar:
        return Hindrance(
            "density",
            f"the budget is {100 * density:.3g}% of the keys, above the limit of {100 * bar:.3g}%: "
            f"{limit.cause} (attention.dispatch=always overrules this)",
        )
    bar = config.threshold * (_RELEASE_LOSS_RATIO if state.sparse else 1)
    if config.kind == "dsv" and not (state.predictor_loss or 0) < bar:
        return Hindrance(
            "predictor",
            f"the predictor loss is {state.predictor_loss:.3g}, not under {bar:.3g} "
            f"(attention.threshold={config.threshold})",
        )
    return None
