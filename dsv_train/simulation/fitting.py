"""Fits the cost model's rates to measured times."""

from collections.abc import Sequence
from itertools import product
from typing import TypeVar

import numpy as np

from dsv_train.parallel.rates import Launches, Work

Amounts = TypeVar("Amounts", Work, Launches)


def fit_costs(work: Sequence[Amounts], seconds: Sequence[float]) -> Amounts:
    """The seconds for a unit of each kind, none negative, with the least relative squared error."""
    relative = np.array(work, dtype=float) / np.array(seconds)[:, None]
    scale = np.maximum(relative.max(0), np.finfo(float).tiny)
    relative /= scale

    def fit_some(used: tuple[bool, ...]) -> np.ndarray:
        return np.linalg.lstsq(relative * used, np.ones(len(relative)), rcond=None)[0] * used

    # So few kinds that every subset can be tried, which saves depending on SciPy.
    fits = (fit_some(used) for used in product((False, True), repeat=len(scale)))
    best = min(
        (fit for fit in fits if (fit >= 0).all()),
        key=lambda fit: float(np.square(relative @ fit - 1).sum()),
    )
    return type(work[0])(*np.where(relative.any(0), best / scale, 0).tolist())
