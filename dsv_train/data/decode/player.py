"""Play a clip from any time on. The frames are those that decoding from the start would give."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from dsv_train.data.decode.decord_reader import decord_frames, may_use_decord
from dsv_train.data.decode.media_file import Span, open_media
from dsv_train.data.decode.packet_index import PacketIndex
from dsv_train.data.decode.playback import Shown
from dsv_train.data.decode.video import play
from dsv_train.data.decode.video_stream import open_container


class Player:
    """Seeks where that saves decoding, and otherwise decodes on from its present position.

    So windows that are read in order cost one pass at most, even in a file that cannot seek.
    """

    _current: Shown  # The last frame that was decoded.

    def __init__(self, path: Path, span: Span = None, use_decord: bool = False) -> None:
        self.path, self.span = path, span
        self._use_decord, self._can_seek = use_decord, True
        self._open = ExitStack()
        self._rewind()

    def close(self) -> None:
        self._open.close()

    @property
    def frame_rate(self) -> float | None:
        """The file's own rate. A still or a folder of frames has none."""
        return self.playback.fps if self.playback.timed else None

    @property
    def stated_seconds(self) -> float:
        """The running time, from the header if that has one. It is 0 for pictures."""
        video = self.playback.video
        if not self.playback.timed:
            return 0.0
        if video is not None and video.stream.duration:
            return float(video.stream.duration * video.stream.time_base)
        if video is not None and video.container.duration:
            return float(video.container.duration / 1e6)
        return self.seconds

    @cached_property
    def seconds(self) -> float:
        """The running time."""
        if self.playback.video is not None:
            return self._index.seconds
        with play(self.path, self.span) as playback:
            return deque(playback.frames, maxlen=1)[0].end

    def frames_from(self, time: float) -> Iterator[Shown]:
        """Yield frames in order, starting at or before the one that is on screen at `time`."""
        if time < self._current.start:
            self._rewind()
        if self._can_seek and self.playback.video is not None and time > self._current.end:
            self._seek(time)
        yield self._current
        for self._current in self._frames:  # noqa: B020
            yield self._current

    @cached_property
    def _index(self) -> PacketIndex:
        video = self.playback.video
        first = min((frame.pts for frame in video.head if frame.pts is not None), default=None)
        with open_media(self.path, self.span) as file, open_container(file) as container:
            return PacketIndex(container.streams[video.stream.index], first, video.fps)

    def _rewind(self) -> None:
        self._open.close()
        self.playback = self._open.enter_context(play(self.path, self.span))
        self._frames = self.playback.frames
        self._current = next(self._frames)
        if self._use_decord and may_use_decord(self.path, self.span, self.playback):
            fast = decord_frames(self.path, self.playback.fps, self._index, self._current)
            if fast is not None:
                self._frames, self._current, self._can_seek = fast, next(fast), False

    def _seek(self, time: float) -> None:
        if (keyframe := self._index.keyframe_for(time, self._current.start)) is None:
            return
        frames = self.playback.video.seek(self._index, keyframe)
        first = next(frames, None)
        if first is not None and first.start <= time:
            self._frames, self._current = frames, first
        else:  # The file's keyframe flags or its index are wrong.
            self._can_seek = False
            self._rewind()
