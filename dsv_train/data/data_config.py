"""The `data` group of the config."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dsv_train.config_section import Section, ranged
from dsv_train.errors import UserError, check_range

MAX_CLIP_FRAMES = 16_384
MAX_CLIP_SIDE = 8192
MAX_REPEATS = 1000
DEFAULT_WINDOWS = 16
# The keys of an item of `data.datasets`. All but the last two default to the key of `data`.
_DATASET_KEYS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("path", "video_dir", "path_column", "caption_column"), (str, "text")),
    **dict.fromkeys(("encoding", "caption_prefix"), (str, "text")),
    **dict.fromkeys(("frames", "height", "width", "max_windows"), (int, "a whole number")),
    "buckets": (list, "a list, as in [17x256x448,17x448x256]"),
    "time_ranges": (bool, "true or false"),
    "weight": (int | float, "a number"),
    "repeats": (int, "a whole number"),
}


class Size(NamedTuple):
    """The shape of a clip in pixels."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"


class Dataset(NamedTuple):
    config: "DataConfig"  # The keys of `data`, with this dataset's own in their place.
    weight: float | None = None
    repeats: int = 1

    @property
    def is_used(self) -> bool:
        return self.weight != 0 and self.repeats != 0


@dataclass(frozen=True)
class DataConfig(Section):
    path: str | None = None  # A folder or a manifest. None: `datasets`, or the built-in clips.
    cache: str | None = None  # None: <run.dir>/cache.
    frames: int = ranged(16, least=1, most=MAX_CLIP_FRAMES)
    height: int = ranged(64, least=1, most=MAX_CLIP_SIDE)
    width: int = ranged(64, least=1, most=MAX_CLIP_SIDE)
    buckets: list[str] = field(default_factory=list)  # FRAMESxHEIGHTxWIDTH, for several sizes.
    # Every clip is resampled to `fps`, else to the model's own rate, else to the most common one.
    fps: float | None = ranged(None, least=0.01, most=1000)
    default_fps: float | None = ranged(None, least=0.01, most=1000)  # The model's own rate.

    validation_path: str | None = None
    validation_fraction: float = ranged(0.05, least=0, below=1)  # If a dataset has no split.

    path_column: str | None = None
    caption_column: str | None = None
    video_dir: str | None = None  # Where the manifest's paths start, if not near the manifest.
    encoding: str | None = None  # Of manifests and caption files that are not Unicode.

    vae: str | None = None  # A diffusers folder or hub name. None: the built-in codec.
    vae_tiling: bool = False
    text_encoder: str | None = None  # A transformers folder or hub name. None: the built-in one.
    text_tokens: int = ranged(256, least=2, most=8192)  # Longer captions are cut.
    text_format: str = "plain"  # Or a model.kind, to encode captions as its pipeline does.
    first_frame: bool = False  # Also encode each clip's conditioning for image-to-video.
    image_encoder: str | None = None  # A pipeline with a CLIP vision model, for the first frame.

    max_skipped: float = ranged(0.5, least=0, most=1)  # Share of the clips that may be unusable.
    decode_timeout: float = ranged(120.0, above=0, most=86_400)  # Seconds for one clip.

    # The most clips from one video or time range. None: as the run or the cache has it, or 16.
    max_windows: int | None = ranged(None, least=1, most=1_000_000)
    time_ranges: bool = True  # Whether to read a manifest's start_time and end_time.
    caption_prefix: str | None = None  # Put before every caption, such as a trigger word.
    datasets: list[Any] = field(default_factory=list)  # Paths, or mappings with a path.

    def __post_init__(self) -> None:
        super().__post_init__()
        for bucket in self.buckets:
            _parse_bucket(bucket)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding={self.encoding} is not a text encoding that Python knows. "
                "Use a name such as cp1252, cp1251, gbk or shift_jis."
            ) from None
        if self.datasets:
            _check_mixture(self)

    @property
    def mixture(self) -> list[Dataset]:
        """The run's datasets. Without `datasets` there is one."""
        return [_dataset(self, n) for n in range(len(self.datasets))] or [Dataset(self)]

    @property
    def weights(self) -> list[float] | None:
        """Each dataset's weight, or None if their sizes and repeats decide their shares."""
        if all(dataset.weight is None for dataset in self.mixture):
            return None
        return [1.0 if each.weight is None else float(each.weight) for each in self.mixture]

    @property
    def source(self) -> str | None:
        """The paths of all datasets as one text, or None if the config names none."""
        return " + ".join(dataset.config.path or "" for dataset in self.mixture) or None

    @property
    def sizes(self) -> list[Size]:
        """The clip sizes asked for, in an order that does not depend on how they were listed."""
        if self.datasets:
            return sorted({size for dataset in self.mixture for size in dataset.config.sizes})
        if not self.buckets:
            return [Size(self.frames, self.height, self.width)]
        return sorted({_parse_bucket(bucket) for bucket in self.buckets})


def _dataset(config: DataConfig, number: int) -> Dataset:
    item, name = config.datasets[number], f"data.datasets.{number}"
    keys = dict(item) if isinstance(item, dict) else {"path": item}
    for key, value in keys.items():
        if key not in _DATASET_KEYS:
            raise UserError(f"{name}.{key} is not a key. Use one of: {', '.join(_DATASET_KEYS)}.")
        kind, words = _DATASET_KEYS[key]
        if kind is str and type(value) is int:
            keys[key] = str(value)  # A folder may be named 2024.
        elif value is None and key in ("path", "weight", "repeats"):
            continue
        elif value is None and getattr(DataConfig(), key) is None:
            continue  # It turns off the value that `data` has.
        elif not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
            raise UserError(f"{name}.{key}={value} has the wrong type. Set it to {words}.")
    if not keys.get("path"):
        raise UserError(f"{name} has no path. Write each dataset as {{path: FOLDER, weight: 1}}.")
    weight, repeats = keys.pop("weight", None), keys.pop("repeats", None)
    check_range(f"{name}.weight", weight or 0, least=0)
    check_range(f"{name}.repeats", repeats or 0, least=0, most=MAX_REPEATS)
    if keys.keys() & {"frames", "height", "width"}:
        if keys.get("buckets") or (config.buckets and not keys.keys() >= {*Size._fields}):
            raise UserError(
                f"{name} mixes buckets with frames, height or width. Give it either its own "
                "buckets, or all three of those keys."
            )
        keys["buckets"] = []
    try:
        own = replace(config, datasets=[], **keys)
    except UserError as error:
        raise UserError(str(error).replace("data.", f"{name}.")) from None
    return Dataset(own, weight, 1 if repeats is None else repeats)


def _check_mixture(config: DataConfig) -> None:
    mixture, weights = config.mixture, config.weights
    if config.path is not None:
        raise UserError(
            "data.path and data.datasets are both set, and only one can be. Add data.path=null or "
            "data.datasets=[] to the command."
        )
    if weights is not None and any(dataset.repeats != 1 for dataset in mixture):
        raise UserError(
            "data.datasets has both weights and repeats. A weight fixes a dataset's share of the "
            "samples, which repeats would change. Use only weights or only repeats."
        )
    if not any(dataset.is_used for dataset in mixture):
        key = "weights" if weights else "repeats"
        raise UserError(
            f"The {key} of data.datasets sum to 0, so there is nothing to train on. "
            "Raise at least one of them."
        )


def _parse_bucket(text: str) -> Size:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", str(text).strip().lower())
    if not match:
        raise UserError(
            f"data.buckets holds {text!r}, which is not FRAMESxHEIGHTxWIDTH. "
            "Write for example data.buckets=[17x256x448,17x448x256]."
        )
    size = Size(*map(int, match.groups()))
    check_range(f"data.buckets: {size}: frames", size.frames, most=MAX_CLIP_FRAMES)
    check_range(f"data.buckets: {size}: side", max(size[1:]), most=MAX_CLIP_SIDE)
    return size
