"""Sample videos during training, from the user's prompts or from held-out captions."""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache as remembered
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.configs.schema import Config
from dsv_train.data import DataConfig, LatentCache
from dsv_train.data.cache.shards import digest
from dsv_train.errors import UserError
from dsv_train.peers import Peers
from dsv_train.sampling.conditions import Encoders, check_image, read_prompts
from dsv_train.sampling.defaults import describe, with_defaults
from dsv_train.sampling.generate import Request, sample_latents
from dsv_train.sampling.sample_folder import add_video
from dsv_train.training.experts import pretrained_other
from dsv_train.training.run.faults import memory_advice
from dsv_train.training.run.phases import phase
from dsv_train.training.trainer import Trainer

logger = logging.getLogger(__name__)

_USUAL_VIDEOS = 2
_NO_VIDEOS = "validation.videos=0: memory ran out in a validation video, so this should be enough"


@dataclass(frozen=True)
class Previews:
    config: SampleConfig  # With its defaults filled in.
    own: list[Request] = field(default_factory=list)  # Of the user's prompts.
    negative: Tensor | None = None  # The negative prompt's embedding. None: a dropped caption.


class _Run(NamedTuple):
    path: Path
    config: Config
    data: dict[str, Any]


def own_prompts(config: Config) -> list[tuple[str, str | None]]:
    """The user's prompts for the validation videos, each with the path of its first frame."""
    sample, validation = config.sample, config.validation
    given = sample.prompt is not None or sample.prompts or sample.image or validation.images
    if not (validation.makes_videos and given):
        return []
    prompts = read_prompts(sample, config.data.encoding)
    images: Sequence[str | None] = validation.images or [sample.image] * len(prompts)
    if len(images) != len(prompts):
        raise UserError(
            f"validation.images has {len(images)} first frames for {len(prompts)} prompts. Give "
            "one for each prompt, or one for all as sample.image=FILE."
        )
    for image in validation.images:
        if not Path(image).expanduser().is_file():
            raise UserError(f"validation.images holds {image}, which is not a file. Name an image.")
    return list(zip(prompts, images, strict=True))[: validation.videos]


def plan_previews(
    config: Config, cache: LatentCache, device: torch.device, peers: Peers
) -> Previews:
    """Call it before the model is built, since the text encoder may be as large."""
    sample = with_defaults(config.sample, config, cache.description)
    if not config.validation.makes_videos:
        return Previews(sample)
    logger.info("Validation videos use %s.", describe(sample))
    with phase("Encoding the prompts of the validation videos"):
        previews = peers.first(lambda: _encode(config, cache, sample, device))
    if device.type == "cuda":
        gc.collect()  # So that the encoders leave the GPU before the model comes.
        torch.cuda.empty_cache()
    return previews


def _encode(
    config: Config, cache: LatentCache, sample: SampleConfig, device: torch.device
) -> Previews:
    run, wanted = _Run(Path(config.run.dir), config, cache.description), own_prompts(config)
    if not wanted and sample.negative_prompt is None:
        return Previews(sample)
    for _, image in wanted:
        check_image(replace(sample, image=image), run)
    encoders, bucket = Encoders(DataConfig(), run, device), _bucket(cache, sample)
    try:
        texts, negative = encoders.embed([prompt for prompt, _ in wanted], sample.negative_prompt)
        if any(image for _, image in wanted):
            encoders.codec()
    except UserError as error:
        # A cache is enough to train, so a machine without the encoders still can.
        logger.warning(
            "Validation videos will have no negative prompt, and use held-out captions. %s", error
        )
        return Previews(sample)
    own, shape = [], (cache.latent_channels, *cache.shapes[bucket])
    for n, (prompt, image) in enumerate(wanted):
        parts = encoders.image_parts(replace(sample, image=image, **cache.sizes[bucket]._asdict()))
        parts, seed = {kind: x.cpu() for kind, x in parts.items()}, (sample.seed or 0) + n
        own.append(Request(f"{n}.mp4", prompt, texts[prompt].cpu(), seed, shape, parts))
    return Previews(sample, own, negative)


def _bucket(cache: LatentCache, sample: SampleConfig) -> int:
    """The one of the `sample` section's size, or else the largest."""
    asked, sizes = (sample.frames, sample.height, sample.width), cache.sizes
    return max(range(len(sizes)), key=lambda n: (sizes[n] == asked, math.prod(cache.shapes[n])))


def previews_are_due(trainer: Trainer) -> bool:
    validation = trainer.config.validation
    chosen = trainer.step % validation.videos_every == 0
    return validation.makes_videos and (chosen or trainer.step == trainer.config.trainer.steps)


def write_previews(trainer: Trainer, cache: LatentCache, previews: Previews, origin: str) -> None:
    """With the training weights. A missing VAE or a full disk costs the videos, not the run."""
    config, mesh, sample = trainer.config, trainer.mesh, previews.config
    folder = Path(config.run.dir) / "validation" / f"step_{trainer.step:08d}"
    codec = remembered(lambda: cache.codec(mesh.device))
    requests = previews.own or _held_out(trainer, cache, sample)
    # A pass that fails half-way leaves the other ranks in a collective, so the run cannot go on.
    with memory_advice(config, mesh, _NO_VIDEOS), torch.compiler.set_stance("force_eager"):
        try:
            other = pretrained_other(config, config, cache, mesh) if config.model.expert else None
        except UserError as error:
            logger.warning("Validation videos need both experts, and are left out. %s", error)
            return
        made = sample_latents(trainer, requests, sample, previews.negative, other=other)
        for request, latents in made:
            try:
                if not latents.isfinite().all():
                    raise ValueError("its values are not finite")
                frames, fps = codec().decode(latents)[0].cpu().numpy(), sample.fps or cache.fps
                settings = digest(origin, sample)
                add_video(folder / request.name, frames, fps, request.prompt, settings, origin)
            except Exception as error:
                logger.warning(
                    "Step %d: a validation video could not be made (%s). validation.videos=0 "
                    "turns them off.",
                    *(trainer.step, error),
                )
    del other, made
    gc.collect()  # So that the other expert leaves the GPU before the next step.
    mesh.world.barrier()


def _held_out(trainer: Trainer, cache: LatentCache, sample: SampleConfig) -> list[Request]:
    clips = cache.validation_clips if cache.num_validation else cache.train_clips
    usual, seed = _bucket(cache, sample), sample.seed or 0
    requests = []
    for n, clip in enumerate(clips[: trainer.config.validation.videos or _USUAL_VIDEOS].tolist()):
        # An image-to-video model continues the clip's own first frame, at that clip's size.
        parts = cache.image_parts(clip)
        shape = (cache.latent_channels, *cache.shapes[cache.buckets[clip] if parts else usual])
        prompt = cache.caption(clip)
        requests.append(Request(f"{n}.mp4", prompt, cache.text(clip), seed + n, shape, parts))
    return requests
