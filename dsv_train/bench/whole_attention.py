"""One block's whole attention, selection included, beside the kernels that it competes with."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from dsv_train.attention.block_attention import BlockAttention
from dsv_train.attention.selectors import PredictedSelector, Share, clip_geometry
from dsv_train.bench.kernel_timing import (
    BASELINES,
    Timing,
    Workload,
    random_inputs,
    time_call,
    time_kernels,
    time_passes,
)
from dsv_train.bench.results import Result
from dsv_train.bench.steps import grid_of
from dsv_train.configs.schema import Config
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.models.layout import token_layout
from dsv_train.sparsity.budgets import USUAL_KNEE, tile_counts
from dsv_train.training.trainer import compute_dtype


def time_attention(config: Config, tokens: int, device: torch.device) -> Iterator[Result]:
    """On random inputs, whose selections have no locality for the cache to profit from."""
    for density in config.bench.densities:
        yield from _time_at(config, tokens, density, device)


def _time_at(config: Config, tokens: int, density: float, device: torch.device) -> Iterator[Result]:
    attention, heads = config.attention, config.model.heads
    counts = tile_counts(attention, np.full(heads, density), tokens)
    kept = float(counts.mean()) / count_runs(tokens, attention.tile_size)
    work = replace(_workload(config, tokens, device), density=kept)
    for timing in time_kernels(work, kernels=(*BASELINES, "flex_128", "dsv")):
        yield _result("attention", tokens, density, timing)

    projection = (
        torch.randn(2, heads, work.head_size, attention.rank, device=device) / work.head_size**0.5
    )
    geometry = clip_geometry(token_layout(grid_of(tokens), device), attention)
    knees = np.full(heads, USUAL_KNEE, np.float32)
    selector = PredictedSelector.from_host(attention, projection, counts, knees, geometry)
    block = BlockAttention(tapped=True)
    block.selector = selector

    inputs = random_inputs(work)
    forward, backward = time_passes(block, inputs)
    yield Result("attention", tokens, density, "dsv_whole", forward + backward, kept, forward)
    selecting = time_call(lambda: selector(inputs[0], inputs[1], Share()), device)
    yield Result("attention", tokens, density, "selection", selecting, kept, selecting)


def time_selection_of_run(config: Config, tokens: int, selection: Selection) -> Iterator[Result]:
    """The kernels on a selection that a trained run made."""
    heads, device = selection.tiles.shape[1], selection.tiles.device
    density = float(selection.counts.double().mean()) / count_runs(tokens, selection.tile_size)
    work = replace(_workload(config, tokens, device), heads=heads)
    for timing in time_kernels(work, selection, (*BASELINES, "dsv")):
        yield _result("trained", tokens, round(density, 3), timing)


def _workload(config: Config, tokens: int, device: torch.device) -> Workload:
    return Workload(
        tokens,
        config.model.heads,
        config.model.head_size,
        group_size=config.attention.group_size,
        tile_size=config.attention.tile_size,
        dtype=compute_dtype(config.trainer.precision, device),
        device=device,
    )


def _result(part: str, tokens: int, density: float, timing: Timing) -> Result:
    return Result(
        part, tokens, density, timing.kernel, timing.total_ms, timing.density, timing.forward_ms
    )
