"""Write small videos whose right decoding is known."""

import csv
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from dsv_train.data.decode.video_stream import VideoStream

QUADRANTS = np.array([[200, 40, 40], [40, 180, 60], [50, 60, 210], [220, 210, 70]])


def quadrants(height=32, width=48):
    """A picture with another colour in each corner."""
    rows = np.arange(height)[:, None] >= height // 2
    columns = np.arange(width)[None] >= width // 2
    return QUADRANTS[2 * rows + columns].astype(np.uint8)


def half_transparent():
    """The quadrants in RGBA, with the upper half fully transparent."""
    alpha = np.repeat([0, 255], 16).astype(np.uint8)[:, None].repeat(48, 1)
    return np.dstack([quadrants(), alpha])


def corners(frame):
    """The colours in the middle of each quadrant: top left, top right, bottom left and right."""
    height, width, _ = frame.shape
    return np.array([frame[height * y // 4, width * x // 4] for y in (1, 3) for x in (1, 3)], int)


def counter(count, height=32, width=32, start=0):
    """Frames whose grey level gives their number."""
    return [np.full((height, width, 3), 10 + 6 * (start + i), np.uint8) for i in range(count)]


def numbers(frames):
    return [round((float(frame.mean()) - 10) / 6) for frame in frames]


def write_video(
    path,
    frames,
    *,
    fps=10,
    codec="libx264",
    pix_fmt="yuv420p",
    stamps=None,
    options=None,
    mux_options=None,
    convert=None,
    setup=None,
):
    path.parent.mkdir(parents=True, exist_ok=True)
    if options is None:
        options = {"crf": "8", "preset": "ultrafast"} if codec == "libx264" else {}
    with av.open(str(path), "w", options=mux_options or {}) as container:
        stream = container.add_stream(codec, Fraction(fps), {"threads": "1", **options})
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.pix_fmt = pix_fmt
        if setup:
            setup(stream)
        for number, pixels in enumerate(frames):
            layout = "rgba" if pixels.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), layout)
            frame = frame.reformat(format=pix_fmt, **(convert or {}))
            frame.pts, frame.time_base = stamps[number] if stamps else number, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_interlaced(path, count, first=None, **keys):
    """A bar that moves 4 pixels with each field."""
    frames = np.full((count, 64, 64, 3), 20, np.uint8)
    for field in range(2 * count):
        frames[field // 2, field % 2 :: 2, 4 * field : 4 * field + 12] = 230
    if first is not None:
        frames[0] = first
    options = {"crf": "4", "flags": "+ildct", "x264-params": "tff=1"}
    return write_video(path, frames, options=options, **keys)


def write_frames(folder, frames, pattern="{:04d}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(frames):
        Image.fromarray(pixels).save(folder / pattern.format(number))
    return folder


def write_manifest(folder, captions):
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file_name", "text"), *captions.items()])


def write_dataset(folder, count, frames=4, first=0):
    """Clip n is `n.mp4`, has the caption `clip n` and starts at frame number n."""
    for n in range(first, first + count):
        write_video(folder / f"{n}.mp4", counter(frames, start=n))
    write_manifest(folder, {f"{n}.mp4": f"clip {n}" for n in range(first, first + count)})
    return folder


def count_decoded_frames(monkeypatch):
    """Returns a list that gains an item for each frame that FFmpeg decodes in this process."""
    decode, seen = VideoStream._decode, []
    monkeypatch.setattr(
        VideoStream, "_decode", lambda *a: (seen.append(1) or f for f in decode(*a))
    )
    return seen
