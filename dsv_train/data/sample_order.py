"""Which clips make up each step. It is a pure function of the seed and the position."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_SHUFFLED_TURNS = 32


class Mix(NamedTuple):
    """How often each clip is drawn."""

    datasets: np.ndarray  # The number of each clip's dataset.
    repeats: np.ndarray  # Of each clip.
    weights: Sequence[float] | None = None  # Of each dataset. None: its clips times their repeats.

    def shares(self, groups: Sequence[np.ndarray]) -> list[int]:
        """How often each group of clips is drawn, in whole numbers. Each is of one dataset."""
        counts = [int(self.repeats[clips].sum()) for clips in groups]
        if self.weights is None:
            return counts
        datasets = [int(self.datasets[clips[0]]) for clips in groups]
        totals = np.bincount(datasets, counts)
        shares = [
            Fraction(str(self.weights[dataset])) * count / int(totals[dataset])
            for dataset, count in zip(datasets, counts, strict=True)
        ]
        scale = math.lcm(*(share.denominator for share in shares))
        return [int(share * scale) for share in shares]

    def by_dataset(self, clips: np.ndarray) -> list[np.ndarray]:
        datasets = self.datasets[clips]
        return [clips[datasets == dataset] for dataset in np.unique(datasets)]


class SampleOrder:
    """Each step draws on one bucket, so that every rank does the same work.

    The clips of one dataset in one bucket form an endless stream of shuffled epochs. Buckets take
    turns step by step, and their streams clip by clip, in proportion to their shares. No clip is
    dropped to fill a batch.
    """

    def __init__(self, buckets: Sequence[np.ndarray], seed: int, mix: Mix) -> None:
        streams = [mix.by_dataset(clips) for clips in buckets if len(clips)]
        shares = iter(mix.shares([clips for bucket in streams for clips in bucket]))
        self._shares = [[next(shares) for _ in bucket] for bucket in streams]
        self._streams = [[_repeated(clips, mix.repeats) for clips in bucket] for bucket in streams]
        self._seed = seed
        self._shuffled = lru_cache(4 * sum(map(len, streams)) + 2)(self._permutation)

    def step(self, position: int, count: int) -> list[int]:
        """The clips at places `position` to `position + count`."""
        step, remainder = divmod(position, count)
        bucket, turn = self._turn([sum(shares) for shares in self._shares], step, "window")
        start = turn * count + remainder
        return [self._clip(bucket, place) for place in range(start, start + count)]

    def _clip(self, bucket: int, place: int) -> int:
        stream, turn = self._turn(self._shares[bucket], place, f"datasets {bucket}")
        clips = self._streams[bucket][stream]
        epoch, offset = divmod(turn, len(clips))
        label = f"epoch {bucket} {epoch}" + f" {stream}" * bool(stream)
        return int(clips[self._shuffled(label, len(clips))[offset]])

    def _turn(self, shares: list[int], number: int, label: str) -> tuple[int, int]:
        """Return the share that takes turn `number`, and how many turns it has had before."""
        if len(shares) == 1:
            return 0, number
        # Strict rotation would show the same bucket to anything that runs every n-th step.
        block, offset = divmod(number, _SHUFFLED_TURNS)
        slot = number - offset + int(self._shuffled(f"{label} {block}", _SHUFFLED_TURNS)[offset])
        remaining = sum(shares)
        for taker, share in enumerate(shares):
            # Bresenham's line: this one takes its share of the slots, and the others the rest.
            turn, phase = divmod(slot * share + remaining // 2, remaining)
            if phase + share >= remaining:
                return taker, turn
            slot -= turn
            remaining -= share
        raise AssertionError("the last share takes every slot that is left")

    def _permutation(self, label: str, size: int) -> np.ndarray:
        # Unlike Generator's, RandomState's streams are the same in every NumPy release.
        entropy = hashlib.sha256(f"{self._seed} {label}".encode()).digest()
        return np.random.RandomState(np.frombuffer(entropy, "<u4")).permutation(size)


def _repeated(clips: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Return one epoch. A factor common to all repeats only raises the share, so it is dropped."""
    return np.repeat(clips, repeats[clips] // np.gcd.reduce(repeats[clips]))
