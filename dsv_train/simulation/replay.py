"""Times one rank's share of a plan on one device, with the real exchange code and no network."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from torch import Tensor

from dsv_train.attention.context_attention import ContextAttention
from dsv_train.attention.selectors import PredictedSelector, Selector, Share
from dsv_train.kernels.selection import count_runs
from dsv_train.parallel.exchange import Arrival, Link
from dsv_train.parallel.planning.cost import Job, cell_lengths
from dsv_train.parallel.rank_plan import Plan
from dsv_train.peers import RankGroup
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import USUAL_KNEE
from dsv_train.sparsity.groups import Geometry

# Arrivals start this far apart in the noise, out of step with any head size, or K would equal Q.
_STRIDE, _STARTS = 2**16 + 64, 8


@dataclass(frozen=True)
class Replay:
    forward: float  # Seconds.
    backward: float
    remote: list[float]  # The share of the other cells' keys that each head fetched.


@dataclass(frozen=True)
class _LoneRank(RankGroup):
    size: int = 1
    rank: int = 0


class _NoiseLink(Link):
    """Whatever is sent, noise arrives at once. Peers ask for as many tiles as we do."""

    def __init__(self, ranks: RankGroup, noise: Tensor) -> None:
        super().__init__(ranks)
        self._noise, self._turn = noise, 0

    def launch(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        rows = rows.contiguous()
        if not rows.is_floating_point():
            return lambda: rows
        self._turn = (self._turn + 1) % _STARTS
        shape = torch.Size((sum(receive), *rows.shape[1:]))
        arriving = self._noise.narrow(0, self._turn * _STRIDE, shape.numel()).view(shape)
        return lambda: arriving


def random_selector(job: Job, counts: tuple[int, ...], device: torch.device) -> PredictedSelector:
    """On noise, every group chooses its tiles alone: the worst case for caches and for fetching."""
    config = AttentionConfig(
        group_size=job.group_size,
        tile_size=job.tile_size,
        probes=job.probes,
        rank=job.predictor_rank,
        summaries=job.summaries,
    )
    shape = (2, job.heads, job.head_size, job.predictor_rank)
    projection = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / job.head_size**0.5
    budgets = np.array(counts, np.int32), np.full(job.heads, USUAL_KNEE, np.float32)
    return PredictedSelector.from_host(config, projection.to(device), *budgets, Geometry())


def replay(
    job: Job,
    plan: Plan,
    rank: int,
    selector: Selector | None,
    device: torch.device,
    repeats: int = 2,
) -> Replay:
    """The clip must give every rank the same number of tokens. repeats: the timed passes."""
    lengths = set(cell_lengths(job.tokens, job.ranks, 1))
    if len(lengths) > 1:
        raise ValueError(f"{job.tokens} tokens do not fall evenly on {job.ranks} ranks.")
    dtype = torch.bfloat16 if job.passes.itemsize == 2 else torch.float32
    clips, own = job.passes.clips, lengths.pop()
    most = clips * job.head_size * 2 * max(plan.most_heads * job.tokens, job.heads * own)
    noise = torch.randn(most + _STARTS * _STRIDE, dtype=dtype, device=device)
    shape = (4, clips, own, job.heads, job.head_size)
    *inputs, grad = torch.randn(shape, dtype=dtype, device=device).transpose(2, 3)
    q, k, v = (x.requires_grad_() for x in inputs)
    link = _NoiseLink(_LoneRank(job.ranks, rank), noise)
    attend = ContextAttention(link, plan, job.tokens, device)

    # Passes follow one another as a model's blocks do, so the host launches one while the GPU
    # still runs the last.
    clock = _Clock(device)
    for _ in range(1 + repeats):
        out = attend(q, k, v, selector)
        clock.mark()
        torch.autograd.grad(out, (q, k, v), grad)
        clock.mark()
    laps = clock.laps()[2:]  # The first two passes compile, and find the GPU idle.
    remote = np.ones(job.heads)
    if selector is not None and attend.splits_sequence:
        for heads, shares in _remote_shares(attend, selector, q.detach(), k.detach()):
            remote[heads] = shares
    return Replay(median(laps[::2]), median(laps[1::2]), remote.tolist())


class _Clock:
    """Notes when the device reaches a point, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self.mark()

    def mark(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        if not self._on_gpu:
            return [end - start for start, end in pairwise(self._times)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._events)]


def _remote_shares(
    attend: ContextAttention, selector: Selector, q: Tensor, k: Tensor
) -> Iterator[tuple[list[int], list[float]]]:
    """Each round's heads, and the share of the other cells' keys that they fetch."""
    rounds = attend.heads.to_heads(q, k) if attend.splits_heads else [iter((q, k))]
    for ours, (q, k), sequence in zip(attend.heads.rounds, rounds, attend.sequences, strict=True):
        selection = selector(q, k, Share(ours.heads, ours.first_query, sequence.gather))
        size = selection.tile_size
        needed = selection.mask(count_runs(sequence.tokens, size)).any(2).float()
        first, last = sequence.first_token // size, (sequence.first_token + k.shape[2]) // size
        remote = torch.cat([needed[..., :first], needed[..., last:]], dim=2)
        yield ours.heads.tolist(), remote.mean((0, 2)).tolist()
