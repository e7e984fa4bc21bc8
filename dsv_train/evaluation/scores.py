"""Score a set of samples, and say what each figure was measured on."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from dsv_train.configs.command_configs import EvaluateConfig
from dsv_train.data.data_config import DataConfig, Size
from dsv_train.data.decode.video import BadClip
from dsv_train.data.manifests.records import Record
from dsv_train.errors import UserError
from dsv_train.evaluation.clip_score import ClipScore
from dsv_train.evaluation.extractors import Extractor, load_extractor, load_i3d
from dsv_train.evaluation.frechet import extract, frechet_distance
from dsv_train.evaluation.scored_clips import frames_across, opening_frames, shuffled
from dsv_train.sampling.ownership import mixes_settings

logger = logging.getLogger(__name__)

_USUAL_CLIPS = 2048
# Only the standard I3D's distance goes by the name of FVD.
_DISTANCES = {"evaluate.i3d": "fvd", "evaluate.extractor": "frechet_distance"}


@torch.no_grad()
def score(
    config: EvaluateConfig,
    samples: Sequence[Record],
    reference: Sequence[Record],
    data: DataConfig,
    device: torch.device,
) -> dict[str, Any]:
    """JSON: an entry for each score, and `warnings`. data: how the real videos are read."""
    # Every model is loaded before any work, so that a wrong name costs no time.
    extractors: dict[str, Extractor] = {}
    if config.i3d:
        extractors["evaluate.i3d"] = load_i3d(config.i3d, device)
    if config.extractor:
        extractors["evaluate.extractor"] = load_extractor(config.extractor, device)
    captioned = _captioned(samples, config.clips) if config.clip_model else []
    clip_score = ClipScore(config.clip_model, device) if config.clip_model else None

    scores: dict[str, Any] = {}
    warnings: list[str] = []
    if mixes_settings(samples):
        warnings.append(
            "The samples come from more than one checkpoint or setting, and are scored as one "
            "set. Give each its own sample.dir."
        )
    # TF32 would make the figures depend on the GPU.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if extractors:
            scores |= _distances(config, extractors, samples, reference, data, warnings)
        if clip_score is not None:
            scores["clip_score"] = _clip_scores(config, clip_score, captioned)
            if len(captioned) < min(len(samples), config.clips):
                left_out = len(samples) - len(captioned)
                warnings.append(f"The CLIP score leaves out samples with no caption: {left_out:,}.")
    for warning in warnings:
        logger.warning("%s", warning)
    return scores | {"warnings": warnings}


def _distances(
    config: EvaluateConfig,
    extractors: dict[str, Extractor],
    samples: Sequence[Record],
    reference: Sequence[Record],
    data: DataConfig,
    warnings: list[str],
) -> dict[str, Any]:
    if len(samples) < 2:
        raise UserError(
            "evaluate.samples holds one video, and a Fréchet distance needs two or more. Sample "
            "more, or set evaluate.i3d=null and evaluate.extractor=null."
        )
    # Real clips get the samples' size, or the distance would measure the resolution.
    size = Size(*_frames_of(samples[0], config.frames).shape[:3])
    if size.frames < config.frames:
        raise UserError(
            f"evaluate.frames={config.frames} is more than the {size.frames} frames of "
            f"{samples[0].path}. Set evaluate.frames={size.frames}, or make longer samples."
        )
    logger.info("Extracting the features of the samples, and then of the real clips.")
    faults: list[BadClip] = []
    clips = opening_frames(samples, config.clips, size, replace(data, fps=None), faults)
    generated = extract(clips, extractors)
    if faults:
        # Leaving out the worst samples would improve the score.
        raise _unusable(faults[0])
    real = extract(opening_frames(reference, config.clips, size, data, faults), extractors)
    ours, theirs = (max(map(len, each.values()), default=0) for each in (generated, real))
    if theirs < 2:
        example = f" ({faults[0]})" if faults else ""
        raise UserError(
            f"evaluate.reference has fewer than two usable videos{example}. Name a larger "
            "dataset, or lower evaluate.frames if they are too short."
        )
    if faults:
        warnings.append(f"{len(faults):,} real videos were skipped, such as {faults[0]}.")
    if min(ours, theirs) < _USUAL_CLIPS:
        warnings.append(
            f"Too few clips: {ours:,} samples and {theirs:,} real ones, where "
            f"{_USUAL_CLIPS:,} of each are usual. The distance comes out higher on fewer "
            "clips, so compare it only with one from the same numbers."
        )
    return {
        _DISTANCES[key]: {
            "value": frechet_distance(real[key], generated[key]),
            "model": getattr(config, key.removeprefix("evaluate.")),
            "samples": ours,
            "real_clips": theirs,
            "size": str(size),
            "real_fps": data.fps,
        }
        for key in extractors
    }


def _unusable(fault: BadClip) -> UserError:
    return UserError(
        f"evaluate.samples holds unusable videos, such as {fault}. Make them again, or lower "
        "evaluate.frames if they are too short."
    )


def _frames_of(sample: Record, count: int) -> np.ndarray:
    try:
        return frames_across(sample, count)
    except BadClip as fault:
        raise _unusable(fault) from None


def _captioned(samples: Sequence[Record], limit: int) -> list[Record]:
    captioned = list(islice((each for each in shuffled(samples) if each.caption.strip()), limit))
    if not captioned:
        raise UserError(
            "evaluate.samples has no captions, which the CLIP score needs. Add a metadata.csv "
            "with the columns file_name and text, or set evaluate.clip_model=null."
        )
    return captioned


def _clip_scores(
    config: EvaluateConfig, clip_score: ClipScore, samples: list[Record]
) -> dict[str, Any]:
    logger.info("Comparing the samples with their captions.")
    values = [
        clip_score(_frames_of(sample, config.frames), sample.caption)
        for sample in tqdm(samples, unit="video", disable=None, leave=False)
    ]
    if not all(map(math.isfinite, values)):
        raise UserError("evaluate.clip_model gave scores that are not finite. Check its weights.")
    spread = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {
        "value": statistics.fmean(values),
        "standard_error": spread,
        "model": config.clip_model,
        "samples": len(values),
    }
