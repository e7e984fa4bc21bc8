"""Writes a LoRA or a whole model as the one file that ComfyUI loads."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dsv_train import storage
from dsv_train.errors import UserError
from dsv_train.exporting.weights import ExportedWeights
from dsv_train.models.families import Family
from dsv_train.models.lora_update import LoraUpdate
from dsv_train.models.weight_files import file_header
from dsv_train.training.lora_start import ORIGIN

FILE_NAMES = f"*_step_{'[0-9]' * 8}*.safetensors"
_PREFIX = "diffusion_model."


def write_comfyui(weights: ExportedWeights, folder: Path) -> Path:
    """Returns the file. The folder may hold others, as ComfyUI's own folders do."""
    path, metadata = folder / _file_name(weights), weights.metadata
    _check_replaceable(path, metadata[ORIGIN])
    if weights.is_lora:
        lora = comfyui_lora(weights.lora(), weights.family)
        layout = {name: x.to(weights.dtype) for name, x in lora.items()}
        tensors: Iterator[Tensor] = iter(layout.values())
    else:
        layout, tensors = _original_model(weights)
    folder.mkdir(parents=True, exist_ok=True)
    # safetensors' `save_file` would need all 56 GB of a 14B model in memory at once.
    with storage.atomic(path) as partial, partial.open("wb") as file:
        file.write(file_header(layout, metadata))
        for x in tensors:
            file.write(x.flatten().view(torch.uint8).numpy().data)
    return path


def comfyui_lora(update: LoraUpdate, family: Family) -> dict[str, Tensor]:
    """There is no alpha, which ComfyUI reads as a scale of 1."""
    naming, shapes, tensors = family.NAMINGS["comfyui"], family.parameter_shapes(), {}
    for name, parts in naming.groups(shapes).items():
        layer = _PREFIX + name.removesuffix(".weight").removesuffix(".bias")
        pairs = [update.pairs.get(part.removesuffix(".weight")) for part in parts]
        if update.diffs.keys() & parts:
            # ComfyUI takes one patch for a weight, so any B @ A goes into its `diff`.
            diffs = {part: update.added_to(part, torch.zeros(shapes[part])) for part in parts}
            role = "diff_b" if name.endswith(".bias") else "diff"
            tensors[f"{layer}.{role}"] = naming.join(parts, diffs)
        elif any(pairs):
            # A fused layer gets the sum of its parts' ranks, and each keeps its own rows of B.
            ups = [pair[1] if pair else torch.empty(shapes[parts[0]][0], 0) for pair in pairs]
            up = torch.block_diag(*ups) if len(ups) > 1 else ups[0]
            tensors[f"{layer}.lora_A.weight"] = torch.cat([pair[0] for pair in pairs if pair])
            tensors[f"{layer}.lora_B.weight"] = naming.reordered(parts, up)
    return tensors


def _original_model(weights: ExportedWeights) -> tuple[dict[str, Tensor], Iterator[Tensor]]:
    """The tensors on the meta device, and then their values, which are read a block at a time."""
    (layout, fetch), naming = weights.whole(), weights.family.NAMINGS["original"]
    groups = naming.groups(sorted(layout))

    def values() -> Iterator[Tensor]:
        for _, found in groupby(groups.values(), lambda parts: parts[0].split(".")[:2]):
            block = list(found)
            tensors = fetch([name for parts in block for name in parts])
            yield from (naming.join(parts, tensors) for parts in block)

    return {name: naming.join(parts, layout) for name, parts in groups.items()}, values()


def _file_name(weights: ExportedWeights) -> str:
    checkpoint = weights.checkpoint
    run = checkpoint.path.resolve().parent.parent.name.lstrip(".")
    words = [run, f"step_{checkpoint.step:08d}", checkpoint.config.model.expert]
    words.append("merged" if weights.base else None)
    return "_".join(filter(None, words)) + ".safetensors"


def _check_replaceable(path: Path, origin: str) -> None:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        if (file.metadata() or {}).get(ORIGIN) == origin:
            return
    if path.exists():
        raise UserError(
            f"{path} is not an export of this checkpoint, and would be overwritten. Move it, or "
            "set export.dir to another folder."
        )
