"""Work out where a manifest's paths lead, by trying the first of them on the disk."""

import logging
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice, product
from pathlib import Path

from dsv_train.data.decode.media_file import MEDIA_SUFFIXES, frame_files
from dsv_train.data.manifests.columns import SAMPLE_ROWS
from dsv_train.data.manifests.records import Records
from dsv_train.data.manifests.split_names import held_out_by_folder
from dsv_train.data.manifests.tables import TableRow
from dsv_train.data.manifests.walk import walk
from dsv_train.errors import UserError

logger = logging.getLogger(__name__)

Rename = Callable[[str], str]

_USUAL_FOLDERS = ("videos", "video", "clips", "UCF-101", "UCF101", "images")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def add_rows(
    records: Records, rows: Iterable[TableRow], bases: list[Path], held_out: bool | None = None
) -> None:
    """Add a manifest's rows, whose paths may start at any of `bases`, the likeliest first.

    `held_out` is the split that the manifest's name gives. Without it or a `split` column, each
    clip's folder decides.
    """
    rows, by_folder = iter(rows), held_out_by_folder(records.root)
    rename = None
    while batch := list(islice(rows, SAMPLE_ROWS)):
        written, captions, flags, options = zip(*batch, strict=True)
        names = _tidy(written)
        rename = rename or _locator(records.root, bases, names)
        names = list(map(rename, names))
        if held_out or flags[0] is None:
            flags = tuple(map(by_folder, names)) if held_out is None else (held_out,) * len(names)
        records.extend(names, captions, flags, options)


def bases_near(manifest: Path, root: Path) -> list[Path]:
    near = dict.fromkeys([manifest.parent, root])
    usual = [folder / name for folder in near for name in _USUAL_FOLDERS]
    # OpenVid keeps its manifest in data/train/ and its videos in video/.
    above = [folder / name for folder in manifest.parents[1:3] for name in _USUAL_FOLDERS]
    return [manifest.parent, *usual, root, *above, *manifest.parents[1:2], Path.cwd()]


def _tidy(names: Iterable[str]) -> list[str]:
    """Normalise paths. Searching the joined batch first makes this cheap for clean manifests."""
    names = list(names)
    joined = "\n" + "\n".join(names) + "\n"
    if not any(mark in joined for mark in ("\\", "\n.", "\n~/", "//", "/.", "/\n")):
        return names
    slashed = (name.replace("\\", "/") for name in names)
    return [posixpath.normpath(os.path.expanduser(name)) for name in slashed]  # noqa: PTH111


def _locator(root: Path, bases: list[Path], sample: list[str]) -> Rename:
    """Find the first interpretation of the paths under which files exist, relative to `root`."""
    bases = [base for base in dict.fromkeys(bases) if base == bases[0] or base.is_dir()]
    bare = [name for name in sample if not name.lower().endswith(MEDIA_SUFFIXES)]
    suffixes = [".mp4", *MEDIA_SUFFIXES[1:], ""] if len(bare) > len(sample) / 2 else [""]
    few = sample[:: max(1, len(sample) // 50)]
    respell = _respeller(root)

    def first_that_finds(names: list[str], places: Iterable[tuple[Path, str]]) -> Rename | None:
        for (base, dropped), suffix in product(places, suffixes):
            rename = _renamer(root, base, dropped, suffix)
            if any(_is_clip(root / respell(rename(name))) for name in names):
                return rename
        return None

    inside = [(base, "") for base in bases[1:] if base.is_relative_to(root)]
    outside = [(base, "") for base in bases[1:] if not base.is_relative_to(root)]
    rename = (
        first_that_finds(sample, [(bases[0], "")])
        or first_that_finds(few, inside)
        or first_that_finds(few, _moved(bases, sample))
        or _search(root, sample, suffixes)
        or first_that_finds(few, outside)
        or _renamer(root, bases[0], "", suffixes[0])
    )
    if sample and not sample[0].startswith("/") and (first := rename(sample[0])).startswith("/"):
        logger.warning("The manifest's paths lead outside its folder: %s is %s.", sample[0], first)
    if any(respell(rename(name)) != rename(name) for name in sample):
        return lambda name: respell(rename(name))
    return rename


def _is_clip(path: Path) -> bool:
    try:
        return path.is_file() or bool(frame_files(path))
    except (OSError, ValueError):
        return False


def _renamer(root: Path, base: Path, dropped: str, suffix: str) -> Rename:
    inside = f"{root.as_posix().rstrip('/')}/"
    prefix = f"{base.as_posix().rstrip('/')}/".removeprefix(inside)

    def rename(name: str) -> str:
        if suffix and not name.lower().endswith(MEDIA_SUFFIXES):
            name += suffix
        name = name.removeprefix(dropped)
        return name.removeprefix(inside) if name[:1] == "/" else prefix + name

    return rename


def _moved(bases: list[Path], sample: list[str]) -> Iterator[tuple[Path, str]]:
    """For absolute paths from another machine, give each prefix to drop, the shortest first."""
    absolute = [name for name in sample if _ABSOLUTE.match(name)]
    shared = os.path.commonprefix(absolute)  # noqa: RUF071
    for slash in re.finditer("/", shared):
        # A file of the same name further away is too likely to be another dataset's.
        yield from (
            (base, shared[: slash.end()]) for base in bases if base.is_relative_to(bases[0])
        )


def _search(root: Path, sample: list[str], suffixes: list[str]) -> Rename | None:
    """Look in the folders below `root`, as when archives were unpacked side by side."""
    prefixes = defaultdict(list)
    for prefix, files in walk(root, depth=2):
        top, _, rest = prefix.partition("/")
        for file in files:
            if prefix and file.lower().endswith(MEDIA_SUFFIXES):
                prefixes[rest + file].append(f"{top}/")
                if rest:
                    prefixes[file].append(prefix)
    suffix = next((s for s in suffixes if any(name + s in prefixes for name in sample)), None)
    if suffix is None:
        return None

    def rename(name: str) -> str:
        name += suffix
        found = prefixes.get(name, [""])
        if len(found) > 1:
            raise UserError(
                f"The manifest's {name} is in both {root / found[0]} and {root / found[1]}. "
                "Choose the folder with data.video_dir."
            )
        return found[0] + name

    return rename


def _respeller(root: Path) -> Rename:
    """Return a function that corrects letter case and accents, which Windows and macOS ignore."""

    def fold(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    @cache
    def listing(folder: str) -> dict[str, str | None]:
        spellings: dict[str, str | None] = {}
        with suppress(OSError, ValueError):
            for name in os.listdir(root / folder):  # noqa: PTH208
                spellings[fold(name)] = None if fold(name) in spellings else name
        return spellings

    def respell(name: str) -> str:
        folder, last = posixpath.split(name)
        if not last or os.path.lexists(root / name):
            return name
        folder = respell_folder(folder)
        return posixpath.join(folder, listing(folder).get(fold(last)) or last)

    respell_folder = cache(respell)
    return respell
