"""Cut a training clip from a video: choose its bucket and window, resample, crop and scale."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dsv_train.data.data_config import Size
from dsv_train.data.decode.media_file import Span
from dsv_train.data.decode.playback import BAD_RANGE, BadClip, Ticks
from dsv_train.data.decode.player import Player
from dsv_train.data.decode.video import faults_of

_END_TOLERANCE_S = 1.0  # People round a video's length up to a whole second.


class Cut(NamedTuple):
    """Which part of a video to read. The time range is divided into windows of one clip each."""

    sizes: Sequence[Size]  # The buckets to choose from. Later windows get the first one's.
    fps: float | None  # None keeps the video's own rate.
    start: float | None = None
    end: float | None = None
    window: int = 0


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    fps: float
    remarks: list[str]  # What the summary should tell the user about it.
    own_fps: float | None  # The file's own frame rate, if it has one.
    is_converted: bool  # Whether display conversions changed its pixels.
    length: int  # The number of frames in the whole time range, at `fps`.


def is_outside(start: float | None, end: float | None, seconds: float) -> bool:
    """Whether a time range lies outside a video of this length."""
    return (start or 0) > seconds - 1e-3 or (end or 0) > seconds + _END_TOLERANCE_S - 1e-3


def read_clip(
    path: Path, span: Span, sizes: Sequence[Size], fps: float | None, use_decord: bool = False
) -> Clip:
    """Read the start of a video at the best of `sizes`."""
    with faults_of(path), closing(Player(path, span, use_decord)) as player:
        return cut_clip(player, Cut(sizes, fps))


def cut_clip(player: Player, cut: Cut) -> Clip:
    playback, sizes, fps = player.playback, cut.sizes, cut.fps or player.playback.fps
    if playback.still and all(size.frames > 1 for size in sizes):
        sizes = [size._replace(frames=1) for size in sizes]
    ranked = rank_sizes(sizes, playback.height, playback.width)
    ticks, first = Ticks.of(playback, fps, cut.start or 0.0), cut.window * ranked[0].frames

    def read(size: Size, most: int) -> list[np.ndarray]:
        time = ticks.time(first) if first or cut.start else 0.0
        shown = ticks.sample(player.frames_from(time), first)
        return [fit(frame.rgb(), size) for frame in islice(shown, min(size.frames, most))]

    with faults_of(player.path):
        _check_range(player, cut)
        in_range = ticks.count_before(cut.end) if cut.end and not playback.still else 2**62
        # Only decoding shows how many frames there are, so the best size is tried first.
        frames = read(ranked[0], in_range - first)
        length = first + len(frames)
        if len(frames) == ranked[0].frames and not playback.still:
            length = max(length, min(in_range, ticks.count_before(player.seconds)))
        size = next((size for size in ranked if size.frames <= len(frames)), None)
        if size is None:
            least = min(size.frames for size in sizes)
            reason = f"too short: {len(frames)} frames at {fps:.4g} fps, {least} needed"
            raise BadClip(player.path, reason)
        frames = frames[: size.frames] if size[1:] == ranked[0][1:] else read(size, size.frames)
    remarks = {
        "enlarged": playback.height < size.height or playback.width < size.width,
        "untimed": not playback.timed and not playback.still,
    }
    conversions = sorted(player.playback.conversions)
    notable = [key for key in remarks if remarks[key]] + conversions
    return Clip(np.stack(frames), fps, notable, player.frame_rate, bool(conversions), length)


def _check_range(player: Player, cut: Cut) -> None:
    if not cut.start and (cut.end is None or player.playback.still):
        return
    if not player.playback.timed:
        raise BadClip(player.path, f"{BAD_RANGE}: pictures and folders of frames have no times")
    if is_outside(cut.start, cut.end, seconds := player.seconds):
        raise BadClip(player.path, f"{BAD_RANGE}: the video is only {seconds:.6g} s long")


def rank_sizes(sizes: Sequence[Size], height: int, width: int) -> list[Size]:
    """Sort best first: video before stills, then by aspect ratio, length and resolution."""

    def cost(size: Size) -> tuple[bool, int, int, float]:
        # In steps of 10%, so that 480x832 and 720x1280 count as one shape.
        cropped = round(abs(math.log(size.width * height / (size.height * width))) / 0.1)
        scale = max(size.height / height, size.width / width)
        return size.frames == 1, cropped, -size.frames, scale if scale > 1 else -scale

    return sorted(sizes, key=cost)


def fit(frame: np.ndarray, size: Size) -> np.ndarray:
    """Scale [H, W, 3] to cover `size`, and keep the centre."""
    height, width, _ = frame.shape
    scale = min(height / size.height, width / size.width)
    top = max(0.0, (height - size.height * scale) / 2)
    left = max(0.0, (width - size.width * scale) / 2)
    image = Image.fromarray(np.ascontiguousarray(frame)).resize(
        (size.width, size.height),
        Image.Resampling.BICUBIC,
        box=(left, top, width - left, height - top),
        reducing_gap=3.0,
    )
    return np.asarray(image)
