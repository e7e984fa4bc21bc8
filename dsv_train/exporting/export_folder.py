"""Puts an export together, and replaces an earlier one only once the new one is whole."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsv_train import __version__, storage
from dsv_train.data.cache.shards import digest
from dsv_train.errors import UserError
from dsv_train.exporting.comfyui import FILE_NAMES
from dsv_train.exporting.diffusers_files import write_model
from dsv_train.exporting.predictors import collect_predictors
from dsv_train.exporting.weights import ExportedWeights
from dsv_train.library.predictor_file import PREDICTOR_FILE
from dsv_train.models.model_config import EXPERT_PARTS
from dsv_train.sampling.defaults import inherited
from dsv_train.training.checkpoint import Checkpoint
from dsv_train.training.checkpoint.exported import FORMAT_VERSION, MANIFEST, Export, exports_in
from dsv_train.training.checkpoint.stored import sha256
from dsv_train.training.experts import check_pair

# Lists the files of both exports while one replaces the other, in case the process is killed.
_JOURNAL = ".replacing.json"
_SECTIONS = ("attention", "objective")
_DATA_KEYS = ("codec", "text_encoder", "first_frame", "fps", "buckets")


def check_replaceable(folder: Path) -> None:
    places = folder, *(folder / part for part in EXPERT_PARTS.values())
    marks = MANIFEST, _JOURNAL, storage.LOCK
    ours = any((place / mark).is_file() for place in places[1:] for mark in marks)
    ours |= (folder / MANIFEST).is_file() or (folder / _JOURNAL).is_file()
    foreign = set(folder.glob("[!.]*")) - set(folder.glob(FILE_NAMES))
    if folder.is_file() or (foreign and not ours):
        raise UserError(
            f"export.dir={folder} is taken by files that are not an export. Name a new or empty "
            "folder."
        )


def write_export(weights: ExportedWeights, folder: Path) -> Path:
    """Returns where it went. Of an earlier export, only the files that it lists are removed."""
    checkpoint = weights.checkpoint
    bases = [checkpoint.config.model.pretrained, weights.base and weights.base.name]
    bases.append(checkpoint.state.get("pretrained", {}).get("folder"))
    if any(each and Path(each).expanduser().resolve() == folder.resolve() for each in bases):
        raise UserError(f"export.dir={folder} is this run's model.pretrained. Name another folder.")
    folder = _own_place(checkpoint, folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with storage.locked(folder / storage.LOCK, seconds=0):
            earlier = _earlier_files(folder)
            storage.clear_partials(folder)
            with storage.staged(folder) as draft:
                _write_files(weights, draft)
                _replace(draft, earlier)
    except storage.Locked:
        raise UserError(
            f"export.dir={folder} is being written by another export. Wait for that one, or name "
            "another folder."
        ) from None
    return folder


def _own_place(checkpoint: Checkpoint, folder: Path) -> Path:
    """An expert goes into its part of the pipeline, so that one folder can join the two."""
    model = checkpoint.config.model
    place = folder / model.part if model.expert else folder
    check_replaceable(place)
    for other in set(exports_in(folder)) - {place}:
        try:
            check_pair(checkpoint, Export(other))
        except UserError as error:
            raise UserError(f"export.dir={folder} is taken. {error}") from None
        if other == folder:
            raise UserError(f"export.dir={folder} is one expert's own folder. Name its parent.")
    return place


def _earlier_files(folder: Path) -> set[str]:
    names = [MANIFEST, *Export(folder).state["files"]] if (folder / MANIFEST).exists() else []
    with suppress(FileNotFoundError):
        names += json.loads((folder / _JOURNAL).read_bytes())
    return {Path(name).name for name in names}


def _write_files(weights: ExportedWeights, draft: Path) -> None:
    checkpoint, part = weights.checkpoint, weights.part
    write_model(weights, draft)
    manifest = _manifest(checkpoint, part)
    sums = checkpoint.checksums(part, "fixed")
    manifest["weights_id"] = digest(*sums, str(weights.dtype), weights.is_lora)
    if weights.is_lora:
        manifest["fixed"] = sorted(checkpoint.layout("fixed"))
    else:
        manifest["config"]["model"] |= {"lora_rank": 0, "lora_layers": []}
    if "predictors" in checkpoint.parts:
        collect_predictors(checkpoint, part).write(draft)
        manifest["predictors_sha256"] = sha256(draft / PREDICTOR_FILE)
    manifest["files"] = sorted(path.name for path in draft.iterdir())
    (draft / MANIFEST).write_text(json.dumps(manifest))
    for name in manifest["files"]:
        # safetensors lets only the owner read its files, whatever the umask.
        shutil.copymode(draft / MANIFEST, draft / name)


def _replace(draft: Path, earlier: set[str]) -> None:
    folder, names = draft.parent, {path.name for path in draft.iterdir()}
    if taken := sorted(name for name in names - earlier if (folder / name).exists()):
        raise UserError(
            f"export.dir={folder} holds a {taken[0]} that is not part of its export, and would be "
            "overwritten. Move it, or name another folder."
        )
    storage.replace_file(folder / _JOURNAL, json.dumps(sorted(names | earlier)).encode())
    # All go before any arrives, so that no reader finds files of both exports.
    for name in MANIFEST, *earlier:
        (folder / name).unlink(missing_ok=True)
    storage.move_in(draft, last=MANIFEST)
    (folder / _JOURNAL).unlink()


def _manifest(checkpoint: Checkpoint, part: str) -> dict[str, Any]:
    """What `dsv sample` needs. An export gets shared, so nothing of the training data is in it."""
    state, base = checkpoint.state, checkpoint.state.get("pretrained", {})
    config = {section: state["config"][section] for section in _SECTIONS}
    # A LoRA's alpha is folded into its tensors.
    config["model"] = state["config"]["model"] | {"lora_alpha": None}
    config["sample"] = inherited(checkpoint.config.sample)
    return {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "step": checkpoint.step,
        "weights": part,
        "weights_trained": checkpoint.has_trained_weights,
        "origin": checkpoint.origin,
        "config": config,
        "data": {key: checkpoint.data.get(key) for key in _DATA_KEYS},
        "pretrained": {key: base[key] for key in ("id", "folder", "pipeline") if key in base},
        "blocks": state["blocks"],
        "guard": state["guard"],
    }
