"""Write videos as H.264 in MP4, in the form that browsers play."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

# The same frames must give the same bytes, since a video is known by its checksum. They would
# depend on the core count, and with AVX-512 they would vary from one call to the next.
_REPEATABLE = {"threads": "1", "x264-params": "cpu-independent=1"}


def write_video(
    path: Path, frames: Iterable[np.ndarray], fps: float, preset: str = "medium"
) -> None:
    """frames: each uint8 [H, W, 3]. preset: x264's trade of encoding time against file size."""
    import av
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        options = {"preset": preset, "crf": "12", "colorspace": "bt470bg", **_REPEATABLE}
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        for number, pixels in enumerate(frames):
            if number == 0:
                codec = stream.codec_context
                codec.height, codec.width, codec.pix_fmt = *pixels.shape[:2], "yuv420p"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(reformatter.reformat(frame, format="yuv420p")))
        container.mux(stream.encode())
