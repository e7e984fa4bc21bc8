"""The Fréchet distance between two sets of clips. On I3D's logits, it is FVD."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance

from dsv_train.errors import UserError
from dsv_train.evaluation.extractors import Extractor


def extract(batches: Iterable[Tensor], extractors: Mapping[str, Extractor]) -> dict[str, Tensor]:
    """float64 [clips, features] under each extractor's config key. Clips are decoded once."""
    found: dict[str, list[Tensor]] = {key: [] for key in extractors}
    for clips in batches:
        for key, extractor in extractors.items():
            features = extractor(clips)
            if not (
                isinstance(features, Tensor) and features.ndim == 2 and len(features) == len(clips)
            ):
                given = list(features.shape) if isinstance(features, Tensor) else type(features)
                raise UserError(
                    f"{key} turned {len(clips)} clips into {given}. It must return a tensor with "
                    "one row of features for each clip."
                )
            if not features.isfinite().all():
                raise UserError(f"{key} gave features that are not finite. Check its weights.")
            found[key].append(features.to("cpu", torch.float64))
    return {key: torch.cat(parts) for key, parts in found.items() if parts}


def frechet_distance(real: Tensor, generated: Tensor) -> float:
    """Between Gaussians fitted to these features, [clips, features] each."""
    network: Any = nn.Identity()  # torchmetrics expects one, but these are features already.
    network.num_features = real.shape[1]
    metric = FrechetInceptionDistance(feature=network)
    metric.update(real, real=True)
    metric.update(generated, real=False)
    # Rounding takes the distance between equal sets just below zero.
    return max(0.0, metric.compute().item())
