"""Settles the keys whose values depend on the checkpoint or the data that a run starts with."""

import logging
from dataclasses import replace

from dsv_train.configs.schema import Config
from dsv_train.configs.training_config import LATENT_SHIFT, PIXEL_SHIFT
from dsv_train.data import LatentCache
from dsv_train.errors import UserError
from dsv_train.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def follow_checkpoint(config: Config, continued: Checkpoint | None) -> Config:
    """continued: the checkpoint whose steps the run goes on counting, if there is one."""
    if continued is not None and config.objective.shift is None:
        objective = replace(config.objective, shift=continued.config.objective.shift)
        config = replace(config, objective=objective)
    if config.trainer.frozen_warmup and config.attention.kind != "dsv":
        # Frozen steps that are over still offset the learning-rate schedule.
        before = 0 if continued is None else continued.config.frozen_steps
        if continued is not None and before and max(before, config.frozen_steps) < continued.step:
            return config
        logger.info(
            "attention=%s has no predictors to warm up, so no step is frozen.",
            config.attention.kind,
        )
        config = replace(config, trainer=replace(config.trainer, frozen_warmup=False))
    return config


def follow_cache(config: Config, cache: LatentCache) -> Config:
    if config.objective.shift is not None:
        return config
    has_pixels = cache.description["codec"]["kind"] == "pixels"
    shift, data = (PIXEL_SHIFT, "pixels") if has_pixels else (LATENT_SHIFT, "a VAE's latents")
    logger.info("Using objective.shift=%g, the default for %s.", shift, data)
    return replace(config, objective=replace(config.objective, shift=shift))


def check_lora_trains(config: Config, starts_trained: bool) -> None:
    steps, rank = config.trainer.steps, config.model.lora_rank
    if config.model.lora_layers and not rank:
        raise UserError(
            "model.lora_layers chooses the layers of a LoRA, and model.lora_rank=0 trains all "
            "weights. Set a rank, as in model.lora_rank=32, or leave the layers out."
        )
    if rank and steps <= config.frozen_steps and not starts_trained:
        raise UserError(
            f"model.lora_rank={rank} asks for a LoRA, but no weight would be trained: all "
            f"trainer.steps={steps} are in the frozen warm-up of attention.warmup_steps="
            f"{config.frozen_steps}. Set trainer.steps={config.frozen_steps + steps} for {steps} "
            "steps of training, or model.lora_rank=0 to train the predictors alone."
        )
