"""Decode stills and animated pictures with Pillow, as a picture viewer shows them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dsv_train.data.decode import colour
from dsv_train.data.decode.playback import (
    MAX_FRAME_PIXELS,
    NOMINAL_FPS,
    BadClip,
    Playback,
    Shown,
    check_frame_size,
)
from dsv_train.data.decode.video_stream import open_container

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF")
_ANIMATED = ("PNG", "WEBP", "AVIF")  # In the others, further frames are pages or previews.
_DEFAULT_FRAME_SECONDS = 0.1  # Browsers use this for a frame that states no duration.


def play_picture(path: Path, file: IO[bytes]) -> Playback | None:
    """Open a picture with Pillow. Returns None if FFmpeg should decode the file instead."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    tagged = _tagged_frame(file)
    with _faults_of(path):
        try:
            image = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            return None
        check_frame_size(path, *image.size)
        if image.mode[0] in "IF":
            return None  # Pillow would clip grey levels of more than 8 bits instead of scaling.
        count = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
        # An APNG may start with a picture for programs that cannot play it.
        numbers = range(1 if count > 1 and image.info.get("default_image") else 0, count)

    conversions: set[str] = set()

    def frames() -> Iterator[Shown]:
        start = 0.0
        for number in numbers:
            with _faults_of(path):
                if count > 1:
                    image.seek(number)
                pixels = _rgb(image, tagged, conversions)
            seconds = image.info.get("duration", 0) / 1000 or _DEFAULT_FRAME_SECONDS
            end = start + (seconds if count > 1 else 1 / NOMINAL_FPS)
            yield Shown(start, end, partial(np.asarray, pixels))
            start = end

    shown = frames()
    head = list(islice(shown, 5))
    height, width, _ = head[0].rgb().shape
    fps = 1 / sorted(frame.end - frame.start for frame in head)[(len(head) - 1) // 2]
    still = len(numbers) == 1
    every = chain(head, shown)
    return Playback(height, width, round(fps, 6), every, conversions, still, timed=not still)


def _rgb(image: Image.Image, tagged: Any, conversions: set[str]) -> np.ndarray:
    image.load()
    density = image.info.get("dpi") or image.info.get("jfif_density") or image.info.get("aspect")
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    if (is_turned and image.format not in ("JPEG", "MPO")) or len(set(density or ())) > 1:
        conversions.add("reframed")  # FFmpeg, which filled older caches, frames these differently.
    upright = ImageOps.exif_transpose(image)
    if tagged is None:
        upright = colour.apply_profile(upright, image.info.get("icc_profile"), conversions)
    else:
        plain = colour.apply_profile(upright, None, conversions)
        upright = colour.map_to_sdr(plain, tagged, conversions)
    return np.asarray(colour.flatten(upright, conversions))


def _tagged_frame(file: IO[bytes]) -> Any:
    """Return FFmpeg's frame of an HDR or wide-gamut picture, since Pillow omits its colour tags."""
    import av

    head = file.read(4096)
    file.seek(0)
    is_picture = head[:4] == b"\x89PNG" or head[8:11] in (b"avi", b"hei", b"mif")
    if not is_picture or not (b"nclx" in head or b"cICP" in head):
        return None
    try:
        with open_container(file) as container:
            frame = next(container.decode(video=0))
    except (av.FFmpegError, IndexError, StopIteration):
        return None  # Pillow reports the damage, or reads the file as sRGB.
    finally:
        file.seek(0)
    return frame if colour.needs_mapping(frame) else None


@contextmanager
def _faults_of(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise BadClip(path, f"too large: over {MAX_FRAME_PIXELS:,} pixels a frame") from error
    except (OSError, SyntaxError, EOFError, RuntimeError, ValueError) as error:
        if isinstance(error, BadClip) or getattr(error, "errno", None):
            raise  # An error number means that the disk failed, not the file.
        raise BadClip(path, f"broken: the picture is damaged ({error})") from error
