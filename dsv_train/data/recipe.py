"""How clips and captions are encoded, and the keys under which the results are stored."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dsv_train.data.codec import PixelCodec, Spec
from dsv_train.data.config import DataConfig, Size
from dsv_train.data.media_file import holder
from dsv_train.data.records import Record
from dsv_train.data.shards import digest
from dsv_train.data.text import HashedWords

_DECODING = "decoding-1"  # Change it when the same file would give other pixels.


@dataclass(frozen=True)
class Recipe:
    codec: Spec
    text_encoder: Spec
    sizes: list[Size]
    fps: float | None
    decode_timeout: float

    @classmethod
    def of(cls, config: DataConfig, previous: dict[str, Any]) -> "Recipe":
        """`previous` is the cache's description, which stands in for encoders that are absent."""
        codec = PixelCodec.spec()
        text_encoder = HashedWords.spec(config.text_tokens)
        fps = None if config.fps is None else float(config.fps)
        return cls(codec, text_encoder, config.sizes, fps, float(config.decode_timeout))

    @cached_property
    def _video_id(self) -> str:
        return digest(_DECODING, self.codec["id"], *self.sizes, self.fps)

    def stamp(self, record: Record) -> str:
        """Changes whenever the file may have, without reading it. Raises OSError."""
        status = holder(record.path, record.span).stat()
        # The change time also shows a file that was replaced with its old date kept.
        times = status.st_mtime_ns, status.st_ctime_ns
        return digest(self._video_id, record.name, status.st_size, *times)

    def skip_key(self, stamp: str) -> str:
        """Names the note that a file is unusable. Another timeout gives it another try."""
        return digest(stamp, self.decode_timeout)

    def latent_key(self, content: str) -> str:
        return digest(self._video_id, content)

    def text_key(self, caption: str) -> str:
        return digest(self.text_encoder["id"], caption)
