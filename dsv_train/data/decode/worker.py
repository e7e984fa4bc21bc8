"""The process that decodes clips for `DecoderPool`. It never imports torch."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from dsv_train.data.decode.clips import Clip, Cut, cut_clip, read_clip
from dsv_train.data.decode.media_file import Span
from dsv_train.data.decode.playback import BadClip
from dsv_train.data.decode.player import Player


def serve(connection: Connection) -> None:
    """Answer each request with a clip or a property of its `Player`, or with why there is none."""
    import av  # noqa: F401  A broken installation must fail here, and not on every clip.

    player = None  # It stays open, since the next request is often for the same file.
    connection.send("ready")
    while True:
        timeout, task, path, span, cut = connection.recv()
        # Ends a stuck decoder even if the parent, which would do so sooner, has been killed.
        signal.alarm(int(timeout) + 10)
        answer: Clip | float | str | None
        try:
            if task != "decord" or (answer := _try_decord(path, span, cut)) is None:
                if player and (player.path, player.span) != (path, span):
                    player.close()
                    player = None
                player = player or Player(path, span)
                answer = cut_clip(player, cut) if cut else getattr(player, task)
        except Exception as error:
            unexpected = f"broken: {type(error).__name__} in the decoder ({error})"
            answer = error.reason if isinstance(error, BadClip) else unexpected
            if player and not answer.startswith("too short"):
                player.close()
                player = None
        signal.alarm(0)
        connection.send(answer)


def _try_decord(path: Path, span: Span, cut: Cut) -> Clip | None:
    """decord only prints that a frame is damaged, so any growth of stderr counts as failure."""
    printed = os.fstat(2).st_size
    try:
        clip = read_clip(path, span, cut.sizes, cut.fps, use_decord=True)
    except BadClip:
        raise
    except Exception:
        return None
    return clip if os.fstat(2).st_size == printed else None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)


if __name__ == "__main__":
    main()
