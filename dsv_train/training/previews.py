"""Sample videos during training, from the user's prompts or from held-out captions."""

import gc
import logging
import math
from collections.abc import Sequence
from functools import cache as remembered
from pathlib import Path

import torch
from torch import Tensor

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


class Previews:
    """Make it before the model is built, since the text encoder may be as large."""

    def __init__(
        self, config: Config, cache: LatentCache, device: torch.device, peers: Peers
    ) -> None:
        self._config, self._cache = config, cache
        self._sample = sample = with_defaults(config.sample, config, cache.description)
        # The bucket of the `sample` section's size, or else the largest.
        asked = sample.frames, sample.height, sample.width
        self._bucket = max(
            range(len(cache.sizes)),
            key=lambda n: (cache.sizes[n] == asked, math.prod(cache.shapes[n])),
        )
        if not config.validation.makes_videos:
            return
        logger.info("Validation videos use %s.", describe(sample))
        with phase("Encoding the prompts of the validation videos"):
            self._own, self._negative = peers.first(lambda: self._encode(device))
        gc.collect()  # So that the encoders leave the GPU before the model comes.
        torch.cuda.empty_cache()

    def are_due(self, step: int) -> bool:
        validation, is_last = self._config.validation, step == self._config.trainer.steps
        return validation.makes_videos and (is_last or step % validation.videos_every == 0)

    def write(self, trainer: Trainer, origin: str) -> None:
        """With the training weights. A missing VAE or a full disk costs the videos, not the run."""
        config, cache, sample, mesh = self._config, self._cache, self._sample, trainer.mesh
        folder = Path(config.run.dir) / "validation" / f"step_{trainer.step:08d}"
        codec = remembered(lambda: cache.codec(mesh.device))
        requests = self._own or self._held_out()
        # A pass that fails half-way leaves the other ranks in a collective, so the run must end.
        with memory_advice(config, mesh, _NO_VIDEOS), torch.compiler.set_stance("force_eager"):
            try:
                other = (
                    pretrained_other(config, config, cache, mesh) if config.model.expert else None
                )
            except UserError as error:
                logger.warning("Validation videos need both experts, and are left out. %s", error)
                return
            made = sample_latents(trainer, requests, sample, self._negative, other=other)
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

    def _encode(self, device: torch.device) -> tuple[list[Request], Tensor | None]:
        """The requests of the user's prompts, and the negative prompt's embedding."""
        config, cache, negative_prompt = self._config, self._cache, self._sample.negative_prompt
        wanted = own_prompts(config)
        if not wanted and negative_prompt is None:
            return [], None
        for _, image in wanted:
            check_image(image, Path(config.run.dir), config, cache.description)
        encoders = Encoders(DataConfig(), cache.description, device)
        try:
            texts, negative = encoders.embed([prompt for prompt, _ in wanted], negative_prompt)
            if any(image for _, image in wanted):
                encoders.codec()
        except UserError as error:
            # A cache is enough to train, so a machine without the encoders still can.
            logger.warning(
                "Validation videos will have no negative prompt, and use held-out captions. %s",
                error,
            )
            return [], None
        own = []
        for n, (prompt, image) in enumerate(wanted):
            parts = encoders.image_parts(image, cache.sizes[self._bucket])
            own.append(self._request(n, prompt, texts[prompt], self._bucket, parts))
        return own, negative

    def _held_out(self) -> list[Request]:
        cache, requests = self._cache, []
        clips = cache.validation_clips if cache.num_validation else cache.train_clips
        for n, clip in enumerate(clips[: self._config.validation.videos or _USUAL_VIDEOS].tolist()):
            # An image-to-video model continues the clip's own first frame, at that clip's size.
            parts = cache.image_parts(clip)
            bucket = cache.buckets[clip] if parts else self._bucket
            requests.append(self._request(n, cache.caption(clip), cache.text(clip), bucket, parts))
        return requests

    def _request(
        self, n: int, prompt: str, text: Tensor, bucket: int, parts: dict[str, Tensor]
    ) -> Request:
        shape = self._cache.latent_channels, *self._cache.shapes[bucket]
        parts, seed = {kind: x.cpu() for kind, x in parts.items()}, (self._sample.seed or 0) + n
        return Request(f"{n}.mp4", prompt, text.cpu(), seed, shape, parts)
