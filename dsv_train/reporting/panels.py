"""What a page is made of. Pictures and videos are data URIs, so that it needs no other file."""

import base64
from dataclasses import dataclass


@dataclass(frozen=True)
class Panel:
    """A picture or a video. Without a source, the caption says why there is none."""

    title: str
    caption: str = ""
    source: str | None = None


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
