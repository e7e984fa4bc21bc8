"""Prompts and a first frame, encoded for sampling as a saved model's training data were."""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.configs.schema import Config
from dsv_train.data import DataConfig
from dsv_train.data.cache.cache_keys import load_codec, load_text_encoder, text_encoder_class
from dsv_train.data.cache.shards import digest
from dsv_train.data.data_config import Size
from dsv_train.data.decode.clips import read_clip
from dsv_train.data.encoders.codec import Spec
from dsv_train.data.encoders.first_frame import FirstFrameEncoder
from dsv_train.data.encoders.vae import Vae
from dsv_train.data.manifests.text_files import open_text
from dsv_train.errors import UserError
from dsv_train.sampling.generate import CLEAN_FRAME

logger = logging.getLogger(__name__)

_GEOMETRY = ("class", "channels", "time", "space", "dim", "tokens")


def read_prompts(config: SampleConfig, encoding: str | None) -> list[str]:
    prompts = [] if config.prompt is None else [config.prompt]
    if config.prompts is not None:
        try:
            with open_text(Path(config.prompts).expanduser(), encoding) as file:
                prompts += [line.strip() for line in file if line.strip()]
        except OSError as error:
            raise UserError(
                f"sample.prompts={config.prompts[:200]} cannot be read: {error.strerror}. Name a "
                "file with one prompt on each line, or give one as sample.prompt='a red circle'."
            ) from None
    if not prompts:
        raise UserError(
            "There is no prompt. Give one as sample.prompt='a red circle moving left', or a file "
            "with one on each line as sample.prompts=FILE."
        )
    return prompts


def check_image(image: str | None, path: Path, trained: Config, data: dict[str, Any]) -> None:
    """Whether it suits the model at `path`, which was trained with this config on this data."""
    from_image = data.get("first_frame") is not None
    if from_image and image is None:
        raise UserError(
            f"{path} makes a video from its first frame. Give one as sample.image=FILE."
        )
    if image is not None and not (from_image or trained.objective.first_frame_share):
        raise UserError(f"{path} is a text-to-video model. Leave sample.image out.")
    if image is not None and not Path(image).expanduser().is_file():
        raise UserError(f"sample.image={image} is not a file. Name an image or a video.")


class Encoders:
    """Those that the training `data` was encoded with. `config` may say where they are now."""

    def __init__(self, config: DataConfig, data: dict[str, Any], device: torch.device) -> None:
        vae, text, image = (data.get(k) or {} for k in ("codec", "text_encoder", "first_frame"))
        if config.vae is not None:
            vae = _alike("vae", Vae.spec(config.vae, vae.get("tiling", False), vae), vae)
        if config.vae_tiling:
            vae = vae | {"tiling": True}
        if config.text_encoder is not None:
            form = text.get("format", "plain")
            found = text_encoder_class(form).spec(config.text_encoder, text["tokens"], text, form)
            text = _alike("text_encoder", found, text)
        if config.image_encoder is not None and image:
            found = FirstFrameEncoder.spec(config.image_encoder, image)
            image = _alike("image_encoder", found, image)
        self._text, self._image, self._device = text, image, device
        self.codec = cache(lambda: load_codec(vae, device))
        # It changes with the encoders' weights, and not with where they lie.
        self.id = digest(vae.get("id"), text.get("id"), image.get("id"), vae.get("tiling"))

    def embed(
        self, prompts: Collection[str], negative: str | None
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Each prompt's embedding, and the negative prompt's unless that is a dropped caption.

        The encoder may be as large as the model, so it is not kept.
        """
        encoder, limit = load_text_encoder(self._text, self._device), self._text["tokens"]

        def encode(prompt: str) -> Tensor:
            (embedding,) = encoder.encode([prompt])
            if len(embedding) >= limit:
                logger.warning(
                    "The prompt %r reaches the limit of %d tokens that the model was trained "
                    "with, and is cut there. Shorten it, or put what matters first.",
                    prompt if len(prompt) <= 120 else f"{prompt[:70]} ... {prompt[-45:]}",
                    limit,
                )
            return embedding

        embedded = {prompt: encode(prompt) for prompt in prompts}
        return embedded, None if negative is None else encode(negative)

    def image_parts(self, image: str | None, size: Size) -> dict[str, Tensor]:
        """The image is scaled and cropped as training clips are."""
        if image is None:
            return {}
        clip = read_clip(Path(image).expanduser(), None, [size._replace(frames=1)], None)
        if not self._image:
            return {CLEAN_FRAME: self.codec().encode(torch.tensor(clip.frames[None]))[0]}
        encoder = FirstFrameEncoder(self._image, self.codec(), self._device)
        return encoder.encode(clip.frames[0], size.frames)


def _alike(key: str, found: Spec, saved: Spec) -> Spec:
    """A copy on the Hub and one in a folder have different ids, so only shapes are compared."""
    for name in _GEOMETRY:
        if found.get(name) != saved.get(name):
            raise UserError(
                f"data.{key}={found['source']['name']} is not what this model was trained with: "
                f"its {name} is {found.get(name)}, not {saved.get(name)}. Leave the key out."
            )
    return found
