"""Pixels to latents and back: what every codec offers, and the built-in one."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.data.data_config import DataConfig, Size
from dsv_train.errors import UserError

Spec = dict[str, Any]  # JSON, stored in the cache. `id` changes whenever the output would.
Shape = tuple[int, int, int]


class Codec(Protocol):
    def encode(self, frames: Tensor) -> Tensor:
        """uint8 [B, T, H, W, 3] to float32 [B, C, t, h, w] of about unit variance.

        Pixels may also be floats on the same scale.
        """

    def decode(self, latents: Tensor) -> Tensor:
        """[B, C, t, h, w] to uint8 [B, T, H, W, 3]."""


class PixelCodec:
    """Needs no weights: each 4x4 block of pixels becomes the RGB means of its four quarters."""

    MEAN, DEVIATION = 0.45 * 255, 0.25 * 255  # Of natural video.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @staticmethod
    def spec() -> Spec:
        return {
            "kind": "pixels",
            "id": "pixels-1",
            "channels": 12,
            "time": 1,
            "space": 4,
            "step": 1,
        }

    def encode(self, frames: Tensor) -> Tensor:
        pixels = frames.to(self.device).flatten(0, 1).permute(0, 3, 1, 2).float()
        cells = F.pixel_unshuffle(F.avg_pool2d(pixels, 2), 2).unflatten(0, frames.shape[:2])
        return ((cells - self.MEAN) / self.DEVIATION).transpose(1, 2).contiguous()

    def decode(self, latents: Tensor) -> Tensor:
        cells = latents.to(self.device).float().transpose(1, 2) * self.DEVIATION + self.MEAN
        pixels = F.interpolate(
            F.pixel_shuffle(cells.flatten(0, 1), 2), scale_factor=2, mode="bilinear"
        )
        frames = pixels.permute(0, 2, 3, 1).unflatten(0, cells.shape[:2])
        return frames.round().clamp(0, 255).to(torch.uint8)


def latent_shape(spec: Spec, size: Size) -> Shape:
    frames = (size.frames - 1) // spec["time"] + 1
    return frames, size.height // spec["space"], size.width // spec["space"]


def patch_divides(shape: Shape, patch: Shape) -> bool:
    return not any(cells % step for cells, step in zip(shape, patch, strict=True))


def check_sizes(config: DataConfig, spec: Spec, patch: Shape) -> None:
    """Refuse a size that the codec would alter or that the patches would not cover."""
    for size in config.sizes:
        faults = [
            (key, value, nearest)
            for key, value, cells in zip(Size._fields, size, patch, strict=True)
            if value not in (nearest := _nearest_legal(key, value, spec, cells))
        ]
        if not faults:
            continue
        prefix = "" if config.buckets else "data."
        wrong = " and ".join(f"{prefix}{key}={value}" for key, value, _ in faults)
        fixes = ", and ".join(
            f"{prefix}{key} to {' or '.join(map(str, legal))}" for key, _, legal in faults if legal
        )
        raise UserError(
            (f"In data.buckets, {size}: " if config.buckets else "")
            + f"{wrong} cannot be used: {_rules(size, spec, patch)}. "
            + (f"Set {fixes}." if fixes else "Set the first number of model.patch to 1.")
        )


def _rules(size: Size, spec: Spec, patch: Shape) -> str:
    """Those that the size breaks."""
    rules = []
    if (size.frames - 1) % spec["step"]:
        rules.append(f"the VAE takes {spec['step']}k+1 frames")
    if size.height % spec["space"] or size.width % spec["space"]:
        rules.append(f"the codec takes sides that divide by {spec['space']}")
    if not patch_divides(latent_shape(spec, size), patch):
        rules.append(
            f"model.patch={list(patch)} must divide the size after the codec's compression "
            f"({spec['time']}x in time, {spec['space']}x in space)"
        )
    return ", and ".join(rules)


def _nearest_legal(key: str, value: int, spec: Spec, cells: int) -> list[int]:
    """The legal lengths on either side of `value`, along an axis whose patch has `cells`."""
    first = int(key == "frames")  # A video's first frame has a latent of its own.
    step, scale = (spec["step"], spec["time"]) if first else (spec["space"], spec["space"])
    nearby = range(first, value + step * cells + 1, step)
    legal = [n for n in nearby if n and ((n - first) // scale + first) % cells == 0]
    return [n for n in legal if n <= value][-1:] + [n for n in legal if n > value][:1]
