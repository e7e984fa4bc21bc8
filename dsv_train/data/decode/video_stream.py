"""Decode the video stream of a container with FFmpeg, from its start or from a keyframe."""

import heapq
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import IO, Any

from dsv_train.data.decode.display import Display, deinterlace
from dsv_train.data.decode.media_file import IMAGE_SUFFIXES
from dsv_train.data.decode.packet_index import PacketIndex
from dsv_train.data.decode.playback import (
    MAX_FRAME_PIXELS,
    NOMINAL_FPS,
    BadClip,
    Playback,
    Shown,
    check_frame_size,
)

_REORDER_DEPTH = 4
_RATE_SAMPLE = 8
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore WebM's alpha.
_WITHOUT_FIELDS = ("png", "apng", "gif")  # In these, "interlaced" is only an order of storage.

Stamped = tuple[int | None, Any]  # A presentation timestamp and its frame.


def open_container(file: IO[bytes]) -> Any:
    import av

    # PyAV 18, the last for Python 3.11, must be told to accept tags that are not UTF-8.
    old = int(av.__version__.partition(".")[0]) < 19
    tags: dict[str, Any] = {"metadata_errors": "replace"} if old else {}
    # A playlist saved under a video's name must not make FFmpeg open other addresses.
    return av.open(file, "r", options={"protocol_whitelist": "none"}, **tags)


class VideoStream:
    """The first frames are decoded at once, since they give the size and the frame rate."""

    def __init__(self, path: Path, container: Any) -> None:
        self._path, self.container = path, container
        self.stream = _choose_stream(path, container)
        self._codec = _decoder(self.stream)
        self._conversions: set[str] = set()
        self._rest = self._decode(container.demux(self.stream))
        self.head = list(islice(self._rest, _RATE_SAMPLE))
        if not self.head:
            raise BadClip(path, "broken: no frame can be decoded")
        self.display = Display(self.stream, self.head[0], self._conversions)
        check_frame_size(path, self.display.width, self.display.height)
        self.fps = _frame_rate(self.stream, self.head)

    def playback(self) -> Playback:
        """Call it once."""
        still = len(self.head) == 1 and self._path.suffix.lower() in (*IMAGE_SUFFIXES, ".gif")
        frames = self._timed(_in_order(chain(self.head, self._rest)), 0.0)
        del self._rest  # It refers to this object, and a cycle would keep large frames in memory.
        size = self.display.height, self.display.width
        return Playback(*size, self.fps, frames, self._conversions, still, not still, self)

    def seek(self, index: PacketIndex, keyframe: int) -> Iterator[Shown]:
        """Yield the frames from a keyframe on, or nothing if the demuxer does not lead there.

        This ends any earlier iteration over the stream.
        """
        import av

        # Demuxers differ in where a seek lands, so aim early and skip packets without decoding.
        wanted, earlier = index.keyframes[keyframe], index.keyframes[max(0, keyframe - 1)]
        try:
            self.container.seek(min(earlier.pts, earlier.dts), stream=self.stream)
        except av.FFmpegError:
            return
        self._codec.flush_buffers()
        packets = dropwhile(
            lambda packet: (packet.pts, packet.size) != (wanted.pts, wanted.size),
            self.container.demux(self.stream),
        )
        frames = _in_order(self._decode(packets, wanted.pts))
        stamp, frame = next(frames, (None, None))
        if stamp is not None and (start := index.start_of(stamp)) is not None:
            yield from self._timed(chain([(stamp, frame)], frames), start)

    def _decode(self, packets: Iterable[Any], keyframe_pts: int | None = None) -> Iterator[Any]:
        def frames() -> Iterator[Any]:
            has_picture = keyframe_pts is None
            for frame in chain.from_iterable(map(self._codec.decode, packets)):
                # After a seek, frames that refer to the previous group of pictures are wrong.
                has_picture = has_picture or frame.key_frame
                if frame.is_corrupt and has_picture:
                    raise BadClip(self._path, f"broken: the frame at {frame.time} s is damaged")
                if has_picture:
                    yield frame

        if self.stream.codec_context.name in _WITHOUT_FIELDS:
            return frames()
        return deinterlace(frames(), self._conversions)

    def _timed(self, frames: Iterable[Stamped], start: float) -> Iterator[Shown]:
        """Give each frame a start and an end, even if timestamps are missing or go backwards."""
        tick = float(self.stream.time_base)
        last: Stamped = (None, None)
        for (stamp, frame), (following, _) in pairwise(chain(frames, [last])):
            if stamp is not None and following is not None and following > stamp:
                duration = (following - stamp) * tick
            else:
                duration = (frame.duration or 0) * tick or 1 / self.fps
            yield Shown(start, start + duration, partial(self.display.rgb, frame))
            start += duration


def _choose_stream(path: Path, container: Any) -> Any:
    from av.stream import Disposition

    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise BadClip(path, "no video: the file holds only audio, cover art or data")
    stream = max(streams, key=lambda s: bool(s.disposition & Disposition.default))
    codec = stream.codec_context
    if codec is None:
        raise BadClip(path, "broken: FFmpeg has no decoder for its codec")
    check_frame_size(path, codec.width, codec.height)
    return stream


def _decoder(stream: Any) -> Any:
    import av

    codec = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and codec.name in _ALPHA_DECODERS:
        codec = av.CodecContext.create(_ALPHA_DECODERS[codec.name], "r")
    codec.thread_count = 1  # Each core decodes a different clip.
    codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    return codec


def _frame_rate(stream: Any, head: list[Any]) -> float:
    """Prefer the header's exact rate, unless the first timestamps contradict it."""
    stated = [float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate]
    stamps = sorted({frame.pts for frame in head if frame.pts is not None})
    if len(stamps) < 2:
        return stated[0] if stated else NOMINAL_FPS
    measured = 1 / float(
        statistics.median_low(b - a for a, b in pairwise(stamps)) * stream.time_base
    )
    nearest = min(stated, key=lambda rate: abs(rate - measured), default=measured)
    return nearest if abs(nearest / measured - 1) < 0.1 else measured


def _in_order(frames: Iterable[Any]) -> Iterator[Stamped]:
    """Sort the timestamps. AVI with B-frames gives the right frames, but stamps in stored order."""
    waiting: deque[Any] = deque()
    stamps: list[int] = []

    def release() -> Stamped:
        frame = waiting.popleft()
        return (None if frame.pts is None else heapq.heappop(stamps)), frame

    for frame in frames:
        waiting.append(frame)
        if frame.pts is not None:
            heapq.heappush(stamps, frame.pts)
        if len(waiting) > _REORDER_DEPTH:
            yield release()
    while waiting:
        yield release()
