"""A query's attention and its kept keys, drawn over the clip's frames."""

import io
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from dsv_train.reporting.panels import Panel, data_uri
from dsv_train.reporting.query import HeadView, Place, QueryView

_FRAMES = 5
_WIDTH, _GUTTER = 192, 4  # Of a frame, in pixels.
_FAINTEST = 0.5  # Times an even share of the attention.


class Strip(NamedTuple):
    """The frames that are drawn."""

    times: list[int]  # In tokens.
    numbers: list[int]  # In the video.
    pixels: np.ndarray  # uint8 [frames, height, width, 3]


def overlay_panels(view: QueryView) -> list[Panel]:
    """The clip itself, then a panel for each head."""
    grid = view.heads[0].weights.shape
    strip = _choose_frames(view, grid[0])
    numbers = ", ".join(map(str, strip.numbers))
    caption = (
        f"Frames {numbers} of {view.clip}, as the cache holds them. The ring marks the query. "
        f"The weights are those of step {view.step:,}, and the model saw the clip half noised."
    )
    clip = Panel("The clip", caption, _sheet([strip.pixels], strip.times, view.place, grid))
    return [clip, *(_head_panel(head, strip, view.place) for head in view.heads)]


def _choose_frames(view: QueryView, length: int) -> Strip:
    spread = np.linspace(0, length - 1, min(_FRAMES, length)).round().astype(int)
    spread[np.abs(spread - view.place[0]).argmin()] = view.place[0]
    count, height, width, _ = view.frames.shape
    # A video VAE's first latent is the first frame, and its last one ends with the last.
    numbers = (spread * (count - 1) / max(1, length - 1)).round().astype(int).tolist()
    size = _WIDTH, max(1, round(_WIDTH * height / width))
    pixels = np.array([Image.fromarray(view.frames[number]).resize(size) for number in numbers])
    return Strip(spread.tolist(), numbers, pixels)


def _head_panel(head: HeadView, strip: Strip, place: Place) -> Panel:
    title = f"Block {head.block}, head {head.head}"
    if not np.isfinite(head.weights).all():
        return Panel(title, "Its attention is not finite.")

    def per_pixel(of_tokens: np.ndarray) -> np.ndarray:
        _, height, width, _ = strip.pixels.shape
        rows = np.arange(height) * of_tokens.shape[1] // height
        columns = np.arange(width) * of_tokens.shape[2] // width
        return of_tokens[np.ix_(strip.times, rows, columns)]

    share = head.weights * head.weights.size
    # An even head stays dull, and its noise is not blown up to the whole scale.
    brightest = max(share.max(), 8)
    level = np.log(np.maximum(share / _FAINTEST, 1)) / np.log(brightest / _FAINTEST)
    grey = strip.pixels.mean(-1, keepdims=True)
    rows = [0.25 * grey + 0.75 * 255 * colormaps["inferno"](per_pixel(level))[..., :3]]
    caption = f"Its strongest key gets {share.max():,.1f} times an even share. "
    if head.kept is None:
        caption += "The block is dense, and keeps every key."
    else:
        kept = per_pixel(head.kept)[..., None]
        rows.append(np.where(kept, 60 + strip.pixels * (195 / 255), 0.15 * grey))
        caption += (
            f"It keeps {head.kept.mean():.0%} of the keys, "
            f"which hold {head.weights[head.kept].sum():.0%} of this query's attention."
        )
    return Panel(title, caption, _sheet(rows, strip.times, place, head.weights.shape))


def _sheet(rows: list[np.ndarray], times: list[int], place: Place, grid: tuple[int, ...]) -> str:
    """rows: [frames, height, width, 3] each, from 0 to 255."""
    frames, height, width, _ = rows[0].shape
    across, down = width + _GUTTER, height + _GUTTER
    sheet = Image.new("RGB", (frames * across - _GUTTER, len(rows) * down - _GUTTER), "white")
    x = times.index(place[0]) * across + (place[2] + 0.5) * width / grid[2]
    for row, pictures in enumerate(rows):
        for column, picture in enumerate(pictures):
            sheet.paste(Image.fromarray(picture.astype(np.uint8)), (column * across, row * down))
        y = row * down + (place[1] + 0.5) * height / grid[1]
        for radius, colour, line in ((14, "black", 6), (13, "cyan", 4)):
            box = x - radius, y - radius, x + radius, y + radius
            ImageDraw.Draw(sheet).ellipse(box, outline=colour, width=line)
    file = io.BytesIO()
    sheet.save(file, "jpeg", quality=88, subsampling=0)
    return data_uri(file.getvalue(), "image/jpeg")
