"""Names our samples, tells them from other videos, and refuses a folder that holds others."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from dsv_train.data import read_dataset
from dsv_train.data.cache.shards import digest
from dsv_train.data.decode.media_file import VIDEO_SUFFIXES
from dsv_train.data.manifests.records import Record
from dsv_train.errors import UserError
from dsv_train.sampling.sample_folder import MANIFEST, read_manifest, read_record

PLAIN_NAME = re.compile(r"(?P<words>.*)-(?P<digest>[0-9a-f]{8})-\d+\.mp4")
_NAME_BYTES = 255
_WORDS_IN_NAME = 40  # Characters, of up to four bytes each.
# Before there was a record, this file marked a folder of VBench videos.
_VBENCH_MARKER = ".vbench_settings"
UNRECORDED, NOT_A_SAMPLE = "not recorded", "not a sample"


def plain_name(prompt: str, seed: int, settings: str) -> str:
    """Another prompt, seed or setting gives another name, so no video replaces a different one."""
    return f"{_words(prompt)}-{digest(prompt, settings)[:8]}-{seed}.mp4"


def vbench_name(prompt: str, index: int) -> str:
    name = f"{prompt}-{index}.mp4"
    if "/" in name or "\0" in name or len(name.encode(errors="replace")) > _NAME_BYTES:
        raise UserError(
            f"sample.layout=vbench names files by their prompts, and {prompt[:80]!r} has a slash "
            f"or is over {_NAME_BYTES} bytes long. Change it, or set sample.layout=plain."
        )
    return name


def is_sample(folder: Path, name: str, prompt: str) -> bool:
    """Whether a file that the record lacks is named as `dsv sample` names this prompt's videos."""
    if (plain := PLAIN_NAME.fullmatch(name)) and plain["words"] == _words(prompt):
        return True
    is_vbench = re.fullmatch(rf"{re.escape(prompt)}-\d+\.mp4", name) is not None
    return is_vbench and (folder / _VBENCH_MARKER).exists()


def mixes_settings(samples: Sequence[Record]) -> bool:
    """Whether a prompt's files differ in the digest that `plain_name` puts in a name."""
    names = ((each.caption, PLAIN_NAME.fullmatch(each.path.name)) for each in samples)
    digests = {(caption, name["digest"]) for caption, name in names if name and caption}
    return len(digests) > len({caption for caption, _ in digests})


def origins_of(clips: Sequence[Record]) -> list[str]:
    """The training steps whose weights made these videos, with `UNRECORDED` or `NOT_A_SAMPLE`."""
    record_of = cache(read_record)

    def origin(clip: Record) -> str:
        folder, name = clip.path.parent, clip.path.name
        if (made := record_of(folder).get(name)) is None:
            return UNRECORDED if is_sample(folder, name, clip.caption) else NOT_A_SAMPLE
        return (made.origin or UNRECORDED) if made.matches(clip.path) else NOT_A_SAMPLE

    return sorted(set(map(origin, clips)))


def check_no_dataset(folder: Path) -> None:
    """Reads only, so that a refused folder stays as it was."""
    if cause := _foreign_content(folder):
        raise UserError(
            f"sample.dir={folder} holds a dataset: {cause}. Samples would be mixed into it, and "
            f"its captions would be overwritten or hidden by their {MANIFEST}. Set sample.dir to "
            "a new or empty folder."
        )


def check_one_setting(folder: Path, settings: str) -> None:
    """For VBench's names, which have no room for the settings."""
    record = read_record(folder)
    for path in folder.glob("*.mp4"):
        made = record.get(path.name)
        if (made is None or made.settings != settings) and not PLAIN_NAME.fullmatch(path.name):
            raise UserError(
                f"sample.dir={folder} holds VBench videos from other weights, settings or seeds, "
                f"such as {path.name}, which would pass for the new ones. Name another folder, or "
                "delete them."
            )


def _foreign_content(folder: Path) -> str | None:
    listed, record = read_manifest(folder), read_record(folder)
    if listed is None:
        return f"its {MANIFEST} is not a list of samples"
    for name, prompt in listed.items():
        if name not in record and not is_sample(folder, name, prompt):
            return f"its {MANIFEST} lists {name}, which `dsv sample` did not make"
    if listed or record:
        return None
    if table := next((p for p in folder.glob("metadata.*") if p.name != MANIFEST), None):
        return f"it has a {table.name}"
    try:
        clips = read_dataset(folder)
    except UserError:
        return None
    record_of = cache(read_record)
    for clip in clips:
        # A picture without a caption is not training data, and may be the command's sample.image.
        is_data = clip.caption or clip.path.suffix.lower() in VIDEO_SUFFIXES
        place, name = clip.path.parent, clip.path.name
        if is_data and name not in record_of(place) and not is_sample(place, name, clip.caption):
            return f"it has the clip {clip.name}"
    return None


def _words(prompt: str) -> str:
    words = "_".join(re.findall(r"[^\W_]+", prompt.casefold()))[:_WORDS_IN_NAME].rstrip("_")
    return words or "video"
